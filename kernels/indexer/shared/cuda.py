"""What the launchers of the indexer's Hopper kernels share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from c128_inductor.kernels.attention.shared.cuda import DTYPES, defines
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.device import why_not_hopper

if TYPE_CHECKING:
    import tvm_ffi

CHANNELS = (64, 128)
HEADS = 64  # of one matrix product


def declines_query(q: Tensor) -> str | None:
    _, heads, channels = q.shape
    if q.dtype not in DTYPES:
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if channels not in CHANNELS or not 0 < heads <= HEADS:
        return f"it takes 1 to {HEADS} heads of 64 or 128 channels, not {heads} of {channels}"
    return why_not_hopper(q.device) or nvcc.why_unavailable()


def library(source: Path, q: Tensor) -> tvm_ffi.Module:
    """`source`, built for the dtype and the head size of `q`."""
    return nvcc.load(source, q.device, **defines(q.dtype, q.shape[2]))
