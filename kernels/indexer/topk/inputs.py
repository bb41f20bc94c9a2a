"""The inputs of the indexer's selection."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.common.pages import PAGE_ROWS


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The result is `indices`, [N, k] int32: the best k entries in ascending order, then -1.

    A tie goes to the lower index, and a score of NaN ranks last.
    """

    q: Tensor  # [N, H, D]
    keys: Tensor  # [E, D] in q's dtype, laid out as entries; with `pages`, a float pool [P, 64, D]
    weights: Tensor  # [N, H], any floating dtype
    table: Tensor  # [B, 5], see `common.table`
    pages: Tensor | None  # [E / 64] int32: the page of the pool for each 64 entry rows
    ratio: int
    k: int

    @property
    def entry_rows(self) -> int:
        return self.keys.shape[0] if self.pages is None else self.pages.shape[0] * PAGE_ROWS
