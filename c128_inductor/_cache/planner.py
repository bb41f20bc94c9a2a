"""Builds a step's plan with NumPy, on the CPU. Its arrays stand where the step's tensors will."""

import itertools
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from c128_inductor._cache.allocator import PageAllocator
from c128_inductor._cache.plan import MixedRows, PagedSequences, RatioPlan, RingSizes, Step
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS, span_of

NO_RATIO = 0  # the key of the one `RatioPlan` in a model whose layers have no entries

# Tracing specialises a size of 0 or 1, so a list that may be that short ends in spare items.
_SPARES = 2

Ints = NDArray[np.int64]


class _Sequences(NamedTuple):
    """The batch's sequences, followed by empty ones whose slot is -1."""

    slot: Ints
    first_row: Ints
    count: Ints  # type: ignore[assignment]
    start: Ints  # the position of the first new token
    end: Ints


class Planner:
    """Plans the step for tokens that the allocator has just been extended by.

    `rows` is the batch's row count. If `padded_sequences` is given, the list of sequences is padded
    to that length. The two then decide every shape in the plan, unless a sequence is long.
    `all_long` gives every sequence to the training kernel, however few its tokens.
    """

    def __init__(
        self,
        allocator: PageAllocator,
        rings: RingSizes,
        slots: list[int],
        counts: list[int],
        rows: int,
        padded_sequences: int | None,
        all_long: bool = False,
    ) -> None:
        self.allocator, self.rings, self.rows = allocator, rings, rows
        size = (len(slots) if padded_sequences is None else padded_sequences) + _SPARES
        count = _padded(counts, size)
        self.offsets: Any = np.zeros(size + 1, np.int64)
        count.cumsum(out=self.offsets[1:])
        self.states = [allocator.sequences[slot] for slot in slots]
        end = _padded([state.length for state in self.states], size)
        slot = _padded(slots, size, -1)
        self.sequences = _Sequences(slot, self.offsets[:-1], count, end - count, end)
        self.ring_row = np.maximum(PAGE_ROWS + slot * rings.key_rows, 0)
        self.is_long = count > (0 if all_long else rings.max_short_tokens)
        self.has_long = bool(self.is_long.any())
        self.is_fixed = padded_sequences is not None and not self.has_long

    @property
    def earlier(self) -> Ints:
        """How many cached keys a long sequence copies out, for its first new token's window."""
        return np.minimum(self.sequences.start, self.rings.window - 1) * self.is_long

    def step(self, page_list_sizes: Mapping[int, int]) -> Step:
        """`page_list_sizes` lengthens the list of pages that a padded step has for a ratio."""
        sequences, ring = self.sequences, self.rings.key_rows
        owner, position = _ranges(np.maximum(sequences.start, sequences.end - ring), sequences.end)
        key_rows: Any = np.zeros(self.rows, np.int32)
        key_rows[(sequences.first_row - sequences.start)[owner] + position] = self._ring_rows(
            owner, position
        )
        plans = {
            ratio: self._ratio_plan(ratio, page_list_sizes.get(ratio, 0))
            for ratio in self.allocator.ratios or [NO_RATIO]
        }
        mixed, sizes = self._mixed() if self.has_long else None, self.rings.sizes(self.allocator)
        return Step(self.offsets[:-_SPARES], key_rows, plans, mixed, sizes, self.is_fixed)

    def _ring_rows(self, owner: Ints, position: Ints) -> Ints:
        return self.ring_row[owner] + position % self.rings.key_rows

    def _mixed(self) -> MixedRows:
        sequences = self.sequences
        short_rows = _ranges(
            sequences.first_row, sequences.first_row + sequences.count * ~self.is_long
        )[1]
        earlier_rows = _with_spares(
            self._ring_rows(*_ranges(sequences.start - self.earlier, sequences.start))
        )
        owner, index = _ranges(-self.earlier, sequences.count * self.is_long)
        earlier_end, new_start = self.earlier.cumsum(), len(earlier_rows) + sequences.first_row
        order: Any = index + np.where(index < 0, earlier_end[owner], new_start[owner])
        return MixedRows(_with_spares(short_rows), earlier_rows, order)

    def _ratio_plan(self, ratio: int, page_list_size: int) -> RatioPlan:
        sequences, short, long = self.sequences, None, None
        columns = sequences.first_row, sequences.count, self.ring_row
        whole = self._paged_sequences(ratio, *columns, page_list_size if self.is_fixed else None)
        if self.has_long:
            count = sequences.count * ~self.is_long
            short = self._paged_sequences(ratio, count.cumsum() - count, count, self.ring_row)
            count = sequences.count * self.is_long
            long = self._paged_sequences(
                ratio, sequences.first_row, count, (self.earlier + count).cumsum() - count
            )
        if ratio == NO_RATIO:
            return RatioPlan(whole, short, long, [], _padded([], 0), _padded([], 0))

        pieces = [self._piece(ratio, whole, row) for row in range(0, self.rows or 1, MAX_TOKENS)]
        plans, entry_rows, positions = zip(*pieces, strict=True)
        joined: Any = np.concatenate(entry_rows), np.concatenate(positions)
        return RatioPlan(whole, short, long, [*plans], *joined)

    def _paged_sequences(
        self, ratio: int, first_row: Ints, count: Ints, key_row: Ints, size: int | None = None
    ) -> PagedSequences:
        """The table and the pages of the sequences whose `count` is not zero."""
        table: Any = np.zeros((len(count), 5), np.int32)
        table[:, 0], table[:, 1], table[:, 3] = first_row, count, key_row
        table[:, 2] = self.sequences.start * (is_listed := count > 0)
        lists = []
        if ratio != NO_RATIO:
            lists = [x.pages[ratio] for x in itertools.compress(self.states, is_listed.tolist())]
            page_counts = -(self.sequences.end // ratio // -PAGE_ROWS) * is_listed
            table[1:, 4] = page_counts[:-1].cumsum() * PAGE_ROWS
        return PagedSequences(table, page_list(lists, self.allocator, ratio, size))

    def _piece(self, ratio: int, whole: Any, first: int) -> tuple[list[Any], Ints, Ints]:
        """Plan the compressor for up to `MAX_TOKENS` rows, from row `first` on.

        Returns its two plans, and the pool row and the position of each entry that it will make.
        The plans are those of `plan_prefill`, whose ATen code would take most of a step's time.
        """
        sequences, rings, rows = self.sequences, self.rings, min(MAX_TOKENS, self.rows - first)
        start, end = sequences.start, sequences.end
        to_row = sequences.first_row - first - start  # from a position to its row in this piece
        if rows < self.rows:
            start, end = (np.clip(row - to_row, start, end) for row in (0, rows))
        ring, history = rings.group_rows(ratio), rings.history(ratio)
        ring_row = sequences.slot * ring

        owner, entry = _ranges(start // ratio, end // ratio)
        position = entry * ratio
        last, own_ring = position + (ratio - 1), ring_row[owner]
        buffered = np.maximum(start[owner] - last + (span_of(ratio, rings.overlaps[ratio]) - 1), 0)
        groups = _records(
            rows // ratio + len(start),
            last + 1,
            last + to_row[owner] + buffered * MAX_TOKENS,
            (own_ring + np.maximum(position - ratio, 0) % ring) // ratio,
            (own_ring + position % ring) // ratio,
        )
        page, row = np.divmod(whole.table[owner, -1] + entry, PAGE_ROWS)
        entry_rows = _padded(whole.pages[page] * PAGE_ROWS + row, len(groups))

        owner, written = _ranges(np.maximum(end - history, start), end)
        writes = _records(
            min(rows, len(start) * history),
            written + to_row[owner],
            ring_row[owner] + written % ring,
        )
        return [groups, writes], entry_rows, _padded(position, len(groups))


def page_list(lists: list[array], allocator: PageAllocator, ratio: int, size: int | None) -> Any:
    """The lists joined, and then zeros. A padded step gives the `size` that it should have."""
    pages, spares = b"".join(lists), 4 * _SPARES
    if size is not None:
        size = 4 * max(least_page_list(allocator, ratio), size)
        while size < len(pages) + spares:  # shared pages are listed for each of their sequences
            size *= 2
        spares = size - len(pages)
    return np.frombuffer(pages + bytes(spares), np.int32)


def least_page_list(allocator: PageAllocator, ratio: int) -> int:
    """A padded step's list has room for each page of the pool once."""
    return _SPARES + (0 if ratio == NO_RATIO else allocator.pools[ratio].size)


def _records(rows: int, *words: Ints) -> NDArray[np.uint8]:
    """A plan of `rows` records, in which those after the given ones are skipped."""
    records = np.full((rows, len(words)), -1, np.int32)
    for column, values in enumerate(words):
        records[: len(values), column] = values
    return records.view(np.uint8)


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Concatenate every `range(start, stop)`. Returns each number's range, and the numbers."""
    counts = stops - starts
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum())[owner]


def _padded(values: Any, size: int, fill: int = 0) -> Any:
    padded: Any = np.zeros(size, np.int64)
    padded[: len(values)] = values
    if fill:
        padded[len(values) :] = fill
    return padded


def _with_spares(values: Ints) -> Any:
    return _padded(values, len(values) + _SPARES)
