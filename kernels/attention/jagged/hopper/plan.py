"""Cuts a batch into tiles, and turns the mask into a band of diagonals for each tile.

A tile *holds* rows of one side, queries or keys, and *streams* the rows of the other side that they
meet, a step at a time. Both are counted back from their end, so only a first tile or a first step
is partial, and its missing rows come before the sequence's own.
"""

from typing import Any, NamedTuple

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.tiling import FIELDS, WorkTile
from c128_inductor.kernels.common.table import Sequences

_THREADS = 1024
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


@T.macro
def in_register(value: Any) -> Any:
    """Compute `value` once. TileLang would copy a plain expression into each of its uses."""
    variable = T.alloc_var(value.dtype)
    variable = value
    return variable


@T.macro
def plan_tiles(plan: Any, side: Side, window: Any, size: int, step: int) -> None:
    """A sequence's tiles lie together, the heaviest first. A `window` of 0 means no mask."""
    sequences = side.table.shape[0]
    with T.Kernel(1, threads=_THREADS):
        thread = T.get_thread_binding()
        count = T.alloc_shared([1], "int32")
        if thread == 0:
            count[0] = 0
        T.sync_threads()
        for turn in T.serial(T.ceildiv(sequences + 1, _THREADS)):
            sequence = in_register(turn * _THREADS + thread)
            if sequence < sequences:
                _plan_sequence(plan, count, side, sequence, window, size, step)
            if sequence <= sequences:
                _plan_padding_before(plan, count, side, sequence, size)
        T.sync_threads()
        if thread == 0:
            plan[0, COUNT] = count[0]
            plan[0, TAKEN] = 0


@T.macro
def _plan_sequence(
    plan: Any, count: Any, side: Side, sequence: Any, window: Any, size: int, step: int
) -> None:
    # In int64, since a window may be as long as int32 allows.
    row, length, position = _extent(side.table, sequence)
    other_row, other_length, other_position = _extent(side.other_table, sequence)
    diagonal, reach = position - other_position, T.cast(window, "int64") - 1
    band = (diagonal, diagonal + reach) if side.is_keys else (diagonal - reach, diagonal)
    low = in_register(T.if_then_else(window > 0, T.max(band[0], -length - size), -length - size))
    high = in_register(
        T.if_then_else(window > 0, T.min(band[1], other_length + size), other_length + size)
    )

    slot, tiles = _reserve(count, side, length, size)
    for number in T.serial(tiles):
        first = in_register(length - size * (tiles - number if side.is_keys else number + 1))
        end = in_register(T.min(first + size + high, other_length))
        steps = in_register(T.ceildiv(T.max(end - T.max(T.max(first, 0) + low, 0), 0), step))
        begin = in_register(end - steps * step)
        held = row + first, T.max(-first, 0)
        streamed = other_row + begin, T.max(-begin, 0), steps
        diagonals = first + low - begin, first + high - begin
        places = sequence, position + first, other_position + begin
        _write(plan, slot + number, WorkTile(*held, *streamed, *diagonals, 0, *places))


@T.macro
def _plan_padding_before(plan: Any, count: Any, side: Side, sequence: Any, size: int) -> None:
    table = side.table
    start = in_register(
        T.if_then_else(sequence > 0, table[sequence - 1, _ROW] + table[sequence - 1, _LENGTH], 0)
    )
    end = in_register(T.if_then_else(sequence < table.shape[0], table[sequence, _ROW], side.rows))
    slot, tiles = _reserve(count, side, end - start, size)
    for number in T.serial(tiles):
        row = end - size * (number + 1)
        _write(plan, slot + number, WorkTile(row, T.max(start - row, 0), 0, 0, PADDING, 0, 0, 0))


@T.macro
def _reserve(count: Any, side: Side, length: Any, size: int) -> tuple[Any, Any]:
    """Reserve rows of the plan for a run of `length` rows. Returns the first, and their count."""
    served = T.And(length >= side.lengths[0], length <= side.lengths[-1])
    tiles = in_register(T.cast(T.if_then_else(served, (length - 1) // size + 1, 0), "int32"))
    earlier = T.atomic_add(count[0], tiles, return_prev=True)
    return earlier + 1, tiles


@T.macro
def _write(plan: Any, slot: Any, tile: WorkTile) -> None:
    record = T.alloc_local([FIELDS], "int32")
    for field, value in enumerate(tile):
        record[field] = T.cast(value, "int32")
    for field in T.vectorized(FIELDS):
        plan[slot, field] = record[field]


def _extent(table: Any, sequence: Any) -> list[Any]:
    return [
        in_register(T.cast(table[sequence, column], "int64"))
        for column in (_ROW, _LENGTH, _POSITION)
    ]
