"""The inputs of decode attention."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.options import Options


@dataclass(frozen=True, kw_only=True)
class Inputs(Options):
    """The pools are as `common.pages` describes, and already hold the new keys and entries.

    The results are those of compressed attention.
    """

    q: Tensor  # [N, H, D]
    window_pool: Tensor
    entry_pool: Tensor | None
    table: Tensor  # [B, 5]; its `key_row` and `entry_row` may come in any order
    pages: Tensor | None  # int32: the page of `entry_pool` for each 64 entry rows, if there is one
    ring: int  # a sequence's rows in `window_pool`: position p is at `key_row + p % ring`
