"""The inputs of the indexer's scores."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The result is `scores`, [N, K] in fp32 (fp64 for fp64), and -inf where the index is not that
    of a visible entry."""

    q: Tensor  # [N, H, D]
    keys: Tensor  # [E, D] in q's dtype, laid out as entries
    weights: Tensor  # [N, H], any floating dtype
    indices: Tensor  # [N, K], int32 or int64
    table: Tensor  # [B, 5], see `common.table`
    ratio: int
