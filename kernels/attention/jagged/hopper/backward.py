"""The backward, with no atomic adds: one kernel holds queries, and another holds keys.

Each recomputes the weights `exp(logit - lse)` and the logits' gradients
`weight * (grad_out · value - shift)`, where a query's `shift` is `grad_out · out - grad_lse`.
"""

from typing import Any

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.pipeline import (
    BY_ROWS,
    LOG2_E,
    Pipeline,
    Work,
    method,
    start_dots,
    strides_of,
)
from c128_inductor.kernels.attention.jagged.hopper.plan import PADDING, Side, kept, plan_tiles
from c128_inductor.kernels.attention.jagged.tiling import FIELDS, STATISTICS, Tilings
from c128_inductor.kernels.common.table import Sequences

_LOG2_SUM, _SHIFT, _SINK_TERM = range(3)  # a query's statistics
_THREADS, _VECTOR = 256, 8

# The gradients of wider keys and values do not fit in the registers together.
_WIDEST_PAIR = 128


def program(dtype: str, channels: int, tilings: Tilings) -> Any:
    rows, kv_rows, heads, kv_heads = map(T.dynamic, ("rows", "kv_rows", "heads", "kv_heads"))
    table_shape = [T.dynamic("sequences"), len(Sequences._fields)]
    plan_shape = [T.dynamic("slots"), FIELDS]
    q_strides, k_strides, v_strides = map(strides_of, "qkv")

    @T.prim_func
    def jagged_backward(
        grad_out: T.Tensor[[rows, heads, channels], dtype],
        grad_lse: T.Tensor[[rows, heads], T.float32],
        out: T.Tensor[[rows, heads, channels], dtype],
        lse: T.Tensor[[rows, heads], T.float32],
        q: T.StridedTensor[[rows, heads, channels], q_strides, dtype],
        k: T.StridedTensor[[kv_rows, kv_heads, channels], k_strides, dtype],
        v: T.StridedTensor[[kv_rows, kv_heads, channels], v_strides, dtype],
        table: T.Tensor[table_shape, T.int32],
        kv_table: T.Tensor[table_shape, T.int32],
        sink: T.Tensor[[heads], T.float32],
        plan: T.Tensor[plan_shape, T.int32],
        statistics: T.Tensor[[rows, heads, STATISTICS], T.float32],
        grad_q: T.Tensor[[rows, heads, channels], dtype],
        grad_k: T.Tensor[[kv_rows, kv_heads, channels], dtype],
        grad_v: T.Tensor[[kv_rows, kv_heads, channels], dtype],
        sink_terms: T.Tensor[[rows, heads], T.float32],
        has_grad_lse: T.int32,
        window: T.int32,
        scale: T.float32,
        processors: T.int32,
    ) -> None:
        _gather_statistics(grad_out, grad_lse, has_grad_lse, out, lse, sink, statistics)

        tiling = tilings.grad_queries
        plan_tiles(plan, Side(table, kv_table, rows), window, tiling.rows, tiling.step)
        with T.Kernel(processors * tiling.blocks, threads=tiling.threads):
            pipeline = Pipeline(plan, [q, grad_out, statistics], [k, v], tiling)
            pipeline.run(_Queries(pipeline, scale, grad_q, sink_terms).differentiate)

        tiling, side = tilings.grad_keys, Side(kv_table, table, kv_rows, is_keys=True)
        apart = [(grad_k, None), (None, grad_v)]
        for grads in [(grad_k, grad_v)] if channels <= _WIDEST_PAIR else apart:
            plan_tiles(plan, side, window, tiling.rows, tiling.step)
            with T.Kernel(processors * tiling.blocks, threads=tiling.threads):
                pipeline = Pipeline(plan, [k, v], [q, statistics, grad_out], tiling)
                pipeline.run(_Keys(pipeline, scale, *grads).differentiate)

    return jagged_backward


