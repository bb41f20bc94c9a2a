"""What the attention kernels share: persistent blocks with a producer warp and consumers.

The producer takes the plan's next tile and loads its operands with the TMA. Each consumer
warpgroup multiplies 64 of the held rows. Every barrier is written out here, and TileLang adds none.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.macros import (
    address_of,
    call,
    in_register,
    method,
    named,
)
from c128_inductor.kernels.attention.jagged.hopper.plan import COUNT, TAKEN, Plan
from c128_inductor.kernels.attention.jagged.hopper.rings import InputRing, Ring
from c128_inductor.kernels.attention.jagged.tiling import (
    FIELDS,
    PRODUCER_REGISTERS,
    WARP,
    WorkTile,
)

LOG2_E = 1.4426950408889634
BY_ROWS = T.GemmWarpPolicy.FullRow  # warp w has rows 16w to 16w + 15 of every product

# This many tiles of one head run side by side, so that they find its streamed rows in L2. With
# more, a long tile of the last head would start late.
_TILES_PER_HEAD = 8

# A tile that adds parts of grad_q follows the previous one of its head, and should start about two
# steps after it. So short tiles take turns among heads, until this many steps of work lie between.
_STEPS_APART = 256

_STEPS = WorkTile._fields.index("steps")


def step_of(tile: WorkTile, count: Any) -> Any:
    """The step that a tile of keys takes after `count` others."""
    return tile.first_step - count + T.if_then_else(count > tile.first_step, tile.steps, 0)


def strides_of(name: str) -> list[Any]:
    """The symbolic strides of an input whose rows and heads may lie apart."""
    return [*(T.dynamic(f"{name}_{axis}_stride", "int64") for axis in ("row", "head")), 1]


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

    def __init__(self, plan: Plan, held: Sequence[Any], streamed: Sequence[Any]) -> None:
        config = plan.config
        self.plan, self.config, self.holds_keys = plan, config, plan.side.is_keys
        self.heads, self.other_heads = held[0].shape[1], streamed[0].shape[1]
        warps = config.consumers // WARP
        self.held = [InputRing(x, config.rows, 1, warps + config.parts) for x in held]
        self.streamed = [InputRing(x, config.step, config.stages, warps) for x in streamed]
        # The next tile, which is guarded by the first held ring's barriers.
        self.next_tile = named("next_tile", T.alloc_shared([FIELDS], "int32", scope="shared"))

    @method
    def run(
        self, consume: Callable[[Work], None], add_parts: Callable[[Work], None] | None = None
    ) -> None:
        """`consume` must release the held rings, and wait for and release each step. `add_parts`
        runs on a warp for each of the config's `parts`, and must release the held rings too."""
        config, thread = self.config, T.get_thread_binding()
        T.annotate_min_blocks_per_sm(config.blocks)
        if thread >= config.consumers:
            T.dec_max_nreg(PRODUCER_REGISTERS)
            if thread < config.consumers + WARP:
                self._produce()
            elif config.parts and thread < config.consumers + WARP * (1 + config.parts):
                self._consume(add_parts)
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
        if low > 1 - rows or missing > 0:
            for r, c in T.Parallel(rows, size):
                scores[r, c] = T.if_then_else(c >= T.max(r + low, missing), scores[r, c], hidden)
        # A missing held row spoils only its own results, unless a product sums over the held rows.
        absent = tile.missing if self.config.parts else 0
        if high < size - 1 or absent > 0:
            for r, c in T.Parallel(rows, size):
                last = T.if_then_else(r >= absent, r + high, -1)
                scores[r, c] = T.if_then_else(c <= last, scores[r, c], hidden)

    @method
    def store(self, result: Any, tile: WorkTile, tensor: Any) -> None:
        _, heads, channels = tensor.shape
        rows = tile.row, T.cast(heads, "int64") * channels, tile.missing
        call(f"store_fragment<{channels}>", result.data, address_of(tensor[0, tile.head, 0]), *rows)

    @method
    def _produce(self) -> None:
        lane = T.get_thread_binding() % WARP
        taken, use = T.alloc_var("int32"), T.alloc_var("int32")
        tiles, repeats = self.plan[0, COUNT], self.repeats()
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
            number, head = self._tile_and_head(band, within, width, repeats)
            field = T.alloc_var("int32")
            field = self.plan[1 + band + number, lane % FIELDS]
            field = T.if_then_else(lane == WorkTile._fields.index("head"), head, field)
            tile = WorkTile(*[in_register(T.shfl_sync(field, i)) for i in range(FIELDS)])

            self._publish(turn, field)
            for ring in self.held:
                ring.wait_until_free(turn)
                ring.load(turn, tile.row, tile.missing, head)
            first_head = in_register(self.first_other_head(head))
            for count in T.serial(tile.steps):
                step = in_register(step_of(tile, count)) if self.holds_keys else count
                row = tile.other_row + step * self.config.step
                missing = T.if_then_else(step == 0, tile.other_missing, 0)
                for other_head in T.serial(first_head, first_head + repeats):
                    for ring in self.streamed:
                        ring.wait_until_free(use)
                        ring.load(use, row, missing, other_head)
                    use += 1

    @method
    def _tile_and_head(self, band: Any, within: Any, width: Any, repeats: Any) -> tuple[Any, Any]:
        """Which of a band's tiles and heads is taken as number `within`."""
        together = 1
        if self.config.parts:
            steps = T.max(self.plan[1 + band, _STEPS] * repeats, 1)
            together = in_register(T.truncdiv(_STEPS_APART + steps - 1, steps))
        first_head = in_register(T.truncdiv(within, together * width) * together)
        heads = in_register(T.min(self.heads - first_head, together)) if self.config.parts else 1
        rest = in_register(within - first_head * width)
        number = in_register(T.truncdiv(rest, heads))
        return number, in_register(first_head + rest - number * heads)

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
        start, repeats = T.alloc_var("int32"), self.repeats()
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

    def repeats(self) -> Any:
        return in_register(T.max(T.truncdiv(self.other_heads, self.heads), 1))
