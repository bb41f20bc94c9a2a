"""Compressed attention on Hopper, `hopper.cu`.

A library is built for each dtype and head size, with `indices` and without.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed.inputs import Inputs
from c128_inductor.kernels.attention.shared.cuda import (
    CHUNK,
    TILE_ROWS,
    NativeOptions,
    declines_heads,
    defines,
)
from c128_inductor.kernels.common.layout import aligned_rows, dense, dense_floats
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.device import properties_of

if TYPE_CHECKING:
    import tvm_ffi

SOURCE = Path(__file__).with_name("hopper.cu")

_TILE_INTS = 16  # the size of the kernels' Tile

# The backward works in passes that fit this much scratch. A smaller one means more launches.
_SCRATCH_BYTES = 1 << 30


def declines(inputs: Inputs) -> str | None:
    return declines_heads(inputs.q, inputs.cos, inputs.scale)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if out.numel():
        call = _Call.of(inputs)
        call.library().forward(*call.arguments(), out, lse)


def backward(
    inputs: Inputs,
    *,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_entries: Tensor | None,
    grad_sink: Tensor | None,
) -> None:
    key_rows, entry_rows = len(grad_kv), 0 if grad_entries is None else len(grad_entries)
    grad_keys = lse.new_zeros(key_rows + entry_rows, out.shape[2])
    sink_terms = None if grad_sink is None else lse.new_empty(lse.shape)
    if out.numel():
        call = _Call.of(inputs)
        results = dense(grad_out), dense_floats(grad_lse), dense(out), dense_floats(lse)
        scratch = _scratch(call, entry_rows)
        call.library().backward(
            *call.arguments(), *results, *scratch, grad_q, grad_keys, sink_terms
        )
    grad_kv.copy_(grad_keys[:key_rows])
    if grad_entries is not None:
        grad_entries.copy_(grad_keys[key_rows:])
    if grad_sink is not None and sink_terms is not None:
        grad_sink.copy_(sink_terms.sum(0))


class _Call(NamedTuple):
    """The inputs as the kernels read them, and room for the tiles."""

    q: Tensor
    kv: Tensor
    entries: Tensor | None
    table: Tensor
    options: NativeOptions
    tiles: Tensor

    @classmethod
    def of(cls, inputs: Inputs) -> _Call:
        tokens, heads, _ = inputs.q.shape
        tiles = tokens * heads // TILE_ROWS + (len(inputs.table) + 1 if heads % TILE_ROWS else 0)
        window = min(inputs.window, len(inputs.kv) + 1)
        return cls(
            q=dense(inputs.q),
            kv=aligned_rows(inputs.kv),
            entries=None if inputs.entries is None else aligned_rows(inputs.entries),
            table=inputs.table,
            options=NativeOptions.of(inputs)._replace(window=window),
            tiles=inputs.table.new_empty(tiles, _TILE_INTS),
        )

    def arguments(self) -> tuple[Any, ...]:
        """The first arguments of both C++ functions."""
        return self.q, self.kv, self.entries, self.table, *self.options, self.tiles

    def library(self) -> tvm_ffi.Module:
        variant = defines(self.q.dtype, self.q.shape[2], self.options.indices is not None)
        return nvcc.load(SOURCE, self.q.device, **variant)

    def later_tokens(self, tiles: int) -> int:
        """The most tokens in so many consecutive tiles, beside the first."""
        heads = self.q.shape[1]
        latest_first_head = heads - math.gcd(heads, TILE_ROWS)
        return (latest_first_head + tiles * TILE_ROWS - 1) // heads

    def window_keys(self, tiles: int) -> int:
        """The most keys that the window ranges of so many consecutive tiles span."""
        return min(max(self.options.window, TILE_ROWS) + self.later_tokens(tiles), len(self.kv))


def _scratch(call: _Call, entry_rows: int) -> list[Any]:
    """For one pass of the backward: the arguments of `run_backward` from `factors` to `peaks`."""
    _, heads, channels = call.q.shape
    entry_lines = framed_entries = entry_rows
    exact_sums: list[Tensor | None] = [None, None]
    if call.options.indices is not None:
        entry_lines, framed_entries = (1 + call.later_tokens(1)) * call.options.indices.shape[1], 0
        if torch.are_deterministic_algorithms_enabled():
            sums = call.q.new_zeros(entry_rows, channels, dtype=torch.float64)
            exact_sums = [sums, call.q.new_zeros(entry_rows, dtype=torch.float32)]
    # A run of 64 tokens: a longer one multiplies more zeros, and a shorter one writes more frames.
    run_tiles = max(heads, 16)
    of_a_run = [
        ((run_tiles, 2, call.window_keys(1) + entry_lines, TILE_ROWS), call.q.dtype),
        ((run_tiles, 2, TILE_ROWS, CHUNK), call.q.dtype),
        ((1, call.window_keys(run_tiles) + framed_entries, channels), torch.float32),
        ((1, 4), torch.int32),
    ]
    run_bytes = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in of_a_run)
    runs = max(1, _SCRATCH_BYTES // run_bytes)
    # A run takes a block for each 128 channels. A pass is whole waves of those, if one wave fits.
    wave = properties_of(call.q.device).multiprocessors * 128 // channels
    runs = min(runs // wave * wave or runs, -(-len(call.tiles) // run_tiles))
    room = [call.q.new_empty(runs * rows, *rest, dtype=dtype) for (rows, *rest), dtype in of_a_run]
    return [*room, call.window_keys(1), *exact_sums]
