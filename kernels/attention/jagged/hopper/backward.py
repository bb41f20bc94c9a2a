"""The backward, with no atomic adds: one kernel holds queries, and another holds keys.

Each recomputes the weights `exp(logit - lse)` and the logits' gradients
`weight * (grad_out · value - delta)`, where a query's `delta` is `grad_out · out - grad_lse`. Under
mods the fragment `weights` holds each weight times its logit's derivative, which saves registers.
"""

from typing import Any

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.logits import (
    Mods,
    Pairs,
    prelude_of,
    with_arguments,
)
from c128_inductor.kernels.attention.jagged.hopper.pipeline import (
    BY_ROWS,
    LOG2_E,
    Pipeline,
    Work,
    method,
    start_dots,
    strides_of,
)
from c128_inductor.kernels.attention.jagged.hopper.plan import (
    PADDING,
    Side,
    in_register,
    plan_tiles,
)
from c128_inductor.kernels.attention.jagged.tiling import FIELDS, STATISTICS, Configs
from c128_inductor.kernels.attention.mods.cuda import Code
from c128_inductor.kernels.common.table import Sequences

_LOG2_SUM, _DELTA, _SINK_TERM = range(3)  # a query's statistics
_THREADS, _VECTOR = 256, 8

# The gradients of a key and a value with more channels do not fit in the registers together.
_WIDEST_PAIR = 320

_STEP_WITH_MODS = 64  # a longer one leaves a mod no registers


def program(dtype: str, widths: tuple[int, int], configs: Configs, code: Code | None) -> Any:
    (channels, value_channels), mods = widths, Mods(code) if code else None
    rows, kv_rows, heads, kv_heads = map(T.dynamic, ("rows", "kv_rows", "heads", "kv_heads"))
    table_shape = [T.dynamic("sequences"), len(Sequences._fields)]
    plan_shape = [T.dynamic("slots"), FIELDS]
    q_strides, k_strides, v_strides = map(strides_of, "qkv")

    @T.prim_func
    def jagged_backward(
        grad_out: T.Tensor[[rows, heads, value_channels], dtype],
        grad_lse: T.Tensor[[rows, heads], T.float32],
        out: T.Tensor[[rows, heads, value_channels], dtype],
        lse: T.Tensor[[rows, heads], T.float32],
        q: T.StridedTensor[[rows, heads, channels], q_strides, dtype],
        k: T.StridedTensor[[kv_rows, kv_heads, channels], k_strides, dtype],
        v: T.StridedTensor[[kv_rows, kv_heads, value_channels], v_strides, dtype],
        table: T.Tensor[table_shape, T.int32],
        kv_table: T.Tensor[table_shape, T.int32],
        sink: T.Tensor[[heads], T.float32],
        plan: T.Tensor[plan_shape, T.int32],
        statistics: T.Tensor[[rows, heads, STATISTICS], T.float32],
        grad_q: T.Tensor[[rows, heads, channels], dtype],
        grad_k: T.Tensor[[kv_rows, kv_heads, channels], dtype],
        grad_v: T.Tensor[[kv_rows, kv_heads, value_channels], dtype],
        sink_terms: T.Tensor[[rows, heads], T.float32],
        has_grad_lse: T.int32,
        window: T.int32,
        scale: T.float32,
        multiprocessors: T.int32,
    ) -> None:
        _gather_statistics(grad_out, grad_lse, has_grad_lse, out, lse, sink, statistics)

        config = configs.grad_queries
        if mods is not None:
            config = config._replace(step=min(config.step, _STEP_WITH_MODS))
        plan_tiles(plan, Side(table, kv_table, rows), window, config.rows, config.step)
        with T.Kernel(
            multiprocessors * config.blocks, threads=config.threads, prelude=prelude_of(mods)
        ):
            pipeline = Pipeline(plan, [q, grad_out, statistics], [k, v], config)
            pipeline.run(_Queries(pipeline, mods, scale, grad_q, sink_terms).differentiate)

        config, side = configs.grad_keys, Side(kv_table, table, kv_rows, is_keys=True)
        apart = [(grad_k, None), (None, grad_v)]
        for grads in [(grad_k, grad_v)] if sum(widths) <= _WIDEST_PAIR else apart:
            plan_tiles(plan, side, window, config.rows, config.step)
            with T.Kernel(
                multiprocessors * config.blocks, threads=config.threads, prelude=prelude_of(mods)
            ):
                pipeline = Pipeline(plan, [k, v], [q, statistics, grad_out], config)
                pipeline.run(_Keys(pipeline, mods, scale, *grads).differentiate)

    return with_arguments(jagged_backward, mods)


