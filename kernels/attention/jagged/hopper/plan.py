"""Cuts a batch into tiles, and turns the mask into a band of diagonals for each tile.

A tile *holds* rows of one side, queries or keys, and *streams* the rows of the other side that they
meet, a step at a time. Both are counted back from their end, so only a first tile or a first step
is partial, and its missing rows come before the sequence's own.
"""

from typing import Any, NamedTuple

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.macros import in_register
from c128_inductor.kernels.attention.jagged.tiling import FIELDS, WARP, Config, WorkTile
from c128_inductor.kernels.common.table import Sequences

_THREADS = 1024
_PADDING_CLASS = 32  # after those of `_class_of`
_ROW, _LENGTH, _POSITION = map(Sequences._fields.index, ("query_row", "length", "position"))

ANY_LENGTH = range(1, 2**31)
PADDING = -1  # as a tile's `steps`
COUNT, TAKEN = range(2)  # in row 0 of a plan: how many tiles, and how many blocks have taken


class Side(NamedTuple):
    """The side that a kernel holds. The kernel serves only the sequences, and the runs of padding,
    whose row count is in `lengths`."""

    table: Any
    other_table: Any
    rows: Any
    is_keys: bool = False
    lengths: range = ANY_LENGTH


class Plan:
    """The tiles of one kernel, in part `number` of the columns of `tensor`."""

    def __init__(self, tensor: Any, side: Side, config: Config, number: int = 0) -> None:
        self.tensor, self.side, self.config, self.column = tensor, side, config, number * FIELDS

    def __getitem__(self, place: tuple[Any, Any]) -> Any:
        return self.tensor[place[0], self.column + place[1]]


class _Team(NamedTuple):
    """The threads that plan one sequence: one, or a warp."""

    slots: Any  # for each class of lengths, the next free row of the plan
    member: Any
    size: Any

    def turns(self, tiles: Any) -> Any:
        return T.truncdiv(tiles - self.member + self.size - 1, self.size)


@T.macro
def plan_tiles(plans: list[Plan], window: Any) -> None:
    """One launch, with a block for each plan. A `window` of 0 means no mask."""
    with T.Kernel(len(plans), threads=_THREADS) as block:
        counts, slots = (T.alloc_shared([_PADDING_CLASS + 1], "int32") for _ in range(2))
        for number, plan in enumerate(plans):
            if block == number:
                _fill(plan, window, counts, slots)


