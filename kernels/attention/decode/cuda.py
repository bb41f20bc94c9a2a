"""Decode attention on Hopper, `hopper.cu`. A library is built for each dtype, head size and format
of the pages."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.attention.decode.inputs import Inputs
from c128_inductor.kernels.attention.shared import cuda as attention
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.device import properties_of

SOURCE = Path(__file__).with_name("hopper.cu")


def declines(inputs: Inputs) -> str | None:
    q, pool = inputs.q, inputs.window_pool
    if pool.dtype not in (q.dtype, torch.uint8):
        return f"it takes pages of FP8 or of q's dtype, not {pool.dtype} beside {q.dtype}"
    return attention.declines_heads(q, inputs.cos, inputs.scale)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if not out.numel():
        return
    q, pools = inputs.q, (inputs.window_pool, inputs.entry_pool)
    tokens, heads, channels = q.shape
    rows, blocks = attention.TILE_ROWS, properties_of(q.device).multiprocessors
    splits = inputs.table.new_empty(tokens * -(-heads // rows), 2)
    scratch = splits, q.new_empty(blocks, rows, channels), lse.new_empty(blocks, rows)
    tensors = (x if x is None else dense(x) for x in (q, *pools, inputs.table, inputs.pages))
    options = attention.NativeOptions.of(inputs)
    may_split = not torch.are_deterministic_algorithms_enabled()
    library = nvcc.load(SOURCE, q.device, **defines(q.dtype, channels, inputs.window_pool.dtype))
    library.forward(*tensors, inputs.ring, *options, may_split, *scratch, out, lse)


def defines(dtype: torch.dtype, channels: int, pool_dtype: torch.dtype) -> dict[str, nvcc.Define]:
    return attention.defines(dtype, channels) | {"C128_FP8": pool_dtype == torch.uint8}
