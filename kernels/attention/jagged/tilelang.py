"""Ordinary attention on Hopper. One call launches a direction's kernels, which are in `hopper/`.

Counts of rows, heads and sequences, the strides and the mask are all arguments, so a direction is
compiled once for each dtype and head size.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.attention.jagged.tiling import STATISTICS, TILINGS, plan_shape
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.runtime import nvcc, tilelang_host
from c128_inductor.kernels.runtime.triton_host import card_of

DTYPES = (torch.bfloat16, torch.float16)

_NO_WINDOW = 2**31 - 1
_PASSES = {
    # The kernels have their own roles and barriers, and their plan keeps them within the tensors.
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_shared_memory_reuse": True,
    "tl.disable_safe_memory_legalize": True,
    "tl.disable_loop_unswitching": True,
    "tl.enable_fast_math": True,  # exp2 in one instruction
}


def declines(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> str | None:
    if q.dtype not in DTYPES:
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if q.shape[2] not in tuple(TILINGS):
        return f"it takes heads of 64, 128 or 256 channels, not {q.shape[2]}"
    if scale <= 0:
        return f"it takes a positive scale, not {scale}"
    if torch.cuda.get_device_capability(q.device) != (9, 0):
        return f"it needs a Hopper GPU, not {torch.cuda.get_device_name(q.device)}"
    return tilelang_host.why_unavailable()


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    *,
    out: Tensor,
    lse: Tensor,
) -> None:
    if out.numel():
        tensors = *_inputs(q, k, v, table, kv_table, sink, lse), out, lse
        _launch("forward", tensors, sink is not None, causal, window, scale)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    *,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_sink: Tensor | None,
) -> None:
    lse = dense(lse)
    sink_terms = torch.empty_like(lse)
    if out.numel():
        results = dense(grad_out), lse if grad_lse is None else dense(grad_lse), dense(out), lse
        inputs = _inputs(q, k, v, table, kv_table, sink, lse)
        statistics = lse.new_empty(*lse.shape, STATISTICS)
        tensors = *results, *inputs, statistics, grad_q, _some(grad_k), _some(grad_v), sink_terms
        _launch("backward", tensors, grad_lse is not None, causal, window, scale)
    else:
        grad_k.zero_()
        grad_v.zero_()
    if grad_sink is not None:
        grad_sink.copy_(sink_terms.sum(0))


@functools.cache
def build(direction: str, dtype: torch.dtype, channels: int) -> Any:
    """The compiled "forward" or "backward", which TileLang keeps on disk. It takes no GPU."""
    import tilelang

    module = importlib.import_module(f"{__package__}.hopper.{direction}")
    program = module.program(str(dtype).removeprefix("torch."), channels, TILINGS[channels])
    target = {"kind": "cuda", "arch": f"sm_{nvcc.HOPPER}"}
    return tilelang.compile(program, target=target, pass_configs=_PASSES)


def _launch(
    direction: str,
    tensors: tuple[Tensor, ...],
    has_optional: bool,
    causal: bool,
    window: int | None,
    scale: float,
) -> None:
    first = tensors[0]
    reach = min(window or _NO_WINDOW, _NO_WINDOW) if causal else 0
    with torch.cuda.device(first.device):
        kernel = build(direction, first.dtype, first.shape[2])
        kernel(*tensors, int(has_optional), reach, float(scale), card_of(first.device).processors)


def _inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    lse: Tensor,
) -> tuple[Tensor, ...]:
    """As the kernels read them, and room for a plan. Without a sink, any floats stand in."""
    q, k, v = (_aligned_heads(_some(x)) for x in (q, k, v))
    table, kv_table = dense(_some(table)), dense(_some(kv_table))
    plan = table.new_empty(plan_shape(max(len(q), len(k)), len(table)))
    sink = lse[0] if sink is None else dense(sink.float())
    return q, k, v, table, kv_table, sink, plan


def _some(x: Tensor) -> Tensor:
    """The TMA takes no empty tensor. A row of zeros is padding, or in a table an empty sequence."""
    return x if len(x) else x.new_zeros(1, *x.shape[1:])


def _aligned_heads(x: Tensor) -> Tensor:
    """A tensor whose heads are each dense and aligned to 16 bytes, and may lie apart."""
    *strides, channel_stride = x.stride()
    apart = all(stride >= x.shape[2] and stride % 8 == 0 for stride in strides)
    if channel_stride == 1 and apart and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
