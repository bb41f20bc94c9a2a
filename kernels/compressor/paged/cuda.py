"""The paged compressor in CUDA C++, `paged.cu`. A library is built for each ratio and dtypes."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import aligned_rows, dense, updated
from c128_inductor.kernels.compressor.paged.inputs import DecodeInputs, Inputs, PrefillInputs
from c128_inductor.kernels.compressor.shared.cuda import declines_dtypes
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("paged.cu")


def declines(inputs: Inputs) -> str | None:
    if reason := declines_dtypes(inputs.kv_buffer, inputs.kv_input, inputs.out):
        return reason
    if inputs.out.shape[1] % 64:
        return f"it takes a multiple of 64 channels, not {inputs.out.shape[1]}"
    return None


def prefill(inputs: PrefillInputs) -> None:
    _launch("prefill", inputs, [inputs.plan_c, inputs.plan_w])


def decode(inputs: DecodeInputs) -> None:
    _launch("decode", inputs, [inputs.plan_d])


def defines(ratio: int, overlap: bool, *dtypes: torch.dtype) -> dict[str, nvcc.Define]:
    """The dtypes are those of the buffer, the input, ape and the output."""
    types = zip(("BUFFER", "INPUT", "APE", "OUTPUT"), dtypes, strict=True)
    return {"RATIO": ratio, "OVERLAP": overlap, **dict(types)}


def library(inputs: Inputs) -> Library:
    dtypes = (x.dtype for x in (inputs.kv_buffer, inputs.kv_input, inputs.ape, inputs.out))
    return _library(int(inputs.ape.shape[0]), inputs.overlap, *dtypes)


@functools.cache
def _library(ratio: int, overlap: bool, *dtypes: torch.dtype) -> Library:
    return nvcc.library(SOURCE, **defines(ratio, overlap, *dtypes))


def _launch(name: str, inputs: Inputs, plans: list[Tensor]) -> None:
    ape = inputs.ape
    launch = getattr(library(inputs).load(ape.device), name)
    tensors = aligned_rows(inputs.kv_input), aligned_rows(ape), *map(dense, plans)
    with updated(inputs.kv_buffer) as pages, updated(inputs.out) as entries:
        launch(pages, *tensors, entries, inputs.zero_rest)
