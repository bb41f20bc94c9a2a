"""The inputs of the planner."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The result is `table`, [B, 5] int32. See `common.table`."""

    offsets: Tensor  # [B + 1], int32 or int64: where each sequence starts
    lengths: Tensor | None  # [B], int32 or int64; None if the sequences touch and start at row 0
    rows: int  # of the batch's tensors, under 2³¹
    ratio: int
    name: str = "offsets"  # what error messages call `offsets`
