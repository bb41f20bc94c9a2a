"""Ordinary attention on Hopper. One call launches a direction's kernels, which are in `hopper/`.

Counts of rows, heads and sequences, the strides and the mask are all arguments, so a direction is
compiled once for each dtype, head size and program of mods.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.attention.jagged.inputs import Backward, Inputs
from c128_inductor.kernels.attention.jagged.tiling import CONFIGS, STATISTICS, plan_shape
from c128_inductor.kernels.attention.mods.captured import Captured, differentiate
from c128_inductor.kernels.attention.mods.cuda import Code, arguments_of, code_of
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.tilelang_host import TileLangLibrary

NEEDS_HOPPER = True
DTYPES = (torch.bfloat16, torch.float16)

_NO_WINDOW = 2**31 - 1
_PASSES = (
    # The kernels have their own roles and barriers, and their plan keeps them within the tensors.
    ("tl.disable_warp_specialized", True),
    ("tl.disable_thread_storage_sync", True),
    ("tl.disable_shared_memory_reuse", True),
    ("tl.disable_safe_memory_legalize", True),
    ("tl.disable_loop_unswitching", True),
    ("tl.enable_fast_math", True),  # exp2 in one instruction
)


def declines(inputs: Inputs) -> str | None:
    q, scale = inputs.q, inputs.scale
    if q.dtype not in DTYPES:
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if (widths := (q.shape[2], inputs.v.shape[2])) not in tuple(CONFIGS):
        given = widths[0] if widths[0] == widths[1] else "{} with values of {}".format(*widths)
        return f"it takes heads of 64, 128 or 256 channels, or 192 with values of 128, not {given}"
    if scale <= 0:
        return f"it takes a positive scale, not {scale}"
    return None


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if out.numel():
        tensors = *_tensors(inputs, lse), out, lse
        _launch("forward", inputs, tensors, inputs.sink is not None, Captured.of(inputs.captured))


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    lse, grad_lse = dense(tensors.lse), tensors.grad_lse
    sink_terms = torch.empty_like(lse)
    if tensors.out.numel():
        rows, heads, channels = inputs.q.shape
        is_fused = inputs.mods is None and CONFIGS[channels, inputs.v.shape[2]].fused
        arguments = (
            dense(tensors.grad_out),
            lse if grad_lse is None else dense(grad_lse),
            dense(tensors.out),
            lse,
            *_tensors(inputs, lse),
            lse.new_empty(rows, heads, STATISTICS),
            lse.new_empty(heads, rows if is_fused else 1, channels),
            tensors.grad_q,
            _nonempty(tensors.grad_k),
            _nonempty(tensors.grad_v),
            sink_terms,
        )
        run = functools.partial(_launch, "backward", inputs, arguments, grad_lse is not None)
        differentiate(run, inputs.captured, inputs.needs_grad_captured, tensors.grad_captured)
    else:
        for grad in tensors.grad_k, tensors.grad_v, *tensors.grad_captured:
            grad.zero_()
    tensors.sum_sink_terms(sink_terms)


def library(inputs: Inputs) -> TileLangLibrary:
    return _library("forward", inputs, Captured.of(inputs.captured))


def backward_library(inputs: Inputs) -> TileLangLibrary:
    captured = Captured.of(inputs.captured)
    learned = inputs.needs_grad_captured or captured.learned
    return _library("backward", inputs, captured._replace(learned=learned))


def _library(direction: str, inputs: Inputs, captured: Captured) -> TileLangLibrary:
    code = None
    if inputs.mods is not None:
        code = code_of(inputs.mods, captured.layouts(), captured.summation)
    widths = int(inputs.q.shape[2]), int(inputs.v.shape[2])
    return _library_of(direction, inputs.q.dtype, widths, code)


@functools.lru_cache(maxsize=256)
def _library_of(direction: str, *arguments: Any) -> TileLangLibrary:
    return TileLangLibrary(f"jagged_{direction}", _program, (direction, *arguments), _PASSES)


def _program(direction: str, dtype: torch.dtype, widths: tuple[int, int], code: Code | None) -> Any:
    module = importlib.import_module(f"{__package__}.hopper.{direction}")
    return module.program(str(dtype).removeprefix("torch."), widths, CONFIGS[widths], code)


def _launch(
    direction: str,
    inputs: Inputs,
    tensors: tuple[Tensor, ...],
    has_optional: bool,
    captured: Captured,
) -> None:
    device = inputs.q.device
    window = min(inputs.window or _NO_WINDOW, _NO_WINDOW) if inputs.causal else 0
    multiprocessors = properties_of(device).multiprocessors
    numbers = int(has_optional), window, float(inputs.scale), multiprocessors
    kernels = _library(direction, inputs, captured).load(device).main
    with torch.cuda.device(device.index):
        kernels(*tensors, *numbers, *(arguments_of(captured) if captured.tensors else ()))


def _tensors(inputs: Inputs, lse: Tensor) -> tuple[Tensor, ...]:
    """The inputs as the kernels read them, and room for a plan. `lse` stands in for no sink."""
    q, k, v = map(_aligned_heads, map(_nonempty, (inputs.q, inputs.k, inputs.v)))
    table = dense(_nonempty(inputs.table))
    kv_table = table if inputs.kv_table is inputs.table else dense(_nonempty(inputs.kv_table))
    plan = table.new_empty(*plan_shape(max(q.shape[0], k.shape[0]), table.shape[0]))
    sink = lse[0] if inputs.sink is None else dense(inputs.sink.float())
    return q, k, v, table, kv_table, sink, plan


def _nonempty(x: Tensor) -> Tensor:
    """The TMA refuses an empty tensor. A row of zeros is harmless: it is padding in q, k or v, and
    an empty sequence in a table."""
    return x if x.shape[0] else x.new_zeros(1, *x.shape[1:])


def _aligned_heads(x: Tensor) -> Tensor:
    """A tensor whose heads are each dense and aligned to 16 bytes, and may lie apart."""
    row_stride, head_stride, channel_stride = x.stride()
    apart = min(row_stride, head_stride) >= x.shape[2] and (row_stride | head_stride) % 8 == 0
    if channel_stride == 1 and apart and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
