"""The compressor in CUDA C++, `compress.cu`. A library is built for each span and dtypes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import aligned_rows
from c128_inductor.kernels.runtime import nvcc

if TYPE_CHECKING:
    import tvm_ffi

SOURCE = Path(__file__).with_name("compress.cu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def declines(kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool) -> str | None:
    if kv.dtype not in DTYPES:
        return f"it takes float32, bfloat16 and float16, not {kv.dtype}"
    channels = kv.shape[1] // (1 + overlap)
    if channels == 0 or channels % 64:
        return f"it takes a positive multiple of 64 channels, not {channels}"
    return nvcc.why_unavailable()


def forward(
    kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool, *, entries: Tensor
) -> None:
    inputs = map(aligned_rows, (kv, score, ape))
    _library(kv, ape, overlap, entries).forward(*inputs, table, entries)


def backward(
    grad_entries: Tensor,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    table: Tensor,
    overlap: bool,
    *,
    grad_kv: Tensor,
    grad_score: Tensor,
    grad_ape: Tensor,
) -> None:
    library = _library(kv, ape, overlap, grad_entries)
    ratio, width = ape.shape
    # Bounded by the GPU's size and not by the batch's: 4 MiB for ratio 128 on 132 SMs.
    shares = library.backward_shares(grad_entries)
    ape_shares = ape.new_empty(shares * ratio, width, dtype=torch.float32)
    inputs = map(aligned_rows, (grad_entries, kv, score, ape))
    library.backward(*inputs, table, grad_kv, grad_score, grad_ape, ape_shares)


def defines(
    ratio: int, overlap: bool, channels: int, *dtypes: torch.dtype
) -> dict[str, nvcc.Define]:
    """The dtypes are those of the input, ape and the output."""
    # A thread pools a short span alone, if the channels fill whole warps.
    solo = ratio * (1 + overlap) <= 8 and channels % 128 == 0
    types = zip(("INPUT", "APE", "OUTPUT"), dtypes, strict=True)
    return {"RATIO": ratio, "OVERLAP": overlap, "SOLO": solo, **dict(types)}


def _library(kv: Tensor, ape: Tensor, overlap: bool, entries: Tensor) -> tvm_ffi.Module:
    dtypes = kv.dtype, ape.dtype, entries.dtype
    return nvcc.load(SOURCE, kv.device, **defines(len(ape), overlap, entries.shape[1], *dtypes))
