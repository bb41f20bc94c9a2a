"""Sparse attention on Hopper, `hopper.cu`. A library is built for each dtype and head size."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.attention.shared.cuda import (
    backward_record,
    defines,
    new_tiles,
    record_of,
)
from c128_inductor.kernels.attention.sparse.inputs import Backward, Inputs
from c128_inductor.kernels.common.layout import aligned_rows, dense
from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("hopper.cu")
NEEDS_HOPPER = True

# Of a key and of its value.
WIDTHS = (*((channels, channels) for channels in sm90.CHANNELS), (576, 512))


def declines(inputs: Inputs) -> str | None:
    channels = inputs.q.shape[2]
    if (channels, inputs.value_dim) not in WIDTHS:
        return (
            "it takes keys of 128, 256 or 512 channels that are their own values, or of 576 with "
            f"a value_dim of 512, not of {channels} with {inputs.value_dim}"
        )
    return sm90.declines_scale(inputs.scale) or sm90.declines(inputs.q)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if out.numel():
        record = _record(inputs) | {"out": out, "lse": lse, "ordered": None}
        library(inputs).load(out.device).forward(dense(inputs.q), record)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    grad_kv, sink_terms = tensors.lse.new_zeros(inputs.kv.shape), tensors.new_sink_terms()
    if tensors.out.numel():
        record = _record(inputs) | backward_record(tensors, sink_terms)
        record |= sm90.scatter_sums(grad_kv, ordered=torch.are_deterministic_algorithms_enabled())
        record["ordered"] = torch.empty_like(record["indices"])
        library(inputs).load(grad_kv.device).backward(dense(inputs.q), record)
    sm90.copy_scattered(grad_kv, tensors.grad_kv)
    tensors.sum_sink_terms(sink_terms)


def library(inputs: Inputs) -> Library:
    return library_for(inputs.q.dtype, int(inputs.q.shape[2]), int(inputs.value_dim))


@functools.cache
def library_for(dtype: torch.dtype, channels: int, value_dim: int) -> Library:
    variant = defines(dtype, value_dim, listed=True, windowed=False)
    return nvcc.library(SOURCE, **variant, C128_TAIL=channels - value_dim)


def _record(inputs: Inputs) -> sm90.Record:
    return record_of(inputs.options()) | {
        "kv": aligned_rows(inputs.kv),
        "table": dense(inputs.table),
        "kv_table": dense(inputs.kv_table),
        "tiles": new_tiles(inputs.q, inputs.table),
    }
