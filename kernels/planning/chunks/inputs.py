"""The inputs of the chunk planner."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The results have the dtype of `offsets`.

    lengths         [B]
    chunk_offsets   [B + 1]   the number of each sequence's first chunk, then the count of all
    indices         [C, 2]    the first C chunks as (sequence, chunk within it), then -1
    """

    offsets: Tensor  # [B + 1], int32 or int64
    chunk_size: int  # under 2³¹
    tokens: int  # where `offsets` ends at the latest, under 2³¹
