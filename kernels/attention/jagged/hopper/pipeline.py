"""What the attention kernels share: persistent blocks with a producer warp and consumers.

The producer takes the plan's next tile and loads its operands with the TMA. Each consumer
warpgroup multiplies 64 of the held rows. Every barrier is written out here, and TileLang adds none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilelang.language as T
from tilelang import tvm
from tilelang.layout import make_swizzled_layout

from c128_inductor.kernels.attention.jagged.hopper.plan import COUNT, TAKEN, in_register
from c128_inductor.kernels.attention.jagged.tiling import (
    FIELDS,
    PRODUCER_REGISTERS,
    WARP,
    Config,
    WorkTile,
)

LOG2_E = 1.4426950408889634
BY_ROWS = T.GemmWarpPolicy.FullRow  # warp w has rows 16w to 16w + 15 of every product

_WARP_ROWS = 16
_VECTOR = 8  # elements in 16 bytes

# This many tiles of one head run side by side, so that they find its streamed rows in L2. With
# more, a long tile of the last head would start late.
_TILES_PER_HEAD = 8


def method(function: Callable[..., Any]) -> Any:
    """A macro that takes `self`."""
    return functools.partialmethod(T.macro(function))


def strides_of(name: str) -> list[Any]:
    """The symbolic strides of an input whose rows and heads may lie apart."""
    return [*(T.dynamic(f"{name}_{axis}_stride", "int64") for axis in ("row", "head")), 1]


def named(name: str, buffer: Any) -> Any:
    """Name a buffer. TileLang finds some layouts by name, and names only a macro's variables."""
    return tvm.script.ir_builder.IRBuilder.name(name, buffer)


