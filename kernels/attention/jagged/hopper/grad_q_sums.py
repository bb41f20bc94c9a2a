"""The gradient of `q`, summed in a fixed order by the kernel that holds keys.

At each step a tile of keys has one part of that step's queries' gradient. The TMA adds the parts to
`sums`, fp32 `[heads, rows, D]`, tile after tile in the order of the keys. A query's `FLAG` is zero
until it has a part, and in a step's last row it says where the keys that were added end.

A tile waits only for one that was taken before it, so the blocks cannot wait for each other in a
circle. All tiles run from the last query back, so each follows the previous one closely.
"""

from typing import Any

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.macros import (
    address_of,
    call,
    in_register,
    method,
    named,
)
from c128_inductor.kernels.attention.jagged.hopper.pipeline import (
    BY_ROWS,
    Pipeline,
    Work,
    step_of,
)
from c128_inductor.kernels.attention.jagged.hopper.plan import is_padding
from c128_inductor.kernels.attention.jagged.hopper.rings import Ring
from c128_inductor.kernels.attention.jagged.hopper.statistics import (
    FLAG,
    SINK_TERM,
    THREADS,
    VECTOR,
    own_vector,
    row_blocks,
)
from c128_inductor.kernels.attention.jagged.tiling import SHORT_STEP, WARP, WorkTile


def _swizzled(row: Any, channel: Any) -> Any:
    """Where a row of `sums` keeps a channel, so that four rows' parts miss each other's banks."""
    within = channel // VECTOR % 4 ^ T.cast(row & 3, "int32")
    return (channel // (4 * VECTOR) * 4 + within) * VECTOR + channel % VECTOR


class Parts:
    """A block's parts, on their way from the consumers to the warps that add them.

    Each warpgroup computes half of a part, from both warpgroups' gradients of the logits. With a
    `lag` it does so one step late, so that the two need not leave the tensor cores idle together.
    """

    def __init__(self, pipeline: Pipeline, statistics: Any, sums: Any) -> None:
        self.pipeline, self.statistics, self.sums = pipeline, statistics, sums
        config, self.k = pipeline.config, pipeline.held[0]
        warps, shape = config.consumers // WARP, [config.step, sums.shape[2]]
        self.lag = int(config.step <= SHORT_STEP)
        of_scores = [1 + self.lag, config.rows, config.step]
        self.grad_scores = Ring("grad_scores", of_scores, self.k.shared.dtype, warps, warps)
        self.ring = Ring("parts", [config.parts, *shape], "float32", warps, 1)
        self.part = named("part", T.alloc_fragment(shape, "float32"))

    @method
    def share(self, grad_scores: Any, use: Any) -> None:
        ring, (rows, size) = self.grad_scores, grad_scores.shape
        ring.wait_until_free(use)
        lines = address_of(ring.shared[ring.stage(use), 0, 0])
        call(f"share_fragment<{rows}, {size}>", grad_scores.data, lines)
        if not self.lag:  # or else `finish` has one fence for this and the part
            T.fence_proxy_async()
            ring.publish(use)

    @method
    def start(self, work: Work, use: Any) -> None:
        """Start the part that is due at `use`. If none is, the product goes unused."""
        config, due = self.pipeline.config, use - self.lag
        policy = BY_ROWS if config.step == config.rows else T.GemmWarpPolicy.FullCol
        if self._is_due(work, use):
            self.grad_scores.wait(due)
        operands = self.grad_scores[due], self.k[0], self.part
        T.wgmma_gemm(*operands, transpose_A=True, policy=policy, clear_accum=True)

    @method
    def finish(self, work: Work, use: Any, pending: int, shares: bool = True) -> None:
        """Hand on the part that `start` began. `shares` says whether `share` was called."""
        self.pipeline.finish(self.part, pending)
        due, first_row = use - self.lag, work.tile.other_row
        if self._is_due(work, use):
            self.grad_scores.release(due)
            self.ring.wait_until_free(due)
            stage = self.ring.stage(due)
            for r, c in T.Parallel(*self.part.shape):
                self.ring.shared[stage, r, _swizzled(first_row + r % 4, c)] = self.part[r, c]
        T.fence_proxy_async()
        if shares and self.lag:
            self.grad_scores.publish(use)
        if self._is_due(work, use):
            self.ring.publish(due)

    def _is_due(self, work: Work, use: Any) -> Any:
        return use != work.start if self.lag else True

    @method
    def add(self, work: Work) -> None:
        """A warp adds the parts that pass through one stage."""
        pipeline, tile = self.pipeline, work.tile
        stage = (T.get_thread_binding() - pipeline.config.consumers) // WARP - 1
        pipeline.release_held(work)
        use, repeats = T.alloc_var("int32"), pipeline.repeats()
        use = work.start
        for count in T.serial(tile.steps):
            for head in T.serial(tile.head * repeats, (tile.head + 1) * repeats):
                if self.ring.stage(use) == stage:
                    self._add_one(tile, in_register(step_of(tile, count)), head, use)
                use += 1

    @method
    def _add_one(self, tile: WorkTile, step: Any, head: Any, use: Any) -> None:
        config, lane = self.pipeline.config, T.get_thread_binding() % WARP
        missing = T.if_then_else(step == 0, tile.other_missing, 0)
        row = T.cast(tile.other_row + step * config.step, "int64")
        flag = address_of(self.statistics[row + config.step - 1, head, FLAG])
        if step >= tile.overlap:
            for turn in T.serial(config.step // WARP):
                r = turn * WARP + lane
                if r >= missing and r < config.step - 1:
                    self.statistics[row + r, head, FLAG] = 1
        elif lane == 0:
            call("wait_for_flag", flag, tile.row)
        self.ring.wait(use)
        if lane == 0:
            target = address_of(self.sums[head, row + missing, 0])
            source = address_of(self.ring.shared[self.ring.stage(use), missing, 0])
            floats = (config.step - missing) * self.sums.shape[2]
            call("bulk_store", target, source, floats, step < tile.overlap)
        self.ring.release(use)
        if lane == 0:
            call("set_flag", flag, tile.row + config.rows)


@T.macro
def write_sums(
    sums: Any, statistics: Any, table: Any, scale: Any, grad_q: Any, sink_terms: Any
) -> None:
    """Round the sums into `grad_q`, with zeros where no part came, and write the sink's terms."""
    with T.Kernel(row_blocks(grad_q), threads=THREADS) as block:
        row, head, channel = own_vector(grad_q, block)
        if row < grad_q.shape[0]:
            total, rounded = (
                T.alloc_local([VECTOR], "float32"),
                T.alloc_local([VECTOR], grad_q.dtype),
            )
            first = in_register(_swizzled(row, channel) // VECTOR)
            for i in T.vectorized(VECTOR):
                total[i] = sums[head, row, first * VECTOR + i]
            has_parts = in_register(T.reinterpret(statistics[row, head, FLAG], "int32") != 0)
            for i in T.unroll(VECTOR):
                rounded[i] = T.if_then_else(has_parts, total[i] * scale, 0)
            for i in T.vectorized(VECTOR):
                grad_q[row, head, channel + i] = rounded[i]
            if channel == 0:
                sink_terms[row, head] = statistics[row, head, SINK_TERM]
                if not has_parts:  # only then is the search worth its time
                    in_padding = is_padding(table, row)
                    sink_terms[row, head] = T.if_then_else(in_padding, 0, sink_terms[row, head])