@T.macro
def _fill(plan: Plan, window: Any, counts: Any, slots: Any) -> None:
    """A sequence's tiles lie together, the heaviest first, and long sequences come before short
    ones."""
    sequences, thread = plan.side.table.shape[0], T.get_thread_binding()
    if thread <= _PADDING_CLASS:
        counts[thread] = 0
        slots[thread] = 1
    T.sync_threads()
    for turn in T.serial(T.ceildiv(sequences - thread, _THREADS)):
        length = _extent(plan.side.table, turn * _THREADS + thread)[1]
        T.atomic_add(counts[_class_of(length)], _tile_count(plan, length))
    T.sync_threads()
    if thread <= _PADDING_CLASS:
        for earlier in T.serial(thread):
            slots[thread] += counts[earlier]
    T.sync_threads()
    # A few sequences may be long, so they get a warp each.
    shift = in_register(T.if_then_else(sequences < _THREADS // WARP, WARP.bit_length() - 1, 0))
    team = _Team(slots, in_register(thread & (1 << shift) - 1), in_register(1 << shift))
    for turn in T.serial(T.ceildiv(sequences + 1, _THREADS)):
        sequence = in_register(turn * _THREADS + (thread >> shift))
        if sequence < sequences:
            _plan_sequence(plan, team, sequence, window)
        if sequence <= sequences:
            _plan_padding_before(plan, team, sequence)
    T.sync_threads()
    if thread == 0:
        plan.tensor[0, plan.column + COUNT] = slots[_PADDING_CLASS] - 1
        plan.tensor[0, plan.column + TAKEN] = 0


@T.macro
def is_padding(table: Any, row: Any) -> Any:
    """Whether no sequence has that row. It looks for the last sequence that starts by then."""
    low, high = T.alloc_var("int32"), T.alloc_var("int32")
    low = 0
    high = table.shape[0]
    while high - low > 1:
        middle = in_register((low + high) >> 1)
        if table[middle, _ROW] <= row:
            low = middle
        else:
            high = middle
    start = table[low, _ROW]
    return T.Or(row < start, row >= start + table[low, _LENGTH])


@T.macro
def _plan_sequence(plan: Plan, team: _Team, sequence: Any, window: Any) -> None:
    side, size, step = plan.side, plan.config.rows, plan.config.step
    # In int64, since a window may be as long as int32 allows.
    row, length, position = _extent(side.table, sequence)
    other_row, other_length, other_position = _extent(side.other_table, sequence)
    diagonal, reach = position - other_position, T.cast(window, "int64") - 1
    band = (diagonal, diagonal + reach) if side.is_keys else (diagonal - reach, diagonal)
    low = in_register(T.if_then_else(window > 0, T.max(band[0], -length - size), -length - size))
    high = in_register(
        T.if_then_else(window > 0, T.min(band[1], other_length + size), other_length + size)
    )

    slot, tiles = _reserve(team, _class_of(length), _tile_count(plan, length))
    for turn in T.serial(team.turns(tiles)):
        number = in_register(turn * team.size + team.member)
        first = in_register(length - size * (tiles - number if side.is_keys else number + 1))
        # All of a sequence's tiles of keys cut its queries into the same steps.
        reached = first + size + high
        unclipped = in_register(
            reached + (other_length - reached) % step if side.is_keys else reached
        )
        end = in_register(T.min(unclipped, other_length))
        steps = in_register(T.ceildiv(T.max(end - T.max(T.max(first, 0) + low, 0), 0), step))
        begin = in_register(end - steps * step)
        held = row + first, T.max(-first, 0)
        streamed = other_row + begin, T.max(-begin, 0), steps
        diagonals = first + low - begin, first + high - begin
        tile = WorkTile(*held, *streamed, *diagonals, 0, sequence, position + first)
        order = {}
        if side.is_keys:
            overlap = (T.min(unclipped - size, other_length) - begin) // step
            # Under a window, this brings neighbouring tiles to the same queries at the same time.
            period = T.cast(T.max(T.ceildiv(unclipped - first - low, step), 1), "int32")
            skipped = in_register(T.cast((end - other_length) // step, "int32") % period)
            order = {
                "overlap": T.if_then_else(number > 0, overlap, 0),
                "first_step": steps - 1 - T.if_then_else(skipped < steps, skipped, 0),
            }
        _write(plan, slot + number, tile._replace(other_position=other_position + begin, **order))


@T.macro
def _plan_padding_before(plan: Plan, team: _Team, sequence: Any) -> None:
    side, table, size = plan.side, plan.side.table, plan.config.rows
    start = in_register(
        T.if_then_else(sequence > 0, table[sequence - 1, _ROW] + table[sequence - 1, _LENGTH], 0)
    )
    end = in_register(T.if_then_else(sequence < table.shape[0], table[sequence, _ROW], side.rows))
    slot, tiles = _reserve(team, _PADDING_CLASS, _tile_count(plan, end - start))
    for turn in T.serial(team.turns(tiles)):
        number = in_register(turn * team.size + team.member)
        row = end - size * (number + 1)
        _write(plan, slot + number, WorkTile(row, T.max(start - row, 0), 0, 0, PADDING, 0, 0, 0))


def _class_of(length: Any) -> Any:
    """Lower for a length with more bits. The shortest stay mixed, which evens out their loads."""
    return T.clz(T.cast(T.max(length, 64), "int32"))


def _tile_count(plan: Plan, length: Any) -> Any:
    side, size = plan.side, plan.config.rows
    served = length >= side.lengths[0]
    if side.lengths.stop != ANY_LENGTH.stop:
        served = T.And(served, length < side.lengths.stop)
    return T.cast(T.if_then_else(served, (length - 1) // size + 1, 0), "int32")


@T.macro
def _reserve(team: _Team, length_class: Any, count: Any) -> tuple[Any, Any]:
    """Reserve rows of the plan. Returns the first, and their count."""
    first, tiles = T.alloc_var("int32"), in_register(count)
    if team.member == 0:
        first = T.atomic_add(team.slots[length_class], tiles, return_prev=True)
    if team.size == WARP:
        first = T.shfl_sync(first, 0)
    return first, tiles


@T.macro
def _write(plan: Plan, slot: Any, tile: WorkTile) -> None:
    record = T.alloc_local([FIELDS], "int32")
    for field, value in enumerate(tile):
        record[field] = T.cast(value, "int32")
    for field in T.vectorized(FIELDS):
        plan.tensor[slot, plan.column + field] = record[field]


def _extent(table: Any, sequence: Any) -> list[Any]:
    return [
        in_register(T.cast(table[sequence, column], "int64"))
        for column in (_ROW, _LENGTH, _POSITION)
    ]
