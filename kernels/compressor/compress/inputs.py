"""The inputs of the compressor."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The result is `entries`, [E, D] in fp32, bf16 or fp16, or in fp64 from fp64.

    A sequence writes entry `i`, for `position // R <= i < (position + length) // R`, at row
    `entry_row + i`. Every other row is zero.

    With `overlap` the inputs are 2D wide. Entry `i` then pools the first D channels of group
    `i - 1`, if there is one, and the last D of group `i`.
    """

    kv: Tensor  # [M, D], addressed by the table's `key_row`
    score: Tensor  # like kv
    ape: Tensor  # [R, D] in kv's dtype or fp32
    table: Tensor  # [B, 5], see `common.table`
    overlap: bool
    out_dtype: str | None = None  # by name; a backward from an older graph has none

    @property
    def entries_dtype(self) -> torch.dtype:
        return getattr(torch, self.out_dtype) if self.out_dtype else self.kv.dtype
