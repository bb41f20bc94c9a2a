"""Plans a run of steps that each give one token to the same slots, as generating does.

Such plans differ in little but their positions, so each is the last one with those rewritten. That
is quicker than a `Planner`, and gives the same plans.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from c128_inductor._cache.allocator import PageAllocator
from c128_inductor._cache.plan import RingSizes, Step
from c128_inductor._cache.planner import page_list
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS, span_of


class Decodes:
    """Keeps a planned step of NumPy arrays, and overwrites it for each later one.

    `key` is all that the plan depends on, other than its sequences' lengths and pages.
    """

    def __init__(self, key: Any, planned: Step, slots: list[int], rings: RingSizes) -> None:
        self.key, self.planned, self.slots, self.rings = key, planned, slots, rings
        # A row for the ring of keys, and one for each compressor's.
        sizes = [rings.key_rows, *map(rings.group_rows, rings.overlaps)]
        self.ring_sizes = np.array(sizes, np.int32)[:, None]
        self.ring_starts = self.ring_sizes * np.array(slots, np.int32)
        self.ring_starts[0] += PAGE_ROWS
        self.listed: dict[int, Any] = {}  # by ratio: what its list of pages was made from
        self.unclosed: set[int] = set()  # the ratios whose plans are known to close no group

    def step(
        self, allocator: PageAllocator, starts: list[int], page_list_sizes: Mapping[int, int]
    ) -> Step:
        """The plan for the tokens at `starts`, by which the allocator has just been extended."""
        step: Any = self.planned
        count, positions = len(starts), np.array(starts, np.int32)
        ring_rows = self.ring_starts + positions % self.ring_sizes
        step._key_rows[:count] = ring_rows[0]
        for plan in step._streams.values():
            plan.whole.table[:count, 2] = positions
        for number, ratio in enumerate(self.rings.overlaps, 1):
            plan, pool = step._streams[ratio], allocator.pools[ratio]
            size = page_list_sizes.get(ratio, 0) if step._is_fixed else None
            if self.listed.get(ratio) != (source := (pool, pool.changes, size)):
                self._list_pages(plan.whole, allocator, ratio, size)
                self.listed[ratio] = source
            if len(writes := plan.plans[0][1]):  # a compressor with no history stores nothing
                writes.view(np.int32)[:count, 1] = ring_rows[number]
            closing = (positions % ratio == ratio - 1).nonzero()[0].tolist()
            if closing or ratio not in self.unclosed:
                self.unclosed.discard(ratio)
                self._close_groups(plan, allocator, ratio, starts, closing)
            if not closing:
                self.unclosed.add(ratio)
        return step  # type: ignore[no-any-return]

    def _list_pages(
        self, sequences: Any, allocator: PageAllocator, ratio: int, size: int | None
    ) -> None:
        lists, count = [allocator.sequences[x].pages[ratio] for x in self.slots], len(self.slots)
        sequences.pages = page_list(lists, allocator, ratio, size)
        ends = np.fromiter(itertools.accumulate(map(len, lists)), np.int32, count) * PAGE_ROWS
        sequences.table[1 : count + 1, 4], sequences.table[count:, 4] = ends, ends[-1]

    def _close_groups(
        self, plan: Any, allocator: PageAllocator, ratio: int, starts: list[int], rows: list[int]
    ) -> None:
        """Write the compressor's record and the entry's place for the `rows` that end a group."""
        ring = self.rings.group_rows(ratio) // ratio  # its size in groups
        buffered = (span_of(ratio, self.rings.overlaps[ratio]) - 1) * MAX_TOKENS
        records: list[int] = []
        entry_rows, positions = [], []
        for row in rows:
            slot, start = self.slots[row], starts[row]
            entry, own_ring = start // ratio, slot * ring
            previous = own_ring + (entry and entry - 1) % ring
            records += start + 1, row + buffered, previous, own_ring + entry % ring
            last_page = allocator.sequences[slot].pages[ratio][-1]
            entry_rows.append(last_page * PAGE_ROWS + entry % PAGE_ROWS)
            positions.append(entry * ratio)
        for target, values, spare in (
            (plan.plans[0][0].view(np.int32).ravel(), records, -1),
            (plan.entry_rows, entry_rows, 0),
            (plan.entry_positions, positions, 0),
        ):
            target.fill(spare)
            if values:
                target[: len(values)] = values
