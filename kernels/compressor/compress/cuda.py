"""The compressor in CUDA C++, `compress.cu`. A library is built for each span and dtypes."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import aligned_rows
from c128_inductor.kernels.compressor.compress.inputs import Inputs
from c128_inductor.kernels.compressor.shared.cuda import declines_dtypes
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("compress.cu")


def declines(inputs: Inputs) -> str | None:
    if reason := declines_dtypes(inputs.kv):
        return reason
    channels = inputs.kv.shape[1] // (1 + inputs.overlap)
    if channels == 0 or channels % 64:
        return f"it takes a positive multiple of 64 channels, not {channels}"
    return None


def forward(inputs: Inputs, *, entries: Tensor) -> None:
    tensors = map(aligned_rows, (inputs.kv, inputs.score, inputs.ape))
    _library(inputs, entries.dtype).load(entries.device).forward(*tensors, inputs.table, entries)


def backward(
    inputs: Inputs, *, grad_entries: Tensor, grad_kv: Tensor, grad_score: Tensor, grad_ape: Tensor
) -> None:
    kernels = _library(inputs, grad_entries.dtype).load(grad_entries.device)
    ratio, width = inputs.ape.shape
    # Bounded by the GPU's size and not by the batch's: 4 MiB for ratio 128 on 132 SMs.
    shares = kernels.backward_shares(grad_entries)
    ape_shares = inputs.ape.new_empty(shares * ratio, width, dtype=torch.float32)
    tensors = map(aligned_rows, (grad_entries, inputs.kv, inputs.score, inputs.ape))
    kernels.backward(*tensors, inputs.table, grad_kv, grad_score, grad_ape, ape_shares)


def defines(
    ratio: int, overlap: bool, channels: int, *dtypes: torch.dtype
) -> dict[str, nvcc.Define]:
    """The dtypes are those of the input, ape and the output."""
    # A thread pools a short span alone, if the channels fill whole warps.
    solo = ratio * (1 + overlap) <= 8 and channels % 128 == 0
    types = zip(("INPUT", "APE", "OUTPUT"), dtypes, strict=True)
    return {"RATIO": ratio, "OVERLAP": overlap, "SOLO": solo, **dict(types)}


def library(inputs: Inputs) -> Library:
    return _library(inputs, inputs.entries_dtype)


def _library(inputs: Inputs, entries_dtype: torch.dtype) -> Library:
    ratio, width = inputs.ape.shape
    dtypes = inputs.kv.dtype, inputs.ape.dtype, entries_dtype
    channels = width // (1 + inputs.overlap)
    return nvcc.library(SOURCE, **defines(ratio, inputs.overlap, channels, *dtypes))
