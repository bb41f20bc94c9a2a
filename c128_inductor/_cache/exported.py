"""Notices a batch that never ran among those that go to exported programs.

A program cannot count tokens as compiled code does. It shares only the buffers and a `Step` with
its cache, and the contents of both are stored formats. But it takes each batch apart on the CPU
before it runs, so the cache keeps count there.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]

DAMAGED = -1  # the count of a slot whose write was interrupted


class ExportedCounts:
    """For each slot, where the latest batch ends that a program may have run, or `DAMAGED`.

    Attributes:
        only_plans: whether a program came before any layer did. It may hold sequences of which the
            cache has seen nothing.
        is_blind: whether a program was compiled or captured, so that its batches are not seen.
    """

    def __init__(self, slots: int, only_plans: bool, is_blind: bool) -> None:
        self.ends: Ints = np.zeros(slots, np.int64)
        self.only_plans, self.is_blind = only_plans, is_blind

    def covers(self, slots: Ints, lengths: Ints) -> NDArray[np.bool_]:
        """Whether programs may have been given so many tokens of each slot."""
        ends = self.ends[slots]
        return (ends >= lengths) | (self.is_blind & (ends != DAMAGED))

    def advance(self, slots: Ints, ends: Ints) -> Ints:
        """Returns the earlier ends."""
        earlier = self.ends[slots]
        self.ends[slots] = np.where(earlier == DAMAGED, earlier, np.maximum(earlier, ends))
        return earlier

    def retract(self, slots: Ints, ends: Ints, earlier: Ints) -> None:
        """Take back an `advance`, except in the slots that a later batch has advanced."""
        latest = self.ends[slots]
        self.ends[slots] = np.where(latest == ends, earlier, latest)

    def edit(self, change: Callable[[Tensor], Any]) -> None:
        change(torch.from_numpy(self.ends))

    def added_to(self, counts: list[int], lengths: list[int]) -> list[int]:
        """A ring's `counts`, with the tokens that programs have stored in it. Damage stays."""
        held = np.array(counts)
        ends = lengths if self.is_blind else np.maximum(held, self.ends)
        return np.where(held < 0, held, ends).tolist()  # type: ignore[no-any-return]
