"""Builds a step's plan with NumPy, on the CPU."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._cache.allocator import PageAllocator
from c128_inductor._cache.plan import MixedRows, PagedSequences, RatioPlan, RingSizes, Step
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.compressor.paged import planning
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS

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

    @property
    def end(self) -> Ints:
        return self.start + self.count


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
        self.offsets = np.append(0, count.cumsum())
        start = _padded([allocator.sequences[slot].length for slot in slots], size) - count
        self.sequences = _Sequences(_padded(slots, size, -1), self.offsets[:-1], count, start)
        self.ring_row = np.where(
            self.sequences.slot < 0, 0, PAGE_ROWS + self.sequences.slot * rings.key_rows
        )
        self.is_long = count > (0 if all_long else rings.max_short_tokens)
        self.is_fixed = padded_sequences is not None and not self.is_long.any()
        # How many cached keys a long sequence copies out, for its first new token's window.
        self.earlier = np.minimum(start, rings.window - 1) * self.is_long

    def step(self) -> Step:
        sequences, ring = self.sequences, self.rings.key_rows
        owner, position = _ranges(np.maximum(sequences.start, sequences.end - ring), sequences.end)
        key_rows = np.zeros(self.rows, np.int64)
        key_rows[(sequences.first_row - sequences.start)[owner] + position] = self._ring_rows(
            owner, position
        )
        plans = {ratio: self._ratio_plan(ratio) for ratio in self.allocator.ratios or [NO_RATIO]}
        mixed = self._mixed() if self.is_long.any() else None
        offsets, sizes = _tensor(self.offsets[:-_SPARES]), self.rings.sizes(self.allocator)
        return Step(offsets, _tensor(key_rows), plans, mixed, sizes, self.is_fixed)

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
        order = index + np.where(index < 0, earlier_end[owner], new_start[owner])
        return MixedRows(_tensor(_with_spares(short_rows)), _tensor(earlier_rows), _tensor(order))

    def _ratio_plan(self, ratio: int) -> RatioPlan:
        sequences, short, long = self.sequences, None, None
        whole = self._paged_sequences(ratio, sequences.first_row, sequences.count, self.ring_row)
        if self.is_long.any():
            count = sequences.count * ~self.is_long
            short = self._paged_sequences(ratio, count.cumsum() - count, count, self.ring_row)
            count = sequences.count * self.is_long
            long = self._paged_sequences(
                ratio, sequences.first_row, count, (self.earlier + count).cumsum() - count
            )
        if ratio == NO_RATIO:
            return RatioPlan(whole, short, long, [], _tensor([]), _tensor([]))

        pieces = [self._piece(ratio, whole, row) for row in range(0, self.rows or 1, MAX_TOKENS)]
        plans, entry_rows, positions = zip(*pieces, strict=True)
        return RatioPlan(whole, short, long, [*plans], torch.cat(entry_rows), torch.cat(positions))

    def _paged_sequences(
        self, ratio: int, first_row: Ints, count: Ints, key_row: Ints
    ) -> PagedSequences:
        """The table and the pages of the sequences whose `count` is not zero."""
        states, start = self.allocator.sequences, self.sequences.start * (count > 0)
        lists = [
            states[slot].pages[ratio] if new and ratio != NO_RATIO else ()
            for slot, new in zip(self.sequences.slot.tolist(), count.tolist(), strict=True)
        ]
        bounds = np.cumsum([0, *map(len, lists)])
        pages = np.concatenate([*filter(None, lists), np.zeros(_SPARES, np.int32)])
        if self.is_fixed and ratio != NO_RATIO:
            pages = _padded(pages, self.allocator.pools[ratio].size + _SPARES)
        table = np.stack([first_row, count, start, key_row, bounds[:-1] * PAGE_ROWS], axis=1)
        return PagedSequences(_tensor(table), _tensor(pages))

    def _piece(
        self, ratio: int, whole: PagedSequences, first: int
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Plan the compressor for up to `MAX_TOKENS` rows, from row `first` on.

        Returns its two plans, and the pool row and the position of each entry that it will make.
        """
        sequences, rings, rows = self.sequences, self.rings, min(MAX_TOKENS, self.rows - first)
        start, end = (
            sequences.start + np.clip(row - sequences.first_row, 0, sequences.count)
            for row in (first, first + rows)
        )
        plans = planning.prefill(
            *map(torch.from_numpy, (end, end - start, sequences.slot)),
            num_tokens=rows,
            ratio=ratio,
            ring_size=rings.group_rows(ratio),
            overlap=rings.overlaps[ratio],
            pad=rings.history(ratio),
        )
        owner, entry = _ranges(start // ratio, end // ratio)
        page, row = np.divmod(whole.table.numpy()[owner, -1] + entry, PAGE_ROWS)
        results = whole.pages.numpy()[page] * PAGE_ROWS + row, entry * ratio
        entry_rows, positions = (_tensor(_padded(x, len(plans[0]))) for x in results)
        return [*plans], entry_rows, positions


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Concatenate every `range(start, stop)`. Returns each number's range, and the numbers."""
    counts = stops - starts
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum())[owner]


def _padded(values: Any, size: int, fill: int = 0) -> Ints:
    padded = np.full(size, fill, np.int64)
    padded[: len(values)] = values
    return padded


def _with_spares(values: Ints) -> Ints:
    return _padded(values, len(values) + _SPARES)


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))
