"""The paged compressor in CUDA C++, `paged.cu`. A library is built for each ratio and dtypes."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import aligned_rows, dense, updated
from c128_inductor.kernels.compressor.compress.cuda import DTYPES
from c128_inductor.kernels.runtime import nvcc

SOURCE = Path(__file__).with_name("paged.cu")


def declines(kv_buffer: Tensor, kv_input: Tensor, *inputs: Tensor) -> str | None:
    *_, out, _overlap, _zero_rest = inputs
    for x in kv_buffer, kv_input, out:
        if x.dtype not in DTYPES:
            return f"it takes float32, bfloat16 and float16, not {x.dtype}"
    if out.shape[1] % 64:
        return f"it takes a multiple of 64 channels, not {out.shape[1]}"
    return nvcc.why_unavailable()


def prefill(
    kv_buffer: Tensor,
    kv_input: Tensor,
    ape: Tensor,
    plan_c: Tensor,
    plan_w: Tensor,
    out: Tensor,
    overlap: bool,
    zero_rest: bool,
) -> None:
    _launch("prefill", kv_buffer, kv_input, ape, [plan_c, plan_w], out, overlap, zero_rest)


def decode(
    kv_buffer: Tensor,
    kv_input: Tensor,
    ape: Tensor,
    plan_d: Tensor,
    out: Tensor,
    overlap: bool,
    zero_rest: bool,
) -> None:
    _launch("decode", kv_buffer, kv_input, ape, [plan_d], out, overlap, zero_rest)


def defines(ratio: int, overlap: bool, *dtypes: torch.dtype) -> dict[str, nvcc.Define]:
    """The dtypes are those of the buffer, the input, ape and the output."""
    types = zip(("BUFFER", "INPUT", "APE", "OUTPUT"), dtypes, strict=True)
    return {"RATIO": ratio, "OVERLAP": overlap, **dict(types)}


def _launch(
    name: str,
    kv_buffer: Tensor,
    kv_input: Tensor,
    ape: Tensor,
    plans: list[Tensor],
    out: Tensor,
    overlap: bool,
    zero_rest: bool,
) -> None:
    dtypes = (x.dtype for x in (kv_buffer, kv_input, ape, out))
    library = nvcc.load(SOURCE, ape.device, **defines(len(ape), overlap, *dtypes))
    inputs = aligned_rows(kv_input), aligned_rows(ape), *map(dense, plans)
    with updated(kv_buffer) as pages, updated(out) as entries:
        getattr(library, name)(pages, *inputs, entries, zero_rest)
