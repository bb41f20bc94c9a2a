"""The forward: a tile holds queries, and streams keys and values through an online softmax."""

from typing import Any

import tilelang.language as T
import torch

from c128_inductor.kernels.attention.jagged.hopper.pipeline import (
    BY_ROWS,
    LOG2_E,
    Pipeline,
    Work,
    method,
    named,
    start_dots,
    strides_of,
)
from c128_inductor.kernels.attention.jagged.hopper.plan import ANY_LENGTH, PADDING, Side, plan_tiles
from c128_inductor.kernels.attention.jagged.tiling import FIELDS, Tiling, Tilings
from c128_inductor.kernels.common.table import Sequences

_LN_2 = 1 / LOG2_E
_LARGEST = torch.finfo(torch.float32).max


def program(dtype: str, channels: int, tilings: Tilings) -> Any:
    rows, kv_rows, heads, kv_heads = map(T.dynamic, ("rows", "kv_rows", "heads", "kv_heads"))
    table_shape = [T.dynamic("sequences"), len(Sequences._fields)]
    plan_shape = [T.dynamic("slots"), FIELDS]
    q_strides, k_strides, v_strides = map(strides_of, "qkv")
    passes = [(tilings.long, ANY_LENGTH)]
    if short := tilings.short:
        passes = [(tilings.long, ANY_LENGTH[short.rows :]), (short, ANY_LENGTH[: short.rows])]

    @T.prim_func
    def jagged_forward(
        q: T.StridedTensor[[rows, heads, channels], q_strides, dtype],
        k: T.StridedTensor[[kv_rows, kv_heads, channels], k_strides, dtype],
        v: T.StridedTensor[[kv_rows, kv_heads, channels], v_strides, dtype],
        table: T.Tensor[table_shape, T.int32],
        kv_table: T.Tensor[table_shape, T.int32],
        sink: T.Tensor[[heads], T.float32],
        plan: T.Tensor[plan_shape, T.int32],
        out: T.Tensor[[rows, heads, channels], dtype],
        lse: T.Tensor[[rows, heads], T.float32],
        has_sink: T.int32,
        window: T.int32,
        scale: T.float32,
        processors: T.int32,
    ) -> None:
        for tiling, lengths in passes:
            side = Side(table, kv_table, rows, lengths=lengths)
            plan_tiles(plan, side, window, tiling.rows, tiling.step)
            with T.Kernel(processors * tiling.blocks, threads=tiling.threads):
                pipeline = Pipeline(plan, [q], [k, v], tiling)
                pipeline.run(_Attention(pipeline, sink, has_sink, scale, out, lse).attend)

    return jagged_forward


class _Attention:
    """A consumer's registers. `peak` is a row's largest logit so far, times log2(e)."""

    def __init__(
        self, pipeline: Pipeline, sink: Any, has_sink: Any, scale: Any, out: Any, lse: Any
    ) -> None:
        self.pipeline, self.scale, self.out, self.lse = pipeline, scale, out, lse
        self.sink, self.has_sink = sink, has_sink
        self.tiling: Tiling = pipeline.tiling
        (self.q,), (self.k, self.v) = pipeline.held, pipeline.streamed
        rows, step = self.tiling.rows, self.tiling.step
        self.scores = named("scores", T.alloc_fragment([rows, step], "float32"))
        self.weights = named("weights", T.alloc_fragment([rows, step], out.dtype))
        self.mixed = named("mixed", T.alloc_fragment([rows, out.shape[2]], "float32"))
        self.peak, self.total, self.factor, self.shift, self.part = (
            named(name, T.alloc_fragment([rows], "float32"))
            for name in ("peak", "total", "factor", "shift", "part")
        )

    @method
    def attend(self, work: Work) -> None:
        pipeline = self.pipeline
        T.clear(self.mixed)
        T.clear(self.total)
        T.fill(self.peak, -T.infinity("float32"))
        if work.steps > 0:
            self._start_scores(work, 0)
            self._softmax(work, 0, pending=0)
            T.copy(self.scores, self.weights)
            for step in T.serial(1, work.steps):
                self._start_scores(work, step)
                self._start_mix(work, step - 1)
                self._softmax(work, step, pending=1)
                # This wait returns at once. Without its branch, ptxas moves the next one above
                # the softmax, which then runs beside no product.
                pipeline.finish(self.scores, pending=1)
                self.v.wait(work.start + step - 1)
                self._finish_mix(work, step - 1)
                self._rescale()
                T.copy(self.scores, self.weights)
            pipeline.release_held(work)
            self._start_mix(work, work.steps - 1)
            self._finish_mix(work, work.steps - 1)
        else:
            pipeline.release_held(work)
        self._normalise(work)
        pipeline.store(self.mixed, work.tile, self.out)

    @method
    def _start_scores(self, work: Work, step: Any) -> None:
        start_dots(self.q, self.k, work.start + step, self.scores)

    @method
    def _softmax(self, work: Work, step: Any, pending: int) -> None:
        scores, peak, factor, shift = self.scores, self.peak, self.factor, self.shift
        rows, scale = self.tiling.rows, self.scale * LOG2_E
        self.pipeline.finish(scores, pending)
        self.k.release(work.start + step)
        self.pipeline.mask(scores, work.tile, step, -T.infinity("float32"))
        T.reduce_max(scores, self.part, dim=1)
        for r in T.Parallel(rows):
            top = T.max(peak[r], self.part[r] * scale)
            shift[r] = T.if_then_else(top == -T.infinity("float32"), 0, top)
            factor[r] = T.exp2(peak[r] - shift[r])
        for r in T.Parallel(rows):
            peak[r] = T.max(peak[r], self.part[r] * scale)
        for r, c in T.Parallel(rows, self.tiling.step):
            scores[r, c] = T.exp2(scores[r, c] * scale - shift[r])
        T.reduce_sum(scores, self.part, dim=1)
        for r in T.Parallel(rows):
            self.total[r] = self.total[r] * factor[r] + self.part[r]

    @method
    def _start_mix(self, work: Work, step: Any) -> None:
        use = work.start + step
        self.v.wait(use)
        T.wgmma_gemm(self.weights, self.v[use], self.mixed, policy=BY_ROWS)

    @method
    def _finish_mix(self, work: Work, step: Any) -> None:
        self.pipeline.finish(self.mixed)
        self.v.release(work.start + step)

    @method
    def _rescale(self) -> None:
        for r, c in T.Parallel(*self.mixed.shape):
            self.mixed[r, c] *= self.factor[r]

    @method
    def _normalise(self, work: Work) -> None:
        """The clamps give all the weight to a sink of +inf, and to any sink of a blind query."""
        tile = work.tile
        sink = T.if_then_else(self.has_sink != 0, self.sink[tile.head], -T.infinity("float32"))
        for r in T.Parallel(self.tiling.rows):
            top = T.max(self.peak[r] * _LN_2, sink)
            of_keys = T.exp(self.peak[r] * _LN_2 - _finite(top))
            total = self.total[r] * of_keys + T.exp(_finite(sink) - _finite(top))
            self.factor[r] = of_keys / total
            self.part[r] = T.if_then_else(tile.steps == PADDING, 0, top + T.log(total))
        for r in T.Parallel(self.tiling.rows):
            if r >= tile.missing:
                self.lse[T.cast(tile.row + r, "int64"), tile.head] = self.part[r]
        self._rescale()


def _finite(x: Any) -> Any:
    """Clamps an infinity, and keeps a NaN."""
    return T.if_then_else(x > _LARGEST, _LARGEST, T.if_then_else(x < -_LARGEST, -_LARGEST, x))
