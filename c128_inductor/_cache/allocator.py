"""The page allocator. It keeps each sequence's length and page table on the CPU."""

import operator
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from c128_inductor._old_names import rename_attributes
from c128_inductor.kernels.common.pages import PAGE_ROWS

Mark = tuple[int, int]  # the `length` and the `min_length` that a sequence had


@dataclass
class SequenceState:
    """One sequence in the cache. `pages` lists the pages of its entries, for each ratio."""

    length: int = 0
    min_length: int = 0  # a rollback stops here, since the rings have overwritten earlier tokens
    pages: dict[int, array] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(rename_attributes(SequenceState, state))


class PagePool:
    """Reference-counted page numbers, shared by all the layers of one ratio.

    Page 0 is never handed out: padding is written there.
    """

    def __init__(self, size: int, used: Iterable[int]) -> None:
        self.size, self._users = size, Counter(used)
        self._free = [page for page in range(size - 1, 0, -1) if page not in self._users]

    def share(self, pages: array) -> array:
        self._users.update(pages)
        return pages

    def resize(self, pages: array, count: int) -> None:
        """Allocate or release pages at the end of `pages`, until it has `count`."""
        while len(pages) < count:
            pages.append(self._free.pop())
            self._users[pages[-1]] = 1
        while len(pages) > count:
            page = pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)


