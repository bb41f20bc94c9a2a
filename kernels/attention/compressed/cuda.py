"""Compressed attention on Hopper, `hopper.cu`.

A library is built for each dtype and head size, with `indices` and without.
"""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed.inputs import Backward, Inputs
from c128_inductor.kernels.attention.shared.cuda import (
    backward_record,
    defines,
    new_tiles,
    record_of,
    tile_count,
)
from c128_inductor.kernels.common.layout import aligned_rows, dense
from c128_inductor.kernels.common.sm90.launch import (
    CHUNK,
    TILE_ROWS,
    Record,
    copy_scattered,
    declines_heads,
    scatter_sums,
)
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("hopper.cu")
NEEDS_HOPPER = True

# The backward works in passes that fit this much scratch. A smaller one means more launches.
_SCRATCH_BYTES = 1 << 30


def declines(inputs: Inputs) -> str | None:
    return declines_heads(inputs.q, inputs.cos, inputs.scale)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if out.numel():
        record = _record(inputs) | {"out": out, "lse": lse}
        library(inputs).load(out.device).forward(dense(inputs.q), record)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    grad_entries = tensors.grad_entries
    key_rows, entry_rows = len(inputs.kv), 0 if grad_entries is None else len(grad_entries)
    grad_keys = tensors.lse.new_zeros(key_rows + entry_rows, tensors.out.shape[2])
    sink_terms = tensors.new_sink_terms()
    if tensors.out.numel():
        ordered = inputs.indices is not None and torch.are_deterministic_algorithms_enabled()
        record = {
            **_record(inputs),
            **_scratch(inputs),
            **scatter_sums(grad_keys[key_rows:], ordered=ordered),
            **backward_record(tensors, sink_terms),
            "grad_keys": grad_keys,
        }
        library(inputs).load(tensors.out.device).backward(dense(inputs.q), record)
    tensors.grad_kv.copy_(grad_keys[:key_rows])
    if grad_entries is not None and inputs.indices is not None:
        copy_scattered(grad_keys[key_rows:], grad_entries)
    elif grad_entries is not None:
        grad_entries.copy_(grad_keys[key_rows:])
    tensors.sum_sink_terms(sink_terms)


def library(inputs: Inputs) -> Library:
    return _library(inputs.q.dtype, int(inputs.q.shape[2]), inputs.indices is not None)


@functools.cache
def _library(dtype: torch.dtype, channels: int, listed: bool) -> Library:
    return nvcc.library(SOURCE, **defines(dtype, channels, listed))


def _record(inputs: Inputs) -> Record:
    """What `Call` reads: the inputs, and room for the tiles."""
    return record_of(inputs) | {
        "kv": aligned_rows(inputs.kv),
        "entries": None if inputs.entries is None else aligned_rows(inputs.entries),
        "table": inputs.table,
        "window": torch.sym_min(inputs.window, inputs.kv.shape[0] + 1),
        "tiles": new_tiles(inputs.q, inputs.table),
    }


def _window_keys(inputs: Inputs, tiles: int) -> int:
    """The most keys that the windows of so many consecutive tiles span."""
    heads = inputs.q.shape[1]
    latest_first_head = heads - math.gcd(heads, TILE_ROWS)
    later_tokens = (latest_first_head + tiles * TILE_ROWS - 1) // heads
    return min(max(inputs.window, TILE_ROWS) + later_tokens, len(inputs.kv))


def _changed_chunks(inputs: Inputs) -> tuple[int, int]:
    """How many of the last chunks of q and of grad_out the first kernel changes for the second."""
    q, rotated = inputs.q, int(inputs.cos is not None and inputs.cos.shape[1] > 0)
    scales_q = q.dtype == torch.float16 and inputs.q_norm_eps is not None
    return q.shape[2] // CHUNK if scales_q else rotated, rotated


def _scratch(inputs: Inputs) -> Record:
    """The scratch memory of one pass of the backward, and its layout."""
    q = inputs.q
    _, heads, channels = q.shape
    entries = 0 if inputs.entries is None or inputs.indices is not None else len(inputs.entries)
    window_lines, changed = _window_keys(inputs, 1), _changed_chunks(inputs)
    # A run is 64 tokens. A longer one multiplies more zeros, and a shorter one writes more sums.
    run_tiles = max(heads, 16)
    of_a_run = {
        "factors": ((run_tiles, 2, window_lines + entries, TILE_ROWS), q.dtype),
        "changed": ((run_tiles, sum(changed), TILE_ROWS, CHUNK), q.dtype),
        "partials": ((1, _window_keys(inputs, run_tiles) + entries, channels), torch.float32),
        "partial_keys": ((1, 4), torch.int32),
    }
    run_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in of_a_run.values())
    runs = max(1, _SCRATCH_BYTES // run_bytes)
    # A run takes a block for each 128 channels. A pass is whole waves of those, if one wave fits.
    wave = properties_of(q.device).multiprocessors * 128 // channels
    runs = min(runs // wave * wave or runs, -(-tile_count(q, inputs.table) // run_tiles))
    tensors = {
        name: q.new_empty(runs * rows, *rest, dtype=dtype)
        for name, ((rows, *rest), dtype) in of_a_run.items()
    }
    layout = {"changed_of_q": changed[0], "changed_of_grad_out": changed[1]}
    return {**tensors, **layout, "window_lines": window_lines}
