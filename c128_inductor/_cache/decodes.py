"""Plans a run of steps that each give one token to the same slots, as generating does.

Such plans differ in little but their positions, so each is the last one with those rewritten. That
is quicker than a `Planner`, and gives the same plans.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from c128_inductor._cache.allocator import PageAllocator, SequenceState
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
        self.ring_sizes = np.array([rings.key_rows, *map(rings.group_rows, rings.overlaps)])[
            :, None
        ]
        self.ring_starts = self.ring_sizes * slots
        self.ring_starts[0] += PAGE_ROWS

    def step(
        self, allocator: PageAllocator, starts: list[int], page_list_sizes: Mapping[int, int]
    ) -> Step:
        """The plan for the tokens at `starts`, by which the allocator has just been extended."""
        step: Any = self.planned
        count, positions = len(starts), np.array(starts)
        ring_rows = self.ring_starts + positions % self.ring_sizes
        states = [*map(allocator.sequences.__getitem__, self.slots)]
        step._key_rows[:count] = ring_rows[0]
        for plan in step._streams.values():
            plan.whole.table[:count, 2] = positions
        for number, ratio in enumerate(self.rings.overlaps, 1):
            plan, lists = step._streams[ratio], [x.pages[ratio] for x in states]
            size = page_list_sizes.get(ratio, 0) if step._is_fixed else None
            plan.whole.pages = page_list(lists, allocator, ratio, size)
            ends = np.fromiter(itertools.accumulate(map(len, lists)), np.int32, count) * PAGE_ROWS
            plan.whole.table[1 : count + 1, 4], plan.whole.table[count:, 4] = ends, ends[-1]
            groups, writes = plan.plans[0]
            if len(writes):  # a compressor with no history stores nothing
                writes.view(np.int32)[:count, 1] = ring_rows[number]
            self._close_groups(plan, groups.view(np.int32).ravel(), ratio, starts, states)
        return step  # type: ignore[no-any-return]

    def _close_groups(
        self, plan: Any, groups: Any, ratio: int, starts: list[int], states: list[SequenceState]
    ) -> None:
        """Write the compressor's record and the entry's place for each token that ends a group."""
        ring, last = self.rings.group_rows(ratio) // ratio, ratio - 1  # the ring's size in groups
        buffered = (span_of(ratio, self.rings.overlaps[ratio]) - 1) * MAX_TOKENS
        records: list[int] = []
        entry_rows, positions = [], []
        for row in [row for row, start in enumerate(starts) if start % ratio == last]:
            entry, own_ring = starts[row] // ratio, self.slots[row] * ring
            previous = own_ring + (entry and entry - 1) % ring
            records += starts[row] + 1, row + buffered, previous, own_ring + entry % ring
            entry_rows.append(states[row].pages[ratio][-1] * PAGE_ROWS + entry % PAGE_ROWS)
            positions.append(entry * ratio)
        for target, values, spare in (
            (groups, records, -1),
            (plan.entry_rows, entry_rows, 0),
            (plan.entry_positions, positions, 0),
        ):
            target.fill(spare)
            if values:
                target[: len(values)] = values
