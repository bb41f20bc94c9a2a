"""The page allocator. It keeps each sequence's length and page table on the CPU."""

import operator
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from c128_inductor._checks import MAX_ROWS
from c128_inductor._old_names import rename_attributes
from c128_inductor.kernels.common.pages import PAGE_ROWS

MOST_TOKENS = MAX_ROWS // 2  # a pool of entries has rows for the tokens and for the slots

Mark = tuple[int, int]  # the `length` and the `min_length` that a sequence had


@dataclass
class SequenceState:
    """One sequence in the cache. `pages` lists the pages of its entries, for each ratio."""

    length: int = 0
    min_length: int = 0  # a rollback stops here, since the rings have overwritten earlier tokens
    pages: dict[int, array] = field(default_factory=dict)
    room: int = field(default=0, compare=False)  # `pages` suffice for at least this length

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(rename_attributes(SequenceState, state))


class PagePool:
    """Reference-counted page numbers, shared by all the layers of one ratio.

    Page 0 is never handed out: padding is written there.
    """

    changes = 0  # grows whenever some sequence's list of pages may have changed

    def __init__(self, size: int, used: Iterable[int]) -> None:
        self.size, self._users = size, Counter(used)
        self._free = [page for page in range(size - 1, 0, -1) if page not in self._users]

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def share(self, pages: array) -> array:
        self.changes += 1
        self._users.update(pages)
        return pages

    def resize(self, pages: array, count: int) -> None:
        """Allocate or release pages at the end of `pages`, until it has `count`."""
        self.changes += len(pages) != count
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

        A pool has enough pages however `max_tokens` is split among the sequences, so the free pages
        matter only once sequences share some and their lengths add up to more.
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
        """The sum of the lengths, which counts a shared prefix once for each sequence."""
        return sum([sequence.length for sequence in self.sequences.values()])

    @property
    def free_tokens(self) -> int:
        """How many more tokens fit, however they are divided among the slots."""
        tokens = self.tokens
        held = {
            ratio: tokens - self._repeated_pages(ratio) * PAGE_ROWS * ratio for ratio in self.ratios
        }
        least = min(held.values(), default=tokens)
        # The pools that share less than that may run out of pages sooner.
        bounds = [self._room_in_pool(ratio) for ratio in self.ratios if held[ratio] > least]
        return max(min(self.max_tokens - least, MOST_TOKENS - tokens, *bounds), 0)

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
        sequences, rollback = self.sequences, self.max_rollback
        for slot, count in zip(slots, counts, strict=True):
            if slot in sequences:
                sequence = sequences[slot]
                marks.append((sequence.length, sequence.min_length))
            else:
                sequence = self._start(slot)
                marks.append(None)
            sequence.length = length = sequence.length + count
            if length - rollback > sequence.min_length:
                sequence.min_length = length - rollback
            if length > sequence.room:
                self._resize(sequence, length)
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
            length = self.sequences[slot].length
            if count != length and count > (most := length - self.sequences[slot].min_length):
                raise ValueError(
                    f"slot {slot} can roll back {most} tokens at most, got {count}: it holds "
                    f"{length}, and max_rollback={self.max_rollback} counts from the most that it "
                    "has held"
                )
        for slot, count in zip(slots, counts, strict=True):
            sequence = self.sequences[slot]
            self._resize(sequence, sequence.length - count)
            sequence.min_length = min(sequence.min_length, sequence.length)

    def free(self, slots: list[int]) -> None:
        self._check_slots(slots)
        for slot in slots:
            self._resize(self.sequences.pop(slot), 0)

    def abandon(self, slots: list[int]) -> None:
        """A change of `slots` was cut short. Each keeps a token, so that none passes for new."""
        others = {slot: x for slot, x in self.sequences.items() if slot not in slots}
        self.rebuild(others, self.max_tokens)
        for slot in slots:
            self._resize(self._start(slot), 1)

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
        self._check_room_for_copies(dict(zip(slots, sources, strict=True)))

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
        sequence.length, sequence.room = length, 0
        room = MOST_TOKENS
        for ratio, pages in sequence.pages.items():
            self.pools[ratio].resize(pages, page_count(length, ratio))
            room = min(room, (len(pages) * PAGE_ROWS + 1) * ratio - 1)
        sequence.room = room

    def _check_slots(self, slots: list[int], must_exist: bool = True) -> None:
        is_held = self.sequences.keys() >= (distinct := set(slots))
        for slot in () if is_held else slots:
            if not 0 <= slot < self.max_sequences:
                raise ValueError(
                    f"a slot must be in 0..{self.max_sequences - 1}, as max_sequences is "
                    f"{self.max_sequences}, got {slot}"
                )
            if must_exist and slot not in self.sequences:
                raise ValueError(f"slot {slot} holds no sequence")
        if len(distinct) < len(slots):
            slot, times = Counter(slots).most_common(1)[0]
            raise ValueError(f"slots must not repeat, got slot {slot} {times} times")

    def _check_room(self, more: int) -> None:
        if self.tokens + more > self.max_tokens and more > (free := self.free_tokens):
            self._refuse(free, f"{more} more were asked for")

    def _check_room_for_copies(self, sources: dict[int, int]) -> None:
        """`sources` maps each slot that will be replaced or filled to the slot that it copies."""
        after = [
            (self.sequences[sources.get(slot, slot)], sources.get(slot, slot) != slot)
            for slot in self.sequences.keys() | sources.keys()
        ]
        held = tokens = sum(sequence.length for sequence, _ in after)
        fits = tokens <= MOST_TOKENS
        for ratio in self.ratios if tokens > self.max_tokens else []:
            kept: set[int] = set()
            listed = copied = 0
            for sequence, is_copy in after:
                pages = sequence.pages[ratio]
                shared = settled_pages(sequence, ratio) if is_copy else len(pages)
                kept.update(pages[:shared])
                listed, copied = listed + len(pages), copied + len(pages) - shared
            fits = fits and len(kept) + copied < self.pools[ratio].size
            held = min(held, tokens - (listed - len(kept) - copied) * PAGE_ROWS * ratio)
        if not fits or held > self.max_tokens:
            self._refuse(self.free_tokens, "the copies need more than the rest")

    def _refuse(self, free: int, request: str) -> NoReturn:
        raise ValueError(
            f"the cache is full: it holds {self.max_tokens - free} of max_tokens="
            f"{self.max_tokens}, and {request}; free a sequence, or make a larger cache"
        )

    def _repeated_pages(self, ratio: int) -> int:
        """How many more pages the sequences list than they use."""
        pool = self.pools[ratio]
        listed = sum([len(sequence.pages[ratio]) for sequence in self.sequences.values()])
        return listed - (pool.size - 1 - pool.free_pages)

    def _room_in_pool(self, ratio: int) -> int:
        """One less than the fewest tokens that could need more pages than the pool has left."""
        lengths, pages = self.slot_lengths(), self.pools[ratio].free_pages + 1
        to_next_page = sorted((page_count(n, ratio) * PAGE_ROWS + 1) * ratio - n for n in lengths)
        return sum(to_next_page[:pages]) + max(pages - len(lengths), 0) * PAGE_ROWS * ratio - 1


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
        return [*map(operator.index, values)]
    except TypeError:
        raise TypeError(f"{name} must be a list of ints, got {values!r}") from None


def _check_counts(slots: list[int], counts: list[int]) -> None:
    if len(counts) != len(slots):
        raise ValueError(f"counts must have {len(slots)} items, one a slot, got {len(counts)}")
    if min(counts, default=0) < 0:
        raise ValueError(f"counts must not be negative, got {min(counts)}")
