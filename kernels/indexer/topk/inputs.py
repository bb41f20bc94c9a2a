"""The inputs of the indexer's selection."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from c128_inductor._compat import is_traced
from c128_inductor.kernels.common import fp8
from c128_inductor.kernels.common.formulas import blocks
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.indexer.shared import key_pages


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The result is `indices`, [N, k] int32: the best k entries in ascending order, then -1.

    A tie goes to the lower index, and a score of NaN ranks last. A pool is `[P, 64, D]` in a
    floating dtype or, only with `fp8`, in the format of `key_pages`.
    """

    q: Tensor  # [N, H, D]
    keys: Tensor  # [E, D] in q's dtype, laid out as entries; or a pool, with `pages`
    weights: Tensor  # [N, H], any floating dtype
    table: Tensor  # [B, 5], see `common.table`
    pages: Tensor | None  # [E / 64] int32: the page of the pool for each 64 entry rows
    ratio: int
    k: int
    fp8: bool = False  # round each row of q and of the keys to FP8 first
    # If given, no sequence has more tokens, and each has whole pages of entry rows to itself.
    longest: int | None = None
    # A *block* is so many consecutive entries. Without `candidates`, the result is the best blocks.
    # One scores as its best visible entry, and that of the last visible entry is always taken.
    block_size: int | None = None
    candidates: Tensor | None = None  # [N, C]: the blocks to search, ascending and then negative

    @property
    def picks_blocks(self) -> bool:
        return self.block_size is not None and self.candidates is None

    @property
    def entry_rows(self) -> int:
        return self.keys.shape[0] if self.pages is None else self.pages.shape[0] * PAGE_ROWS

    @property
    def has_fp8_pages(self) -> bool:
        return self.keys.dtype == torch.uint8

    def rounded(self) -> Self:
        """The same call without `fp8`, for a backend that does not multiply in FP8."""
        if not self.fp8:
            return self
        q, keys, pages = self.q, self.keys, self.pages
        if pages is not None and self.has_fp8_pages:
            keys = key_pages.read(keys, pages, q.shape[2], q.dtype)
        else:
            keys = fp8.rounded((keys if pages is None else keys[pages].flatten(0, 1)).to(q.dtype))
        return replace(self, q=_rounded_in_blocks(q), keys=keys, pages=None, fp8=False)


def _rounded_in_blocks(q: Tensor) -> Tensor:
    """This bounds the fp32 temporaries."""
    if is_traced(q):
        return fp8.rounded(q)
    result = q.new_empty(q.shape)
    for rows in blocks(len(q), q.shape[1] * q.shape[2], q.device):
        result[rows] = fp8.rounded(q[rows])
    return result