class Ring:
    """Stages of shared memory for `[size, width]` pieces of a `[rows, heads, width]` tensor.

    `use` counts the pieces that the block has loaded, over all its tiles. It gives a piece's stage
    and the phase of its barriers.
    """

    def __init__(self, tensor: Any, size: int, stages: int, config: Config) -> None:
        rows, heads, width = tensor.shape
        # DLPack may give an axis of one element a stride of 1, which the TMA refuses.
        row_stride, head_stride = (T.max(stride, width) for stride in tensor.strides[:2])
        # Element [i, j] is row i + j. The TMA fills j < 0 with zeros and reads nothing there, so
        # a piece that starts before its sequence holds no other sequence's NaN.
        self.source = T.StridedTensor(
            [rows, heads, size, width],
            [row_stride, head_stride, row_stride, 1],
            tensor.dtype,
            data=tensor.data,
        )
        self.size, self.stages = size, stages
        name, warps = tensor.name, config.consumers // WARP
        self.shared = named(f"{name}_ring", T.alloc_shared([stages, size, width], tensor.dtype))
        self.full = named(f"{name}_full", T.alloc_barrier([WARP] * stages))
        self.empty = named(f"{name}_empty", T.alloc_barrier([warps] * stages))

    def __getitem__(self, use: Any) -> Any:
        return self.shared[self.stage(use), :, :]

    def stage(self, use: Any) -> Any:
        return T.cast(T.cast(use, "uint32") % self.stages, "int32")

    def phase(self, use: Any) -> Any:
        return T.cast(T.cast(use, "uint32") // self.stages & 1, "int32")

    @method
    def wait_until_free(self, use: Any) -> None:
        T.barrier_wait(self.empty[self.stage(use)], self.phase(use) ^ 1)

    @method
    def load(self, use: Any, row: Any, missing: Any, head: Any) -> None:
        piece = self.source[row + missing, head, -missing : self.size - missing, :]
        T.tma_copy(piece, self[use], barrier=self.full[self.stage(use)], leader_scope_threads=WARP)
        T.barrier_arrive(self.full[self.stage(use)])

    @method
    def wait(self, use: Any) -> None:
        T.barrier_wait(self.full[self.stage(use)], self.phase(use))

    @method
    def release(self, use: Any) -> None:
        T.sync_warp()
        if T.get_thread_binding() % WARP == 0:
            T.barrier_arrive(self.empty[self.stage(use)])


@T.macro
def start_dots(held: Ring, streamed: Ring, use: Any, dots: Any) -> None:
    """Start the products of each held row with each row of a step."""
    streamed.wait(use)
    T.wgmma_gemm(held[0], streamed[use], dots, transpose_B=True, policy=BY_ROWS, clear_accum=True)


class Work(NamedTuple):
    """A consumer's tile, and the `use` of the rings at which it starts."""

    tile: WorkTile
    turn: Any  # of the held rings
    start: Any  # of the streamed rings, for the first step
    steps: Any  # of all the streamed heads together


class Pipeline:
    """A block's rings. Head h of the held tensors meets the streamed heads of its group."""

    def __init__(
        self, plan: Any, held: Sequence[Any], streamed: Sequence[Any], config: Config
    ) -> None:
        self.plan, self.config = plan, config
        self.heads, self.other_heads = held[0].shape[1], streamed[0].shape[1]
        self.held = [Ring(x, config.rows, 1, config) for x in held]
        self.streamed = [Ring(x, config.step, config.stages, config) for x in streamed]
        # The next tile, which is guarded by the first held ring's barriers.
        self.next_tile = named("next_tile", T.alloc_shared([FIELDS], "int32"))
        self.staging = None
        if config.staged:
            shape = [config.rows, held[0].shape[2]]
            self.staging = named("staging", T.alloc_shared(shape, held[0].dtype))

    @method
    def run(self, consume: Callable[[Work], None]) -> None:
        """`consume` must release the held rings, and wait for and release each step."""
        config, thread = self.config, T.get_thread_binding()
        T.annotate_min_blocks_per_sm(config.blocks)
        if config.staged:
            T.annotate_layout({self.staging: make_swizzled_layout(self.staging)})
        if thread >= config.consumers:
            T.dec_max_nreg(PRODUCER_REGISTERS)
            if thread < config.consumers + WARP:
                self._produce()
        else:
            T.inc_max_nreg(config.consumer_registers)
            self._consume(consume)

    def first_other_head(self, head: Any) -> Any:
        return T.truncdiv(head * self.other_heads, self.heads)

    @method
    def release_held(self, work: Work) -> None:
        for ring in self.held:
            ring.release(work.turn)

    @method
    def finish(self, product: Any, pending: int = 0) -> None:
        """Wait for `product`, and leave running the `pending` products started after it."""
        T.wait_wgmma(pending)
        registers = int(product.shape[0] * product.shape[1]) // self.config.consumers
        T.warpgroup_fence_operand(product, num_regs=registers)

    @method
    def mask(self, scores: Any, tile: WorkTile, step: Any, hidden: Any) -> None:
        rows, size = self.config.rows, self.config.step
        first = step * size
        low, high, missing = (
            in_register(x - first) for x in (tile.low, tile.high, tile.other_missing)
        )
        if low > 1 - rows or high < size - 1 or missing > 0:
            for r, c in T.Parallel(rows, size):
                is_visible = T.And(c >= T.max(r + low, missing), c <= r + high)
                scores[r, c] = T.if_then_else(is_visible, scores[r, c], hidden)

    @method
    def store(self, result: Any, tile: WorkTile, tensor: Any) -> None:
        """Store the tile's rows. A warp stages only its own rows, so it waits for no other warp."""
        rows, channels = self.config.rows, int(tensor.shape[2])
        if self.staging is None:
            for r, c in T.Parallel(rows, channels):
                if r >= tile.missing:
                    tensor[T.cast(tile.row + r, "int64"), tile.head, c] = result[r, c]
        else:
            T.sync_warp()
            T.copy(result, self.staging)
            T.sync_warp()
            thread, lanes = T.get_thread_binding(), channels // _VECTOR
            at_once = WARP // lanes
            first = thread // WARP * _WARP_ROWS + thread % WARP // lanes
            row, column = in_register(T.cast(tile.row + first, "int64")), thread % lanes * _VECTOR
            for turn in T.unroll(_WARP_ROWS // at_once):
                if first + turn * at_once >= tile.missing:
                    for i in T.vectorized(_VECTOR):
                        value = self.staging[first + turn * at_once, column + i]
                        tensor[row + turn * at_once, tile.head, column + i] = value

    @method
    def _produce(self) -> None:
        lane = T.get_thread_binding() % WARP
        taken, use = T.alloc_var("int32"), T.alloc_var("int32")
        tiles, repeats = self.plan[0, COUNT], self._repeats()
        use = 0
        for turn in T.serial(tiles * self.heads + 1):
            taken = 0
            if lane == 0:
                taken = T.atomic_add(self.plan[0, TAKEN], 1, return_prev=True)
            taken = T.shfl_sync(taken, 0)
            if taken >= tiles * self.heads:
                self._publish(turn, T.int32(-1))
                T.barrier_arrive(self.held[0].full[0])
                break

            band = in_register(T.truncdiv(taken, _TILES_PER_HEAD * self.heads) * _TILES_PER_HEAD)
            within, width = (
                in_register(taken - band * self.heads),
                in_register(T.min(tiles - band, _TILES_PER_HEAD)),
            )
            head = in_register(T.truncdiv(within, width))
            field = T.alloc_var("int32")
            field = self.plan[1 + band + within - head * width, lane % FIELDS]
            field = T.if_then_else(lane == WorkTile._fields.index("head"), head, field)
            tile = WorkTile(*[in_register(T.shfl_sync(field, i)) for i in range(FIELDS)])

            self._publish(turn, field)
            for ring in self.held:
                ring.wait_until_free(turn)
                ring.load(turn, tile.row, tile.missing, head)
            first_head = in_register(self.first_other_head(head))
            for other_head in T.serial(first_head, first_head + repeats):
                for step in T.serial(tile.steps):
                    row = tile.other_row + step * self.config.step
                    missing = T.if_then_else(step == 0, tile.other_missing, 0)
                    for ring in self.streamed:
                        ring.wait_until_free(use)
                        ring.load(use, row, missing, other_head)
                    use += 1

    @method
    def _publish(self, turn: Any, field: Any) -> None:
        """Send the consumers their next tile, a field from each lane. A head of -1 stops them."""
        lane = T.get_thread_binding() % WARP
        self.held[0].wait_until_free(turn)
        if lane < FIELDS:
            self.next_tile[lane] = field
        T.sync_warp()

    @method
    def _consume(self, consume: Callable[[Work], None]) -> None:
        start, repeats = T.alloc_var("int32"), self._repeats()
        start = 0
        for turn in T.serial(2**31 - 1):
            self.held[0].wait(turn)
            tile = WorkTile(*[in_register(self.next_tile[i]) for i in range(FIELDS)])
            if tile.head < 0:
                break
            for ring in self.held[1:]:
                ring.wait(turn)
            steps = T.max(tile.steps, 0) * repeats
            consume(Work(tile, turn, start, steps))
            start += steps

    def _repeats(self) -> Any:
        return in_register(T.max(T.truncdiv(self.other_heads, self.heads), 1))
