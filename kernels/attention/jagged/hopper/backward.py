"""The backward. One kernel holds keys, and where its registers allow it also sums the gradient of
`q`, as `grad_q_sums.py` describes. Otherwise another kernel holds queries for that.

Each recomputes the weights `exp(logit - lse)` and the logits' gradients
`weight * (grad_out · value - delta)`, where a query's `delta` is `grad_out · out - grad_lse`. Under
mods the fragment `weights` holds each weight times its logit's derivative, which saves registers.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.grad_q_sums import Parts, write_sums
from c128_inductor.kernels.attention.jagged.hopper.logits import (
    Mods,
    Pairs,
    prelude_of,
    with_arguments,
)
from c128_inductor.kernels.attention.jagged.hopper.macros import (
    method,
)
from c128_inductor.kernels.attention.jagged.hopper.pipeline import (
    BY_ROWS,
    LOG2_E,
    Pipeline,
    Work,
    start_dots,
    strides_of,
)
from c128_inductor.kernels.attention.jagged.hopper.plan import (
    PADDING,
    Plan,
    Side,
    plan_tiles,
)
from c128_inductor.kernels.attention.jagged.hopper.statistics import (
    DELTA,
    LOG2_SUM,
    SINK_TERM,
    gather_statistics,
)
from c128_inductor.kernels.attention.jagged.tiling import (
    PLAN_COLUMNS,
    SHORT_STEP,
    STATISTICS,
    Configs,
)
from c128_inductor.kernels.attention.mods.cuda import Code
from c128_inductor.kernels.common.table import Sequences

# The gradients of a key and a value with more channels do not fit in the registers together.
_WIDEST_PAIR = 320


def program(dtype: str, widths: tuple[int, int], configs: Configs, code: Code | None) -> Any:
    (channels, value_channels), mods = widths, Mods(code) if code else None
    rows, kv_rows, heads, kv_heads = map(T.dynamic, ("rows", "kv_rows", "heads", "kv_heads"))
    table_shape = [T.dynamic("sequences"), len(Sequences._fields)]
    plan_shape = [T.dynamic("slots"), PLAN_COLUMNS]
    q_strides, k_strides, v_strides = map(strides_of, "qkv")
    summed_rows = T.dynamic("summed_rows")  # `rows`, if there are sums
    fused = configs.fused if mods is None else None
    of_keys = fused or configs.grad_keys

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
        sums: T.Tensor[[heads, summed_rows, channels], T.float32],
        grad_q: T.Tensor[[rows, heads, channels], dtype],
        grad_k: T.Tensor[[kv_rows, kv_heads, channels], dtype],
        grad_v: T.Tensor[[kv_rows, kv_heads, value_channels], dtype],
        sink_terms: T.Tensor[[rows, heads], T.float32],
        has_grad_lse: T.int32,
        window: T.int32,
        scale: T.float32,
        multiprocessors: T.int32,
    ) -> None:
        gather_statistics(grad_out, grad_lse, has_grad_lse, out, lse, sink, statistics)

        if fused is None:
            config = configs.grad_queries
            own = Plan(plan, Side(table, kv_table, rows), config)
            plan_tiles([own], window)
            with T.Kernel(
                multiprocessors * config.blocks, threads=config.threads, prelude=prelude_of(mods)
            ):
                pipeline = Pipeline(own, [q, grad_out, statistics], [k, v])
                pipeline.run(_Queries(pipeline, mods, scale, grad_q, sink_terms).differentiate)

        config, side = of_keys, Side(kv_table, table, kv_rows, is_keys=True)
        apart = [(grad_k, None), (None, grad_v)]
        for grads in [(grad_k, grad_v)] if sum(widths) <= _WIDEST_PAIR else apart:
            own = Plan(plan, side, config)
            plan_tiles([own], window)
            with T.Kernel(
                multiprocessors * config.blocks, threads=config.threads, prelude=prelude_of(mods)
            ):
                streamed = [q, statistics, grad_out]
                pipeline = Pipeline(own, [k, v], streamed)
                parts = Parts(pipeline, statistics, sums) if config.parts else None
                keys = _Keys(pipeline, mods, scale, *grads, parts)
                pipeline.run(keys.differentiate, None if parts is None else parts.add)
        if config.parts:
            write_sums(sums, statistics, table, scale, grad_q, sink_terms)

    return with_arguments(jagged_backward, mods)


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
            term = T.if_then_else(tile.steps == PADDING, 0, statistics.shared[0, thread, SINK_TERM])
            self.sink_terms[T.cast(tile.row + thread, "int64"), tile.head] = term
        for r in T.Parallel(rows):
            log2_sum[r] = statistics.shared[0, r, LOG2_SUM]
            delta[r] = statistics.shared[0, r, DELTA]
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
    """The gradients of the held keys and values, or of one of them, and with `parts` their share
    of the queries'. Its matrices are transposed."""

    def __init__(
        self,
        pipeline: Pipeline,
        mods: Mods | None,
        scale: Any,
        grad_k: Any,
        grad_v: Any,
        parts: Parts | None,
    ) -> None:
        self.pipeline, self.mods, self.scale = pipeline, mods, scale
        self.grad_k, self.grad_v, self.parts = grad_k, grad_v, parts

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
        parts, repeats = self.parts, pipeline.repeats()
        step, head = T.alloc_var("int32"), T.alloc_var("int32")
        step = tile.first_step
        head = tile.head * repeats
        for turn in T.serial(work.steps):
            use = work.start + turn
            pairs = Pairs(
                tile.sequence, head, tile.position, tile.other_position + step * size, True
            )
            start_dots(k, q, use, weights)
            statistics.wait(use)
            log2_sum = self._column(use, LOG2_SUM)
            if of_keys:
                start_dots(v, grad_out, use, grad_weights)
            else:
                grad_out.wait(use)
            pipeline.finish(weights, pending=int(of_keys))
            if mods is None:
                for r, c in T.Parallel(rows, size):
                    weights[r, c] = _weight(weights[r, c], scale, log2_sum(c))
                pipeline.mask(weights, tile, step, 0)
            else:
                pipeline.mask(weights, tile, step, -T.infinity("float32"))
                for r, c in T.Parallel(rows, size):
                    pair = pairs.at(r, c)
                    numbers = weights[r, c], log2_sum(c), scale
                    if of_values:
                        rounded[r, c] = _dropped(mods("weight", pair, *numbers), mods, pair)
                    weights[r, c] = mods("sloped", pair, *numbers)
                grad_out.wait(use)  # for its branch, as in the forward
            if of_keys:
                delta = self._column(use, DELTA)
                pipeline.finish(grad_weights)
                for r, c in T.Parallel(rows, size):
                    factor = _dropped(grad_weights[r, c], mods, pairs.at(r, c)) - delta(c)
                    grad_scores[r, c] = weights[r, c] * factor
            statistics.release(use)
            if of_values and mods is None:
                T.copy(weights, rounded)
            products = (grad_scores, q[use], k_acc), (rounded, grad_out[use], v_acc)
            if parts is None or parts.lag:
                if parts is not None:
                    parts.start(work, use)
                if of_keys:
                    T.wgmma_gemm(*products[0], policy=BY_ROWS)
                if of_values:
                    T.wgmma_gemm(*products[1], policy=BY_ROWS)
                if parts is not None:
                    parts.share(grad_scores, use)
                    parts.finish(work, use, pending=2)
                if of_keys:
                    pipeline.finish(k_acc, pending=int(of_values))
            else:
                T.wgmma_gemm(*products[1], policy=BY_ROWS)
                parts.share(grad_scores, use)
                parts.start(work, use)
                T.wgmma_gemm(*products[0], policy=BY_ROWS)
                parts.finish(work, use, pending=1)
                pipeline.finish(k_acc)
            q.release(use)
            if of_values:
                pipeline.finish(v_acc)
            grad_out.release(use)
            head += 1
            if head == (tile.head + 1) * repeats:
                step = T.if_then_else(step == 0, tile.steps, step) - 1
                head -= repeats
        if parts is not None and parts.lag:
            parts.start(work, work.start + work.steps)
            parts.finish(work, work.start + work.steps, pending=0, shares=False)
        pipeline.release_held(work)
        if of_keys:
            _store_scaled(pipeline, k_acc, self.scale, work, self.grad_k)
        if of_values:
            pipeline.store(v_acc, tile, self.grad_v)

    def _column(self, use: Any, number: int) -> Callable[[Any], Any]:
        """One statistic of each of a step's queries. It is read now, which hides the wait for
        shared memory, unless a mod or a long step needs the registers."""
        statistics, size = self.pipeline.streamed[1], self.pipeline.config.step
        stage = statistics.stage(use)
        if self.mods is not None or size > SHORT_STEP:
            return lambda c: statistics.shared[stage, c, number]
        column = _read_column(statistics.shared, stage, size, number)
        return lambda c: column[c]


@T.macro
def _read_column(stages: Any, stage: Any, size: int, number: int) -> Any:
    column = T.alloc_fragment([size], "float32")
    for c in T.Parallel(size):
        column[c] = stages[stage, c, number]
    return column
