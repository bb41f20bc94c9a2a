"""Decode attention on Hopper, `hopper.cu`. A library is built for each dtype, head size and format
of the pages."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed import cuda as attention
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.triton_host import card_of

SOURCE = Path(__file__).with_name("hopper.cu")


def declines(
    q: Tensor,
    window_pool: Tensor,
    entry_pool: Tensor | None,
    table: Tensor,
    pages: Tensor | None,
    ring: int,
    sink: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    ratio: int,
    window: int,
    scale: float,
    *rest: object,
) -> str | None:
    if window_pool.dtype not in (q.dtype, torch.uint8):
        return f"it takes pages of FP8 or of q's dtype, not {window_pool.dtype} beside {q.dtype}"
    return attention.declines_heads(q, cos, scale)


def forward(
    q: Tensor,
    window_pool: Tensor,
    entry_pool: Tensor | None,
    table: Tensor,
    pages: Tensor | None,
    ring: int,
    *options: Any,
    out: Tensor,
    lse: Tensor,
) -> None:
    if not out.numel():
        return
    tokens, heads, channels = q.shape
    rows, blocks = attention.TILE_ROWS, card_of(q.device).processors
    splits = table.new_empty(tokens * -(-heads // rows), 2)
    scratch = splits, q.new_empty(blocks, rows, channels), lse.new_empty(blocks, rows)
    inputs = (x if x is None else dense(x) for x in (q, window_pool, entry_pool, table, pages))
    may_split = not torch.are_deterministic_algorithms_enabled()
    library = nvcc.load(SOURCE, q.device, **defines(q.dtype, channels, window_pool.dtype))
    library.forward(*inputs, ring, *attention.options_of(*options), may_split, *scratch, out, lse)


def defines(dtype: torch.dtype, channels: int, pool_dtype: torch.dtype) -> dict[str, nvcc.Define]:
    return attention.defines(dtype, channels) | {"C128_FP8": pool_dtype == torch.uint8}