class PageAllocator:
    """Gives pages to sequences. A method checks all its arguments before it changes anything."""

    def __init__(
        self, ratios: Iterable[int], max_sequences: int, max_tokens: int, max_rollback: int
    ) -> None:
        self.ratios = sorted(ratios)
        self.max_sequences, self.max_rollback = max_sequences, max_rollback
        self.rebuild({}, max_tokens)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(rename_attributes(PageAllocator, state))

    def rebuild(self, sequences: dict[int, SequenceState], max_tokens: int) -> None:
        """Make new pools, in which only the pages of `sequences` are in use.

        A pool has enough pages however `max_tokens` is split among the sequences, so the other
        methods check the token count and never the free pages.
        """
        self.sequences, self.max_tokens = sequences, max_tokens
        self.pools = {
            ratio: PagePool(
                1 + max_tokens // ratio // PAGE_ROWS + self.max_sequences,
                (page for sequence in sequences.values() for page in sequence.pages[ratio]),
            )
            for ratio in self.ratios
        }

    @property
    def tokens(self) -> int:
        return sum(sequence.length for sequence in self.sequences.values())

    def slot_lengths(self) -> list[int]:
        """Every slot's length, which is 0 for an empty one."""
        sequences = self.sequences
        return [sequences[x].length if x in sequences else 0 for x in range(self.max_sequences)]

    def extend(self, slots: list[int], counts: list[int]) -> list[Mark | None]:
        """Returns what `restore` needs to take this back."""
        self._check_slots(slots, must_exist=False)
        _check_counts(slots, counts)
        self._check_room(sum(counts))
        marks: list[Mark | None] = []
        for slot, count in zip(slots, counts, strict=True):
            sequence = self.sequences.get(slot)
            marks.append((sequence.length, sequence.min_length) if sequence else None)
            sequence = sequence or self._start(slot)
            self._resize(sequence, sequence.length + count)
            sequence.min_length = max(sequence.min_length, sequence.length - self.max_rollback)
        return marks

    def restore(self, slots: list[int], marks: list[Mark | None]) -> None:
        for slot, mark in zip(slots, marks, strict=True):
            if mark is None:
                self.free([slot])
            else:
                self._resize(self.sequences[slot], mark[0])
                self.sequences[slot].min_length = mark[1]

    def rollback(self, slots: list[int], counts: list[int]) -> None:
        self._check_slots(slots)
        _check_counts(slots, counts)
        for slot, count in zip(slots, counts, strict=True):
            if count > (most := self.sequences[slot].length - self.sequences[slot].min_length):
                raise ValueError(
                    f"slot {slot} can roll back {most} tokens at most, got {count}: it holds "
                    f"{self.sequences[slot].length}, and max_rollback={self.max_rollback} "
                    "counts from the most that it has held"
                )
        for slot, count in zip(slots, counts, strict=True):
            self._resize(self.sequences[slot], self.sequences[slot].length - count)

    def free(self, slots: list[int]) -> None:
        self._check_slots(slots)
        for slot in slots:
            self._resize(self.sequences.pop(slot), 0)

    def copy(
        self, sources: list[int], slots: list[int], *, replace: bool
    ) -> dict[int, list[tuple[int, int]]]:
        """Copy each source's sequence to its slot. Return the page copies that the caller must do.

        They are `(source page, target page)` pairs, by ratio. Pages that no rollback can reach are
        never written again, so those are shared and not copied.
        """
        self._check_slots(slots, must_exist=False)
        self._check_slots(list(set(sources)))
        if len(sources) != len(slots):
            raise ValueError(
                f"sources must have {len(slots)} items, one a slot, got {len(sources)}"
            )
        if replace and (empty := set(slots) - self.sequences.keys()):
            raise ValueError(f"slot {min(empty)} holds no sequence: fork copies to an empty slot")
        if not replace and (taken := self.sequences.keys() & slots):
            raise ValueError(f"slot {min(taken)} holds a sequence: free it first")
        lengths = {slot: sequence.length for slot, sequence in self.sequences.items()}
        self._check_room(
            sum(map(lengths.__getitem__, sources)) - sum(lengths.get(s, 0) for s in slots)
        )

        copies, unshared = {}, []
        for source, slot in zip(sources, slots, strict=True):
            if source != slot:
                original = self.sequences[source]
                copies[slot] = SequenceState(original.length, original.min_length)
                for ratio, pages in original.pages.items():
                    shared = settled_pages(original, ratio)
                    copies[slot].pages[ratio] = self.pools[ratio].share(pages[:shared])
                    unshared.append((ratio, pages[shared:], copies[slot].pages[ratio]))
        self.free([slot for slot in copies if slot in self.sequences])
        self.sequences |= copies

        moves: dict[int, list[tuple[int, int]]] = {ratio: [] for ratio in self.ratios}
        for ratio, old, pages in unshared:
            shared = len(pages)
            self.pools[ratio].resize(pages, shared + len(old))
            moves[ratio] += zip(old, pages[shared:], strict=True)
        return moves

    def _start(self, slot: int) -> SequenceState:
        self.sequences[slot] = SequenceState(pages={ratio: array("i") for ratio in self.ratios})
        return self.sequences[slot]

    def _resize(self, sequence: SequenceState, length: int) -> None:
        sequence.length = length
        for ratio, pages in sequence.pages.items():
            self.pools[ratio].resize(pages, page_count(length, ratio))

    def _check_slots(self, slots: list[int], must_exist: bool = True) -> None:
        for slot in slots:
            if not 0 <= slot < self.max_sequences:
                raise ValueError(
                    f"a slot must be in 0..{self.max_sequences - 1}, as max_sequences is "
                    f"{self.max_sequences}, got {slot}"
                )
            if must_exist and slot not in self.sequences:
                raise ValueError(f"slot {slot} holds no sequence")
        if len(set(slots)) < len(slots):
            slot, times = Counter(slots).most_common(1)[0]
            raise ValueError(f"slots must not repeat, got slot {slot} {times} times")

    def _check_room(self, more: int) -> None:
        if self.tokens + more > self.max_tokens:
            raise ValueError(
                f"the cache is full: it holds {self.tokens} of max_tokens={self.max_tokens}, and "
                f"{more} more were asked for; free a sequence, or make a larger cache"
            )


def page_count(length: int, ratio: int) -> int:
    return -(-(length // ratio) // PAGE_ROWS)


def settled_pages(sequence: SequenceState, ratio: int) -> int:
    """How many of its pages are full and beyond any rollback, and so are never written again."""
    return sequence.min_length // ratio // PAGE_ROWS


def integers(name: str, values: Any) -> list[int]:
    """`values` as a list of ints. A GPU tensor is refused: reading it would wait for the GPU."""
    if not getattr(values, "is_cpu", True):
        raise TypeError(f"{name} must be a list of ints, got a tensor on {values.device}")
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{name} must be a list of ints, got {values!r}") from None


def _check_counts(slots: list[int], counts: list[int]) -> None:
    if len(counts) != len(slots):
        raise ValueError(f"counts must have {len(slots)} items, one a slot, got {len(counts)}")
    if min(counts, default=0) < 0:
        raise ValueError(f"counts must not be negative, got {min(counts)}")
