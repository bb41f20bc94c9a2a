"""The compressor in CUDA C++, `compress.cu`. A library is built for each ratio and dtypes."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from c128_inductor.kernels import nvcc
from c128_inductor.kernels.layout import aligned_rows

if TYPE_CHECKING:
    import tvm_ffi

SOURCE = Path(__file__).with_name("compress.cu")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def declines(kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool) -> str | None:
    if overlap:
        return "it does not pool overlapping groups"
    if kv.dtype not in DTYPES:
        return f"it takes float32, bfloat16 and float16, not {kv.dtype}"
    if kv.shape[1] == 0 or kv.shape[1] % 64:
        return f"it takes a positive multiple of 64 channels, not {kv.shape[1]}"
    return nvcc.why_unavailable()


def forward(
    kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool, *, entries: Tensor
) -> None:
    inputs = map(aligned_rows, (kv, score, ape))
    _library(kv, ape, entries).forward(*inputs, table, entries)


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
    library = _library(kv, ape, grad_entries)
    ratio, channels = ape.shape
    # Bounded by the GPU's size and not by the batch's: 4 MiB for ratio 128 on 132 SMs.
    shares = library.backward_shares(grad_entries)
    ape_shares = ape.new_empty(shares * ratio, channels, dtype=torch.float32)
    inputs = map(aligned_rows, (grad_entries, kv, score, ape))
    library.backward(*inputs, table, grad_kv, grad_score, grad_ape, ape_shares)


def defines(
    ratio: int, dtype: torch.dtype, ape_dtype: torch.dtype, out_dtype: torch.dtype
) -> dict[str, nvcc.Define]:
    return {"RATIO": ratio, "INPUT": dtype, "APE": ape_dtype, "OUTPUT": out_dtype}


def _library(kv: Tensor, ape: Tensor, entries: Tensor) -> tvm_ffi.Module:
    return nvcc.load(SOURCE, kv.device, **defines(len(ape), kv.dtype, ape.dtype, entries.dtype))
