"""What the backward keeps for each query and head, and the kernel that computes it."""

from typing import Any

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.macros import (
    in_register,
)
from c128_inductor.kernels.attention.jagged.hopper.pipeline import LOG2_E

LOG2_SUM, DELTA, SINK_TERM, FLAG = range(4)  # `FLAG` is for `grad_q_sums.py`, and starts as zero

THREADS, VECTOR = 256, 8


def row_blocks(tensor: Any) -> Any:
    """The grid of a kernel in which each thread takes one vector of a `[rows, heads, D]` tensor."""
    rows, heads, channels = tensor.shape
    return T.ceildiv(rows, THREADS * VECTOR // int(channels)) * heads


@T.macro
def own_vector(tensor: Any, block: Any) -> tuple[Any, Any, Any]:
    """In that kernel, the thread's row, which may be past the last, its head and first channel."""
    thread, heads, lanes = T.get_thread_binding(), tensor.shape[1], int(tensor.shape[2]) // VECTOR
    row = in_register(T.cast(block // heads, "int64") * (THREADS // lanes) + thread // lanes)
    return row, in_register(block % heads), thread % lanes * VECTOR


@T.macro
def gather_statistics(
    grad_out: Any, grad_lse: Any, has_grad_lse: Any, out: Any, lse: Any, sink: Any, statistics: Any
) -> None:
    """Fill `statistics` for every row, padding too."""
    rows, lanes = out.shape[0], int(out.shape[2]) // VECTOR
    with T.Kernel(row_blocks(out), threads=THREADS) as block:
        row, head, channel = own_vector(out, block)
        grads, outs = (T.alloc_local([VECTOR], out.dtype) for _ in range(2))
        dot = T.alloc_var("float32")
        for i in T.vectorized(VECTOR):
            grads[i] = grad_out[T.min(row, rows - 1), head, channel + i]
        for i in T.vectorized(VECTOR):
            outs[i] = out[T.min(row, rows - 1), head, channel + i]
        dot = 0
        for i in T.unroll(VECTOR):
            dot += T.cast(grads[i], "float32") * T.cast(outs[i], "float32")
        for level in T.unroll(lanes.bit_length() - 1):
            dot += T.shfl_xor(dot, 1 << level)
        if channel == 0 and row < rows:
            delta = dot - T.if_then_else(has_grad_lse != 0, grad_lse[row, head], 0)
            log_sum = lse[row, head]
            # If an infinite sink has all the weight, `lse` equals it and their difference is NaN.
            of_sink = T.if_then_else(sink[head] == log_sum, 1, T.exp(sink[head] - log_sum))
            statistics[row, head, LOG2_SUM] = log_sum * LOG2_E
            statistics[row, head, DELTA] = delta
            statistics[row, head, SINK_TERM] = -of_sink * delta
            statistics[row, head, FLAG] = 0
