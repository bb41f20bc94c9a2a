"""Decode attention on Hopper, `hopper.cu`. A library is built for each dtype, head size and format
of the pages."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.attention.decode.inputs import Inputs
from c128_inductor.kernels.attention.shared import cuda as attention
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.sm90.launch import TILE_ROWS, declines_heads
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("hopper.cu")
NEEDS_HOPPER = True


def declines(inputs: Inputs) -> str | None:
    q, pool = inputs.q, inputs.window_pool
    if pool.dtype not in (q.dtype, torch.uint8):
        return f"it takes pages of FP8 or of q's dtype, not {pool.dtype} beside {q.dtype}"
    return declines_heads(q, inputs.cos, inputs.scale)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if not out.numel():
        return
    q = inputs.q
    tokens, heads, channels = q.shape
    blocks = properties_of(q.device).multiprocessors
    record = attention.record_of(inputs) | {
        "window_pool": dense(inputs.window_pool),
        "entry_pool": None if inputs.entry_pool is None else dense(inputs.entry_pool),
        "pages": None if inputs.pages is None else dense(inputs.pages),
        "table": dense(inputs.table),
        "ring": inputs.ring,
        "is_deterministic": torch.are_deterministic_algorithms_enabled(),
        "splits": inputs.table.new_empty(tokens * -(-heads // TILE_ROWS), 2),
        "parts": q.new_empty(blocks, TILE_ROWS, channels),
        "part_lse": lse.new_empty(blocks, TILE_ROWS),
        "out": out,
        "lse": lse,
    }
    library(inputs).load(q.device).forward(dense(q), record)


def library(inputs: Inputs) -> Library:
    return _library(inputs.q.dtype, int(inputs.q.shape[2]), inputs.window_pool.dtype)


@functools.cache
def _library(dtype: torch.dtype, channels: int, pool_dtype: torch.dtype) -> Library:
    return nvcc.library(SOURCE, **defines(dtype, channels, pool_dtype))


def defines(dtype: torch.dtype, channels: int, pool_dtype: torch.dtype) -> dict[str, nvcc.Define]:
    return attention.defines(dtype, channels) | {"C128_FP8": pool_dtype == torch.uint8}