@T.macro
def _gather_statistics(
    grad_out: Any, grad_lse: Any, has_grad_lse: Any, out: Any, lse: Any, sink: Any, statistics: Any
) -> None:
    """Fill `statistics` for every row, padding too. Each thread takes one vector of channels."""
    rows, heads, channels = out.shape
    lanes = int(channels) // _VECTOR
    with T.Kernel(T.ceildiv(rows, _THREADS // lanes) * heads, threads=_THREADS) as block:
        thread, head = T.get_thread_binding(), in_register(block % heads)
        row = in_register(T.cast(block // heads, "int64") * (_THREADS // lanes) + thread // lanes)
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
            delta = dot - T.if_then_else(has_grad_lse != 0, grad_lse[row, head], 0)
            log_sum = lse[row, head]
            # If an infinite sink has all the weight, `lse` equals it and their difference is NaN.
            of_sink = T.if_then_else(sink[head] == log_sum, 1, T.exp(sink[head] - log_sum))
            statistics[row, head, _LOG2_SUM] = log_sum * LOG2_E
            statistics[row, head, _DELTA] = delta
            statistics[row, head, _SINK_TERM] = -of_sink * delta


def _weight(dot: Any, scale: Any, log2_sum: Any) -> Any:
    return T.exp2(dot * (scale * LOG2_E) - log2_sum)


def _dropped(x: Any, mods: Mods | None, pair: list[Any]) -> Any:
    return x * mods("keep", pair) if mods is not None and mods.has_dropout else x


@T.macro
def _store_scaled(pipeline: Pipeline, acc: Any, scale: Any, work: Work, grad: Any) -> None:
    for r, c in T.Parallel(*acc.shape):
        acc[r, c] *= scale
    pipeline.store(acc, work.tile, grad)


class _Queries:
    """The gradient of the held queries, and their terms of the sink's."""

    def __init__(
        self, pipeline: Pipeline, mods: Mods | None, scale: Any, grad_q: Any, sink_terms: Any
    ) -> None:
        self.pipeline, self.mods, self.scale = pipeline, mods, scale
        self.grad_q, self.sink_terms = grad_q, sink_terms

    @method
    def differentiate(self, work: Work) -> None:
        pipeline, tile = self.pipeline, work.tile
        (q, grad_out, statistics), (k, v) = pipeline.held, pipeline.streamed
        rows, size = pipeline.config.rows, pipeline.config.step
        mods, scale = self.mods, self.scale
        dots, weights, grad_weights = (T.alloc_fragment([rows, size], "float32") for _ in range(3))
        learning = mods if mods is not None and mods.terms else None
        log2_sum, delta = (T.alloc_fragment([rows], "float32") for _ in range(2))
        grad_scores = T.alloc_fragment([rows, size], self.grad_q.dtype)
        acc = T.alloc_fragment([rows, self.grad_q.shape[2]], "float32")

        thread = T.get_thread_binding()
        if thread < rows and thread >= tile.missing:
            term = T.if_then_else(
                tile.steps == PADDING, 0, statistics.shared[0, thread, _SINK_TERM]
            )
            self.sink_terms[T.cast(tile.row + thread, "int64"), tile.head] = term
        for r in T.Parallel(rows):
            log2_sum[r] = statistics.shared[0, r, _LOG2_SUM]
            delta[r] = statistics.shared[0, r, _DELTA]
        if learning is not None:
            shape = [learning.terms]
            runs = T.alloc_local(shape, "int64"), T.alloc_local(shape, "float32")
            for term in T.unroll(learning.terms):
                runs[0][term] = 0
                runs[1][term] = 0
        T.clear(acc)
        for step in T.serial(work.steps):
            use = work.start + step
            pairs = Pairs(
                tile.sequence, tile.head, tile.position, tile.other_position + step * size
            )
            start_dots(q, k, use, dots)
            start_dots(grad_out, v, use, grad_weights)
            pipeline.finish(dots, pending=1)
            if mods is None:
                for r, c in T.Parallel(rows, size):
                    weights[r, c] = _weight(dots[r, c], scale, log2_sum[r])
                pipeline.mask(weights, tile, step, 0)
            else:
                pipeline.mask(dots, tile, step, -T.infinity("float32"))
                for r, c in T.Parallel(rows, size):
                    weights[r, c] = mods("sloped", pairs.at(r, c), dots[r, c], log2_sum[r], scale)
                v.wait(use)  # for its branch, as in the forward
            pipeline.finish(grad_weights)
            v.release(use)
            for r, c in T.Parallel(rows, size):
                factor = _dropped(grad_weights[r, c], mods, pairs.at(r, c)) - delta[r]
                grad_scores[r, c] = weights[r, c] * factor
                if learning is not None:
                    dot = T.if_then_else(r >= tile.missing, dots[r, c], -T.infinity("float32"))
                    T.evaluate(
                        learning.add_terms(runs, factor, pairs.at(r, c), dot, log2_sum[r], scale)
                    )
            T.wgmma_gemm(grad_scores, k[use], acc, policy=BY_ROWS)
            pipeline.finish(acc)
            k.release(use)
        pipeline.release_held(work)
        if learning is not None:
            T.evaluate(learning.flush_terms(runs))
        _store_scaled(pipeline, acc, self.scale, work, self.grad_q)


class _Keys:
    """The gradients of the held keys and values, or of one of them. Its matrices are transposed."""

    def __init__(
        self, pipeline: Pipeline, mods: Mods | None, scale: Any, grad_k: Any, grad_v: Any
    ) -> None:
        self.pipeline, self.mods, self.scale = pipeline, mods, scale
        self.grad_k, self.grad_v = grad_k, grad_v

    @method
    def differentiate(self, work: Work) -> None:
        pipeline, tile = self.pipeline, work.tile
        (k, v), (q, statistics, grad_out) = pipeline.held, pipeline.streamed
        rows, size = pipeline.config.rows, pipeline.config.step
        of_keys, of_values = self.grad_k is not None, self.grad_v is not None
        mods, scale = self.mods, self.scale
        weights, grad_weights = (T.alloc_fragment([rows, size], "float32") for _ in range(2))
        rounded, grad_scores = (T.alloc_fragment([rows, size], k.shared.dtype) for _ in range(2))
        k_acc, v_acc = (T.alloc_fragment([rows, x.shared.shape[2]], "float32") for x in (k, v))

        if of_keys:
            T.clear(k_acc)
        if of_values:
            T.clear(v_acc)
        step, head = T.alloc_var("int32"), T.alloc_var("int32")  # the step is within that head
        step = 0
        head = pipeline.first_other_head(tile.head)
        for turn in T.serial(work.steps):
            use = work.start + turn
            stage = statistics.stage(use)
            pairs = Pairs(
                tile.sequence, head, tile.position, tile.other_position + step * size, True
            )
            start_dots(k, q, use, weights)
            if of_keys:
                start_dots(v, grad_out, use, grad_weights)
            else:
                grad_out.wait(use)
            statistics.wait(use)
            pipeline.finish(weights, pending=int(of_keys))
            if mods is None:
                for r, c in T.Parallel(rows, size):
                    log2_sum = statistics.shared[stage, c, _LOG2_SUM]
                    weights[r, c] = _weight(weights[r, c], scale, log2_sum)
                pipeline.mask(weights, tile, step, 0)
            else:
                pipeline.mask(weights, tile, step, -T.infinity("float32"))
                for r, c in T.Parallel(rows, size):
                    pair = pairs.at(r, c)
                    numbers = weights[r, c], statistics.shared[stage, c, _LOG2_SUM], scale
                    if of_values:
                        rounded[r, c] = _dropped(mods("weight", pair, *numbers), mods, pair)
                    weights[r, c] = mods("sloped", pair, *numbers)
                grad_out.wait(use)  # for its branch, as in the forward
            if of_keys:
                pipeline.finish(grad_weights)
                for r, c in T.Parallel(rows, size):
                    delta = statistics.shared[stage, c, _DELTA]
                    factor = _dropped(grad_weights[r, c], mods, pairs.at(r, c)) - delta
                    grad_scores[r, c] = weights[r, c] * factor
            if of_values:
                if mods is None:
                    T.copy(weights, rounded)
                T.wgmma_gemm(rounded, grad_out[use], v_acc, policy=BY_ROWS)
            if of_keys:
                T.wgmma_gemm(grad_scores, q[use], k_acc, policy=BY_ROWS)
                pipeline.finish(k_acc)
            if of_values:
                pipeline.finish(v_acc)
            for ring in pipeline.streamed:
                ring.release(use)
            step = T.if_then_else(step + 1 < tile.steps, step + 1, 0)
            head = T.if_then_else(step == 0, head + 1, head)
        pipeline.release_held(work)
        if of_keys:
            _store_scaled(pipeline, k_acc, self.scale, work, self.grad_k)
        if of_values:
            pipeline.store(v_acc, tile, self.grad_v)
