"""The option records of the batch protocol. A field has the name of the op's argument."""

import operator
from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.options import Options as AttentionOptions

__all__ = ["AttentionOptions", "PoolOptions", "SelectOptions"]


@dataclass(frozen=True, kw_only=True)
class PoolOptions:
    ape: Tensor
    overlap: bool
    out_dtype: str  # the dtype's name in `torch`

    @property
    def ratio(self) -> int:
        """It is a constant of the kernel, even among dynamic shapes."""
        return operator.index(self.ape.shape[0])


@dataclass(frozen=True, kw_only=True)
class SelectOptions:
    ratio: int
    k: int
    fp8: bool
    block_size: int | None = None
    candidates: Tensor | None = None
