"""The autograd graph of a cache's tokens, kept from one call with gradients to the next."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from c128_inductor._cache.model import Cache
from c128_inductor._cache.plan import RingSizes
from c128_inductor._cache.planner import Ints
from c128_inductor._cache.progress import to_device
from c128_inductor._cache.training import Shadows
from c128_inductor.kernels.common.pages import PAGE_ROWS


class _Place(NamedTuple):
    """Where a sequence lies in the shadows, which hold its first `length` tokens."""

    slot: int
    length: int
    pages: dict[int, Ints]  # by ratio


@dataclass(frozen=True)
class History:
    """The shadows of the latest call with gradients, and the layout that the cache had then.

    The cache may since have grown, moved its rows or taken tokens without gradients. The shadows
    stay as they are until the next call with gradients, which copies them into its own layout.

    Attributes:
        shadows: each layer's, or None if it kept no graph of some call with gradients.
        places: one for each row that the batch has now.
    """

    shadows: list[Shadows | None]
    places: list[_Place]
    rings: RingSizes

    @classmethod
    def of_step(cls, cache: Cache, counts: list[int], earlier: "History | None") -> Self:
        """The history for a step to write to, once it has extended `cache` by `counts`."""
        states = [cache._allocator.sequences[slot] for slot in range(len(counts))]
        places = [
            _Place(slot, x.length, {ratio: np.array(x.pages[ratio], np.int64) for ratio in x.pages})
            for slot, x in enumerate(states)
        ]
        memories: Any = cache.layers
        history = cls([Shadows(memory) for memory in memories], places, cache._rings)
        if earlier is not None:
            history._inherit(earlier, memories, counts)
        return history

    def cropped(self, lengths: Sequence[int]) -> Self:
        pairs = zip(self.places, lengths, strict=True)
        return replace(self, places=[x._replace(length=min(x.length, n)) for x, n in pairs])

    def selected(self, rows: Sequence[int]) -> Self:
        return replace(self, places=[self.places[row] for row in rows])

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        """Copies of a cache share the graph, so each of them trains the common prefix."""
        return self

    def _inherit(self, earlier: "History", memories: Any, counts: list[int]) -> None:
        @functools.cache
        def moves(name: str, ratio: int, device: torch.device) -> Tensor:
            return to_device(torch.from_numpy(self._moves(earlier, counts, name, ratio)), device)

        for number, (old, new) in enumerate(zip(earlier.shadows, self.shadows, strict=True)):
            if old is None or new is None or not old.has_step:
                self.shadows[number] = None
                continue
            for name, pool in old.pools.items():
                sources, targets = moves(name, memories[number]._ratio, pool.device)
                new.write(name, targets, pool[sources])

    def _moves(self, earlier: "History", counts: list[int], name: str, ratio: int) -> Ints:
        """`[2, N]`: the rows of a pool in `earlier` that the cache still holds, and where."""
        moves = []
        for old, new, count in zip(earlier.places, self.places, counts, strict=True):
            if name == "entries":
                held = np.arange(old.length // ratio)
            else:
                held = np.arange(max(new.length - count - self._ring(name, ratio), 0), old.length)
            moves.append([earlier.rows(name, ratio, old, held), self.rows(name, ratio, new, held)])
        joined = np.concatenate(moves, axis=1)
        # A page that sequences share is moved once, or its gradient would count several times.
        return joined.take(np.unique(joined[1], return_index=True)[1], axis=1)

    def rows(self, name: str, ratio: int, place: _Place, numbers: Ints) -> Ints:
        """The pool's rows for these entries or tokens of a sequence."""
        if name == "entries":
            return place.pages[ratio][numbers // PAGE_ROWS] * PAGE_ROWS + numbers % PAGE_ROWS
        ring = self._ring(name, ratio)
        return (PAGE_ROWS if name == "window" else 0) + place.slot * ring + numbers % ring

    def _ring(self, name: str, ratio: int) -> int:
        return self.rings.key_rows if name == "window" else self.rings.group_rows(ratio)
