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
from c128_inductor._cache.transfer import Packed
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS, span_of


class Decodes:
    """Keeps a planned step, and overwrites it for each later one.

    `key` is all that the plan depends on, other than its sequences' lengths and pages.
    """

    def __init__(self, key: Any, planned: Step, slots: list[int], rings: RingSizes) -> None:
        self.key, self.slots, self.rings = key, slots, rings
        self.packed = Packed(planned).editable()
        # A row for the ring of keys, and one for each compressor's.
        sizes = [rings.key_rows, *map(rings.group_rows, rings.overlaps)]
        self.ring_sizes = np.array(sizes, np.int32)[:, None]
        self.ring_starts = self.ring_sizes * np.array(slots, np.int32)
        self.ring_starts[0] += PAGE_ROWS
        self.listed: dict[int, Any] = {}  # by ratio: what its list of pages was made from
        self.unclosed: set[int] = set()  # the ratios whose plans are known to close no group

    def step(
        self, allocator: PageAllocator, starts: list[int], page_list_sizes: Mapping[int, int]
    ) -> Packed:
        """The plan for the tokens at `starts`, by which the allocator has just been extended."""
        for ratio, pool in allocator.pools.items():
            size = page_list_sizes.get(ratio, 0) if self.packed.step._is_fixed else None
            if self.listed.get(ratio) != (source := (pool, pool.changes, size)):
                self._list_pages(allocator, ratio, size)
                self.listed[ratio] = source

        step: Any = self.packed.step
        count, positions = len(starts), np.array(starts, np.int32)
        ring_rows = self.ring_starts + positions % self.ring_sizes
        step._key_rows[:count] = ring_rows[0]
        for plan in step._streams.values():
            plan.whole.table[:count, 2] = positions
        for number, ratio in enumerate(self.rings.overlaps, 1):
            plan = step._streams[ratio]
            groups, writes = plan.plans[0]
            if len(writes):  # a compressor with no history stores nothing
                writes.view(np.int32)[:count, 1] = ring_rows[number]
            (closing,) = (positions % ratio == ratio - 1).nonzero()
            if ratio not in self.unclosed:
                groups.view(np.int32)[:], plan.entry_rows[:], plan.entry_positions[:] = -1, 0, 0
                self.unclosed.add(ratio)
            if len(closing):
                self.unclosed.remove(ratio)
                self._close_groups(plan, ratio, closing, positions, ring_rows[number])
        return self.packed

    def _list_pages(self, allocator: PageAllocator, ratio: int, size: int | None) -> None:
        sequences: Any = self.packed.step._streams[ratio].whole
        lists, count = [allocator.sequences[x].pages[ratio] for x in self.slots], len(self.slots)
        ends = np.fromiter(itertools.accumulate(map(len, lists)), np.int32, count) * PAGE_ROWS
        sequences.table[1 : count + 1, 4], sequences.table[count:, 4] = ends, ends[-1]
        pages = page_list(lists, allocator, ratio, size)
        if len(pages) == len(sequences.pages):
            sequences.pages[:] = pages
        else:
            planned = self.packed.step._map(lambda x: pages if x is sequences.pages else x)
            self.packed = Packed(planned).editable()

    def _close_groups(
        self, plan: Any, ratio: int, rows: Any, positions: Any, ring_rows: Any
    ) -> None:
        """Write the compressor's record and the entry's place for the `rows` that end a group."""
        count, last, own = len(rows), positions[rows], ring_rows[rows] // ratio
        entry, ring = last // ratio, self.rings.group_rows(ratio) // ratio  # its size in groups
        buffered = (span_of(ratio, self.rings.overlaps[ratio]) - 1) * MAX_TOKENS
        previous = own - entry % ring + np.maximum(entry - 1, 0) % ring
        plan.plans[0][0].view(np.int32)[:count].T[:] = last + 1, rows + buffered, previous, own
        page, row = np.divmod(plan.whole.table[rows, 4] + entry, PAGE_ROWS)
        plan.entry_rows[:count] = plan.whole.pages[page] * PAGE_ROWS + row
        plan.entry_positions[:count] = entry * ratio