@T.macro
def _gather_statistics(
    grad_out: Any, grad_lse: Any, has_grad_lse: Any, out: Any, lse: Any, sink: Any, statistics: Any
) -> None:
    """Of every row, padding too. A query and head take a lane for each vector of channels."""
    rows, heads, channels = out.shape
    lanes = int(channels) // _VECTOR
    with T.Kernel(T.ceildiv(rows, _THREADS // lanes) * heads, threads=_THREADS) as block:
        thread, head = T.get_thread_binding(), kept(block % heads)
        row = kept(T.cast(block // heads, "int64") * (_THREADS // lanes) + thread // lanes)
        grads, outs = (T.alloc_local([_VECTOR], out.dtype) for _ in range(2))
        dot = T.alloc_var("float32")
        for i in T.vectorized(_VECTOR):
            grads[i] = grad_out[T.min(row, rows - 1), head, thread % lanes * _VECTOR + i]
        for i in T.vectorized(_VECTOR):
            outs[i] = out[T.min(row, rows - 1), head, thread % lanes * _VECTOR + i]
        dot = 0
        for i in T.unroll(_VECTOR):
            dot += T.cast(grads[i], "float32") * T.cast(outs[i], "float32")
        for level in T.unroll(lanes.bit_length() - 1):
            dot += T.shfl_xor(dot, 1 << level)
        if thread % lanes == 0 and row < rows:
            shift = dot - T.if_then_else(has_grad_lse != 0, grad_lse[row, head], 0)
            log_sum = lse[row, head]
            # An infinite sink that has all the weight equals the log of the sum.
            of_sink = T.if_then_else(sink[head] == log_sum, 1, T.exp(sink[head] - log_sum))
            statistics[row, head, _LOG2_SUM] = log_sum * LOG2_E
            statistics[row, head, _SHIFT] = shift
            statistics[row, head, _SINK_TERM] = -of_sink * shift


@T.macro
def _store_scaled(pipeline: Pipeline, total: Any, scale: Any, work: Work, grad: Any) -> None:
    for r, c in T.Parallel(*total.shape):
        total[r, c] *= scale
    pipeline.store(total, work.tile, grad)


class _Queries:
    """The gradient of the held queries, and their terms of the sink's."""

    def __init__(self, pipeline: Pipeline, scale: Any, grad_q: Any, sink_terms: Any) -> None:
        self.pipeline, self.scale = pipeline, scale
        self.grad_q, self.sink_terms = grad_q, sink_terms

    @method
    def differentiate(self, work: Work) -> None:
        pipeline, tile = self.pipeline, work.tile
        (q, grad_out, statistics), (k, v) = pipeline.held, pipeline.streamed
        rows, size = pipeline.tiling.rows, pipeline.tiling.step
        weights, grad_weights = (T.alloc_fragment([rows, size], "float32") for _ in range(2))
        log2_sum, shift = (T.alloc_fragment([rows], "float32") for _ in range(2))
        grad_logits = T.alloc_fragment([rows, size], self.grad_q.dtype)
        total = T.alloc_fragment([rows, self.grad_q.shape[2]], "float32")

        thread = T.get_thread_binding()
        if thread < rows and thread >= tile.missing:
            term = T.if_then_else(
                tile.steps == PADDING, 0, statistics.shared[0, thread, _SINK_TERM]
            )
            self.sink_terms[T.cast(tile.row + thread, "int64"), tile.head] = term
        for r in T.Parallel(rows):
            log2_sum[r] = statistics.shared[0, r, _LOG2_SUM]
            shift[r] = statistics.shared[0, r, _SHIFT]
        T.clear(total)
        for step in T.serial(work.steps):
            use = work.start + step
            start_dots(q, k, use, weights)
            start_dots(grad_out, v, use, grad_weights)
            pipeline.finish(weights, pending=1)
            for r, c in T.Parallel(rows, size):
                weights[r, c] = T.exp2(weights[r, c] * (self.scale * LOG2_E) - log2_sum[r])
            pipeline.mask(weights, tile, step, 0)
            pipeline.finish(grad_weights)
            v.release(use)
            for r, c in T.Parallel(rows, size):
                grad_logits[r, c] = weights[r, c] * (grad_weights[r, c] - shift[r])
            T.wgmma_gemm(grad_logits, k[use], total, policy=BY_ROWS)
            pipeline.finish(total)
            k.release(use)
        pipeline.release_held(work)
        _store_scaled(pipeline, total, self.scale, work, self.grad_q)


class _Keys:
    """The gradients of the held keys and values, or of one of them. Its matrices are transposed."""

    def __init__(self, pipeline: Pipeline, scale: Any, grad_k: Any, grad_v: Any) -> None:
        self.pipeline, self.scale, self.grad_k, self.grad_v = pipeline, scale, grad_k, grad_v

    @method
    def differentiate(self, work: Work) -> None:
        pipeline, tile = self.pipeline, work.tile
        (k, v), (q, statistics, grad_out) = pipeline.held, pipeline.streamed
        rows, size = pipeline.tiling.rows, pipeline.tiling.step
        of_keys, of_values = self.grad_k is not None, self.grad_v is not None
        weights, grad_weights = (T.alloc_fragment([rows, size], "float32") for _ in range(2))
        rounded, grad_logits = (T.alloc_fragment([rows, size], k.shared.dtype) for _ in range(2))
        k_total, v_total = (
            T.alloc_fragment([rows, k.shared.shape[2]], "float32") for _ in range(2)
        )

        if of_keys:
            T.clear(k_total)
        if of_values:
            T.clear(v_total)
        step = T.alloc_var("int32")  # within its head
        step = 0
        for turn in T.serial(work.steps):
            use = work.start + turn
            stage = statistics.stage(use)
            start_dots(k, q, use, weights)
            if of_keys:
                start_dots(v, grad_out, use, grad_weights)
            else:
                grad_out.wait(use)
            statistics.wait(use)
            pipeline.finish(weights, pending=int(of_keys))
            for r, c in T.Parallel(rows, size):
                log2_sum = statistics.shared[stage, c, _LOG2_SUM]
                weights[r, c] = T.exp2(weights[r, c] * (self.scale * LOG2_E) - log2_sum)
            pipeline.mask(weights, tile, step, 0)
            if of_keys:
                pipeline.finish(grad_weights)
                for r, c in T.Parallel(rows, size):
                    shift = statistics.shared[stage, c, _SHIFT]
                    grad_logits[r, c] = weights[r, c] * (grad_weights[r, c] - shift)
            if of_values:
                T.copy(weights, rounded)
                T.wgmma_gemm(rounded, grad_out[use], v_total, policy=BY_ROWS)
            if of_keys:
                T.wgmma_gemm(grad_logits, q[use], k_total, policy=BY_ROWS)
                pipeline.finish(k_total)
            if of_values:
                pipeline.finish(v_total)
            for ring in pipeline.streamed:
                ring.release(use)
            step = T.if_then_else(step + 1 < tile.steps, step + 1, 0)
        pipeline.release_held(work)
        if of_keys:
            _store_scaled(pipeline, k_total, self.scale, work, self.grad_k)
        if of_values:
            pipeline.store(v_total, tile, self.grad_v)
