"""What the launchers of the indexer's Hopper kernels share."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import Library

CHANNELS = (64, 128)
HEADS = 64  # of one matrix product


def declines_query(q: Tensor) -> str | None:
    _, heads, channels = q.shape
    if channels not in CHANNELS or not 0 < heads <= HEADS:
        return f"it takes 1 to {HEADS} heads of 64 or 128 channels, not {heads} of {channels}"
    return sm90.declines(q)


def defines(dtype: torch.dtype, channels: int, heads: int = HEADS) -> dict[str, nvcc.Define]:
    return sm90.defines(dtype, channels) | {"C128_HEADS": heads}


def library_for(source: Path, q: Tensor) -> Library:
    """`source`, for the dtype and the head size of `q`."""
    return nvcc.library(source, **defines(q.dtype, q.shape[2]))
