"""What each sequence holds. Every method checks all its arguments before it changes anything."""

import operator
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from c128_inductor.kernels.common.pages import PAGE_ROWS


@dataclass
class Held:
    """One sequence. `pages` lists those of its entries, for each ratio."""

    length: int = 0
    floor: int = 0  # the shortest that a rollback can make it: the rings have lost the rest
    pages: dict[int, array] = field(default_factory=dict)


class Pool:
    """The page numbers of all the layers with one ratio. Page 0 is never handed out."""

    def __init__(self, size: int, used: Iterable[int]) -> None:
        self.size, self._users = size, Counter(used)
        self._free = [page for page in range(size - 1, 0, -1) if page not in self._users]

    def share(self, pages: array) -> array:
        self._users.update(pages)
        return pages

    def resize(self, pages: array, count: int) -> None:
        """Take or return pages at the end of a list."""
        while len(pages) < count:
            pages.append(self._free.pop())
            self._users[pages[-1]] = 1
        while len(pages) > count:
            page = pages.pop()
            self._users[page] -= 1
            if not self._users[page]:
                self._free.append(page)


class Books:
    def __init__(
        self, ratios: Iterable[int], max_sequences: int, max_tokens: int, max_rollback: int
    ) -> None:
        self.ratios = sorted(ratios)
        self.max_sequences, self.max_rollback = max_sequences, max_rollback
        self.open({}, max_tokens)

    def open(self, held: dict[int, Held], max_tokens: int) -> None:
        """Each pool has enough pages however the tokens are split, so only those are counted."""
        self.held, self.max_tokens = held, max_tokens
        self.pools = {
            ratio: Pool(
                1 + max_tokens // ratio // PAGE_ROWS + self.max_sequences,
                (page for sequence in held.values() for page in sequence.pages[ratio]),
            )
            for ratio in self.ratios
        }

    @property
    def tokens(self) -> int:
        return sum(sequence.length for sequence in self.held.values())

    def extend(self, slots: list[int], counts: list[int]) -> None:
        self._check_slots(slots, held=False)
        _check_counts(slots, counts)
        self._check_room(sum(counts))
        for slot, count in zip(slots, counts, strict=True):
            sequence = self.held.get(slot) or self._start(slot)
            self._resize(sequence, sequence.length + count)
            sequence.floor = max(sequence.floor, sequence.length - self.max_rollback)

    def rollback(self, slots: list[int], counts: list[int]) -> None:
        self._check_slots(slots)
        _check_counts(slots, counts)
        for slot, count in zip(slots, counts, strict=True):
            if count > (most := self.held[slot].length - self.held[slot].floor):
                raise ValueError(
                    f"slot {slot} can roll back {most} tokens at most, got {count}: it holds "
                    f"{self.held[slot].length}, and max_rollback={self.max_rollback} counts from "
                    "the most that it has held"
                )
        for slot, count in zip(slots, counts, strict=True):
            self._resize(self.held[slot], self.held[slot].length - count)

    def free(self, slots: list[int]) -> None:
        self._check_slots(slots)
        for slot in slots:
            self._resize(self.held.pop(slot), 0)

    def copy(
        self, sources: list[int], slots: list[int], *, replace: bool
    ) -> dict[int, list[tuple[int, int]]]:
        """Make each slot hold what its source holds now, and list the pages to copy for that.

        Pages that no rollback can reach are never written again, so those are shared.
        """
        self._check_slots(slots, held=False)
        self._check_slots(list(set(sources)))
        if len(sources) != len(slots):
            raise ValueError(
                f"sources must have {len(slots)} items, one a slot, got {len(sources)}"
            )
        if replace and (empty := set(slots) - self.held.keys()):
            raise ValueError(f"slot {min(empty)} holds no sequence: fork copies to an empty slot")
        if not replace and (taken := self.held.keys() & slots):
            raise ValueError(f"slot {min(taken)} holds a sequence: free it first")
        lengths = {slot: sequence.length for slot, sequence in self.held.items()}
        self._check_room(
            sum(map(lengths.__getitem__, sources)) - sum(lengths.get(s, 0) for s in slots)
        )

        copies, unshared = {}, []
        for source, slot in zip(sources, slots, strict=True):
            if source != slot:
                original = self.held[source]
                copies[slot] = Held(original.length, original.floor)
                for ratio, pages in original.pages.items():
                    settled = original.floor // ratio // PAGE_ROWS
                    copies[slot].pages[ratio] = self.pools[ratio].share(pages[:settled])
                    unshared.append((ratio, pages[settled:], copies[slot].pages[ratio]))
        self.free([slot for slot in copies if slot in self.held])
        self.held |= copies

        moves: dict[int, list[tuple[int, int]]] = {ratio: [] for ratio in self.ratios}
        for ratio, old, pages in unshared:
            settled = len(pages)
            self.pools[ratio].resize(pages, settled + len(old))
            moves[ratio] += zip(old, pages[settled:], strict=True)
        return moves

    def _start(self, slot: int) -> Held:
        self.held[slot] = Held(pages={ratio: array("i") for ratio in self.ratios})
        return self.held[slot]

    def _resize(self, sequence: Held, length: int) -> None:
        sequence.length = length
        for ratio, pages in sequence.pages.items():
            self.pools[ratio].resize(pages, -(-(length // ratio) // PAGE_ROWS))

    def _check_slots(self, slots: list[int], held: bool = True) -> None:
        for slot in slots:
            if not 0 <= slot < self.max_sequences:
                raise ValueError(
                    f"a slot must be in 0..{self.max_sequences - 1}, as max_sequences is "
                    f"{self.max_sequences}, got {slot}"
                )
            if held and slot not in self.held:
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


def integers(name: str, values: Any) -> list[int]:
    """A list, a range or an array on the host. A tensor on a GPU would make the host wait."""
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
