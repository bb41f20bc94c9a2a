"""The forward: a tile holds queries, and streams keys and values through an online softmax."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
import torch

from c128_inductor.kernels.attention.jagged.hopper.logits import (
    Mods,
    Pairs,
    prelude_of,
    with_arguments,
)
from c128_inductor.kernels.attention.jagged.hopper.macros import (
    method,
    named,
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
    ANY_LENGTH,
    PADDING,
    Plan,
    Side,
    plan_tiles,
)
from c128_inductor.kernels.attention.jagged.tiling import PLAN_COLUMNS, Config, Configs
from c128_inductor.kernels.attention.mods.cuda import Code
from c128_inductor.kernels.common.table import Sequences

# `row_max` rises only for a logit that is more than this above it, so few steps rescale.
_SLACK = 4
_ROWS_WITH_MODS = 128  # more leave a mod no registers

_LN_2 = 1 / LOG2_E
_LARGEST = torch.finfo(torch.float32).max


def program(dtype: str, widths: tuple[int, int], configs: Configs, code: Code | None) -> Any:
    (channels, value_channels), mods = widths, Mods(code) if code else None
    rows, kv_rows, heads, kv_heads = map(T.dynamic, ("rows", "kv_rows", "heads", "kv_heads"))
    table_shape = [T.dynamic("sequences"), len(Sequences._fields)]
    plan_shape = [T.dynamic("slots"), PLAN_COLUMNS]
    q_strides, k_strides, v_strides = map(strides_of, "qkv")
    long = configs.long._replace(rows=_ROWS_WITH_MODS) if mods else configs.long
    passes = [(long, ANY_LENGTH)]
    if short := configs.short:
        passes = [(long, ANY_LENGTH[short.rows :]), (short, ANY_LENGTH[: short.rows])]

    @T.prim_func
    def jagged_forward(
        q: T.StridedTensor[[rows, heads, channels], q_strides, dtype],
        k: T.StridedTensor[[kv_rows, kv_heads, channels], k_strides, dtype],
        v: T.StridedTensor[[kv_rows, kv_heads, value_channels], v_strides, dtype],
        table: T.Tensor[table_shape, T.int32],
        kv_table: T.Tensor[table_shape, T.int32],
        sink: T.Tensor[[heads], T.float32],
        plan: T.Tensor[plan_shape, T.int32],
        out: T.Tensor[[rows, heads, value_channels], dtype],
        lse: T.Tensor[[rows, heads], T.float32],
        has_sink: T.int32,
        window: T.int32,
        scale: T.float32,
        multiprocessors: T.int32,
    ) -> None:
        plans = [
            Plan(plan, Side(table, kv_table, rows, lengths=lengths), config, number)
            for number, (config, lengths) in enumerate(passes)
        ]
        plan_tiles(plans, window)
        for own in plans:
            blocks = multiprocessors * own.config.blocks
            with T.Kernel(blocks, threads=own.config.threads, prelude=prelude_of(mods)):
                pipeline = Pipeline(own, [q], [k, v])
                pipeline.run(_Attention(pipeline, mods, sink, has_sink, scale, out, lse).attend)

    return with_arguments(jagged_forward, mods)


class _Attention:
    """A consumer's registers. `row_max` is about a row's largest logit so far, times log2(e)."""

    def __init__(
        self,
        pipeline: Pipeline,
        mods: Mods | None,
        sink: Any,
        has_sink: Any,
        scale: Any,
        out: Any,
        lse: Any,
    ) -> None:
        self.pipeline, self.scale, self.out, self.lse = pipeline, scale, out, lse
        self.mods, self.sink, self.has_sink = mods, sink, has_sink
        self.config: Config = pipeline.config
        (self.q,), (self.k, self.v) = pipeline.held, pipeline.streamed
        rows, step = self.config.rows, self.config.step
        self.scores = named("scores", T.alloc_fragment([rows, step], "float32"))
        self.weights = named("weights", T.alloc_fragment([rows, step], out.dtype))
        self.acc = named("acc", T.alloc_fragment([rows, out.shape[2]], "float32"))
        self.row_max, self.row_sum, self.rescale, self.safe_max, self.part = (
            named(name, T.alloc_fragment([rows], "float32"))
            for name in ("row_max", "row_sum", "rescale", "safe_max", "part")
        )

    @method
    def attend(self, work: Work) -> None:
        pipeline = self.pipeline
        T.clear(self.acc)
        T.clear(self.row_sum)
        T.fill(self.row_max, -T.infinity("float32"))
        if work.steps > 0:
            self._start_qk(work, 0)
            self._softmax(work, 0, pending=0)
            T.copy(self.scores, self.weights)
            for step in T.serial(1, work.steps):
                self._start_qk(work, step)
                self._start_pv(work, step - 1)
                self._softmax(work, step, pending=1)
                # This wait returns at once, but its branch keeps ptxas from moving the next wait
                # above the softmax, which would then not overlap with a product.
                pipeline.finish(self.scores, pending=1)
                self.v.wait(work.start + step - 1)
                self._finish_pv(work, step - 1)
                if self._any_row(lambda r: self.rescale[r] != 1):
                    self._rescale()
                T.copy(self.scores, self.weights)
            self._start_pv(work, work.steps - 1)
            self._finish_pv(work, work.steps - 1)
        else:
            pipeline.release_held(work)
        self._normalise(work)
        pipeline.store(self.acc, work.tile, self.out)

    @method
    def _start_qk(self, work: Work, step: Any) -> None:
        start_dots(self.q, self.k, work.start + step, self.scores)

    @method
    def _softmax(self, work: Work, step: Any, pending: int) -> None:
        scores, row_max, rescale, safe_max = self.scores, self.row_max, self.rescale, self.safe_max
        rows, mods, tile = self.config.rows, self.mods, work.tile
        scale = self.scale * LOG2_E if mods is None else 1.0
        pairs = Pairs(
            tile.sequence, tile.head, tile.position, tile.other_position + step * self.config.step
        )
        self.pipeline.finish(scores, pending)
        self.k.release(work.start + step)
        if step == work.steps - 1:
            self.pipeline.release_held(work)
        if mods is not None:
            for r, c in T.Parallel(rows, self.config.step):
                scores[r, c] = mods("logit", pairs.at(r, c), scores[r, c], scale=self.scale)
        self.pipeline.mask(scores, work.tile, step, -T.infinity("float32"))
        if pending and mods is None:
            self._find_rises()
        else:
            T.reduce_max(scores, self.part, dim=1)
        for r in T.Parallel(rows):
            largest = self.part[r] * scale
            self.part[r] = T.if_then_else(largest > row_max[r] + _SLACK, largest, row_max[r])
        for r in T.Parallel(rows):
            safe_max[r] = T.if_then_else(self.part[r] == -T.infinity("float32"), 0, self.part[r])
            rescale[r] = T.exp2(row_max[r] - safe_max[r])
        T.copy(self.part, row_max)
        for r, c in T.Parallel(rows, self.config.step):
            scores[r, c] = T.exp2(scores[r, c] * scale - safe_max[r])
        T.reduce_sum(scores, self.part, dim=1)
        for r in T.Parallel(rows):
            self.row_sum[r] = self.row_sum[r] * rescale[r] + self.part[r]
        if mods is not None and mods.has_dropout:
            for r, c in T.Parallel(rows, self.config.step):
                scores[r, c] *= mods("keep", pairs.at(r, c))

    @method
    def _find_rises(self) -> None:
        """Put each row's largest score in `part`, or a smaller one if neither raises `row_max`.

        Hopper compares three integers at a time, and positive floats are ordered as their bits are.
        """
        bits = T.alloc_fragment([self.config.rows], "int32")
        T.reduce_max(T.view(self.scores, dtype="int32"), bits, dim=1)
        for r in T.Parallel(self.config.rows):
            self.part[r] = T.reinterpret(bits[r], "float32")
        if self._any_row(lambda r: T.max(self.part[r], self.row_max[r] + _SLACK) < 0):
            T.reduce_max(self.scores, self.part, dim=1)

    @method
    def _any_row(self, holds: Callable[[Any], Any]) -> Any:
        """Whether `holds(r)` for any of the warp's rows."""
        found = T.alloc_local([1], "int32")
        found[0] = 0
        for r in T.Parallel(self.config.rows):
            found[0] = found[0] | T.cast(holds(r), "int32")
        return T.any_sync(found[0] != 0) != 0

    @method
    def _start_pv(self, work: Work, step: Any) -> None:
        use = work.start + step
        self.v.wait(use)
        T.wgmma_gemm(self.weights, self.v[use], self.acc, policy=BY_ROWS)

    @method
    def _finish_pv(self, work: Work, step: Any) -> None:
        self.pipeline.finish(self.acc)
        self.v.release(work.start + step)

    @method
    def _rescale(self) -> None:
        for r, c in T.Parallel(*self.acc.shape):
            self.acc[r, c] *= self.rescale[r]

    @method
    def _normalise(self, work: Work) -> None:
        """The clamps give the sink all the weight if it is +inf, or if the query sees no key."""
        tile = work.tile
        sink = T.if_then_else(self.has_sink != 0, self.sink[tile.head], -T.infinity("float32"))
        for r in T.Parallel(self.config.rows):
            new_max = T.max(self.row_max[r] * _LN_2, sink)
            of_keys = T.exp(self.row_max[r] * _LN_2 - _finite(new_max))
            row_sum = self.row_sum[r] * of_keys + T.exp(_finite(sink) - _finite(new_max))
            self.rescale[r] = of_keys / row_sum
            self.part[r] = T.if_then_else(tile.steps == PADDING, 0, new_max + T.log(row_sum))
        for r in T.Parallel(self.config.rows):
            if r >= tile.missing:
                self.lse[T.cast(tile.row + r, "int64"), tile.head] = self.part[r]
        self._rescale()


def _finite(x: Any) -> Any:
    """Clamps an infinity, and keeps a NaN."""
    return T.if_then_else(x > _LARGEST, _LARGEST, T.if_then_else(x < -_LARGEST, -_LARGEST, x))
