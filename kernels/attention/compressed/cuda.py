"""Compressed attention on Hopper, `hopper.cu`.

A library is built for each dtype and head size, with `indices` and without.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.layout import aligned_rows, dense
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.triton_host import card_of

if TYPE_CHECKING:
    import tvm_ffi

SOURCE = Path(__file__).with_name("hopper.cu")
DTYPES = (torch.bfloat16, torch.float16)
CHANNELS = (128, 256, 512)

# These mirror the kernels: the rows of a tile, the channels that may be rotary, and a Tile's size.
TILE_ROWS = 64
_CHUNK = 64
_TILE_INTS = 16

# The backward works in passes that fit this much scratch. A smaller one means more launches.
_SCRATCH_BYTES = 1 << 30


def declines(
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None,
    table: Tensor,
    sink: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    ratio: int,
    window: int,
    scale: float,
    q_norm_eps: float | None,
    indices: Tensor | None,
) -> str | None:
    return declines_heads(q, cos, scale)


def declines_heads(q: Tensor, cos: Tensor | None, scale: float) -> str | None:
    if q.dtype not in DTYPES:
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if q.shape[2] not in CHANNELS:
        return f"it takes heads of 128, 256 or 512 channels, not {q.shape[2]}"
    if cos is not None and 2 * cos.shape[1] > _CHUNK:
        return f"it takes at most {_CHUNK} rotary channels, not {2 * cos.shape[1]}"
    if scale <= 0:
        return f"it takes a positive scale, not {scale}"
    if torch.cuda.get_device_capability(q.device) != (9, 0):
        return f"it needs a Hopper GPU, not {torch.cuda.get_device_name(q.device)}"
    return nvcc.why_unavailable()


def forward(*inputs: Any, out: Tensor, lse: Tensor) -> None:
    if out.numel():
        call = _Call.of(*inputs)
        call.library().forward(*call, out, lse)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *inputs: Any,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_entries: Tensor | None,
    grad_sink: Tensor | None,
) -> None:
    key_rows, entry_rows = len(grad_kv), 0 if grad_entries is None else len(grad_entries)
    grad_keys = lse.new_zeros(key_rows + entry_rows, out.shape[2])
    sink_terms = None if grad_sink is None else lse.new_empty(lse.shape)
    if out.numel():
        call = _Call.of(*inputs)
        results = dense(grad_out), _floats(grad_lse), dense(out), _floats(lse)
        scratch = _scratch(call, entry_rows)
        call.library().backward(*call, *results, *scratch, grad_q, grad_keys, sink_terms)
    grad_kv.copy_(grad_keys[:key_rows])
    if grad_entries is not None:
        grad_entries.copy_(grad_keys[key_rows:])
    if grad_sink is not None and sink_terms is not None:
        grad_sink.copy_(sink_terms.sum(0))


def defines(dtype: torch.dtype, channels: int, listed: bool = False) -> dict[str, nvcc.Define]:
    return {"C128_ELEMENT": dtype, "C128_CHANNELS": channels, "C128_LISTED": listed}


def options_of(
    sink: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    ratio: int,
    window: int,
    scale: float,
    q_norm_eps: float | None,
    indices: Tensor | None,
) -> tuple[Any, ...]:
    """The inputs after the table, as the kernels read them."""
    lists = None if indices is None else _lists(indices)
    return _floats(sink), _floats(cos), _floats(sin), ratio, window, scale, q_norm_eps, lists


class _Call(NamedTuple):
    """The inputs as the kernels read them, and room for the tiles."""

    q: Tensor
    kv: Tensor
    entries: Tensor | None
    table: Tensor
    sink: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    ratio: int
    window: int
    scale: float
    q_norm_eps: float | None
    indices: Tensor | None
    tiles: Tensor

    @classmethod
    def of(cls, q: Tensor, kv: Tensor, entries: Tensor | None, table: Tensor, *rest: Any) -> _Call:
        tokens, heads, _ = q.shape
        tiles = tokens * heads // TILE_ROWS + (len(table) + 1 if heads % TILE_ROWS else 0)
        keys = aligned_rows(kv), None if entries is None else aligned_rows(entries)
        room = table.new_empty(tiles, _TILE_INTS)
        call = cls._make((dense(q), *keys, table, *options_of(*rest), room))
        return call._replace(window=min(call.window, len(kv) + 1))

    def library(self) -> tvm_ffi.Module:
        variant = defines(self.q.dtype, self.q.shape[2], self.indices is not None)
        return nvcc.load(SOURCE, self.q.device, **variant)

    def later_tokens(self, tiles: int) -> int:
        """The most tokens in so many consecutive tiles, beside the first."""
        heads = self.q.shape[1]
        latest_first_head = heads - math.gcd(heads, TILE_ROWS)
        return (latest_first_head + tiles * TILE_ROWS - 1) // heads

    def window_keys(self, tiles: int) -> int:
        """The most keys that the window ranges of so many consecutive tiles span."""
        return min(max(self.window, TILE_ROWS) + self.later_tokens(tiles), len(self.kv))


def _scratch(call: _Call, entry_rows: int) -> list[Any]:
    """For one pass of the backward: the arguments of `run_backward` from `factors` to `peaks`."""
    _, heads, channels = call.q.shape
    entry_lines = framed_entries = entry_rows
    exact_sums: list[Tensor | None] = [None, None]
    if call.indices is not None:
        entry_lines, framed_entries = (1 + call.later_tokens(1)) * call.indices.shape[1], 0
        if torch.are_deterministic_algorithms_enabled():
            sums = call.q.new_zeros(entry_rows, channels, dtype=torch.float64)
            exact_sums = [sums, call.q.new_zeros(entry_rows, dtype=torch.float32)]
    # A run of 64 tokens: a longer one multiplies more zeros, and a shorter one writes more frames.
    run_tiles = max(heads, 16)
    of_a_run = [
        ((run_tiles, 2, call.window_keys(1) + entry_lines, TILE_ROWS), call.q.dtype),
        ((run_tiles, 2, TILE_ROWS, _CHUNK), call.q.dtype),
        ((1, call.window_keys(run_tiles) + framed_entries, channels), torch.float32),
        ((1, 4), torch.int32),
    ]
    run_bytes = sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in of_a_run)
    runs = max(1, _SCRATCH_BYTES // run_bytes)
    # A run takes a block for each 128 channels. A pass is whole waves of those, if one wave fits.
    wave = card_of(call.q.device).processors * 128 // channels
    runs = min(runs // wave * wave or runs, -(-len(call.tiles) // run_tiles))
    room = [call.q.new_empty(runs * rows, *rest, dtype=dtype) for (rows, *rest), dtype in of_a_run]
    return [*room, call.window_keys(1), *exact_sums]


def _lists(indices: Tensor) -> Tensor:
    """Contiguous int32, of at least one column."""
    if indices.dtype != torch.int32:
        indices = indices.clamp(-1, 2**31 - 1).int()
    return indices.contiguous() if indices.shape[1] else F.pad(indices, (0, 1), value=-1)


def _floats(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.float().contiguous()
