"""A tile of queries: where its rows lie, and the norm and rotation that prepare them.

The rows of a tile are consecutive (token, head) pairs of one sequence and one group, so any head
count fills it. Channels are padded at the front, so the rotary ones are always a block's last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Queries
from c128_inductor.kernels.attention.shared.flash.logits import Pairs
from c128_inductor.kernels.common.triton_table import LENGTH, POSITION, QUERY_ROW, cell, find_tile


class Sequence(NamedTuple):
    number: tl.tensor
    query_row: tl.tensor
    length: tl.tensor
    position: tl.tensor


class QueryTile(NamedTuple):
    """Each field has an element for each row of the tile."""

    index: tl.tensor  # of its token in the sequence
    token: tl.tensor  # its row of q
    head: tl.tensor
    lse_offset: tl.tensor  # its element of `lse`
    stored: tl.tensor  # whether this tile writes the row's results
    live: tl.tensor  # whether it also holds a token, and not padding


@triton.constexpr_function
def token_rows_of(heads: int, rows: int, listed: int) -> int:
    """How many tile rows a token takes. Tokens that list their own keys cannot share a tile."""
    return -(-heads // rows) * rows if listed else heads


@triton.jit
def sequence_at(queries: Queries, number: tl.tensor) -> Sequence:
    table = queries.table
    row, length = cell(table, number, QUERY_ROW), cell(table, number, LENGTH)
    return Sequence(number, row, length, cell(table, number, POSITION))


@triton.jit
def program_tile(
    queries: Queries,
    sequences: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
    LISTED: tl.constexpr,
) -> tuple[Sequence, tl.tensor, QueryTile]:
    """This program's sequence, group and tile. Late tokens see the most keys, so they go first."""
    TOKEN_ROWS: tl.constexpr = token_rows_of(queries.GROUP_HEADS, ROWS, LISTED)
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, group = program // queries.GROUPS, program % queries.GROUPS
    number, first, span = find_tile(
        queries.table, sequences, tokens, tile, QUERY_ROW, ROWS, TOKEN_ROWS
    )
    sequence = sequence_at(queries, number)
    return sequence, group, tile_at(queries, sequence, group, first, span, ROWS, TOKEN_ROWS)


@triton.jit
def tile_at(
    queries: Queries,
    sequence: Sequence,
    group: tl.tensor,
    first: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    TOKEN_ROWS: tl.constexpr,
) -> QueryTile:
    """The tile from a sequence's (token, head) row `first`, cut off after `span` tokens."""
    # Unsigned, so that dividing by a power of two is a shift.
    packed = (first.to(tl.uint64) % TOKEN_ROWS).to(tl.uint32) + tl.arange(0, ROWS).to(tl.uint32)
    earlier = (first.to(tl.uint64) // TOKEN_ROWS).to(tl.int32)
    later, group_head = (packed // TOKEN_ROWS).to(tl.int32), (packed % TOKEN_ROWS).to(tl.int32)
    stored = (later < span.to(tl.int32) - earlier) & (group_head < queries.GROUP_HEADS)
    live = stored & (later < sequence.length.to(tl.int32) - earlier)
    HEADS: tl.constexpr = queries.GROUPS * queries.GROUP_HEADS
    token, head = sequence.query_row + earlier, group * queries.GROUP_HEADS
    lse_offset = (token * HEADS + head) + (later * HEADS + group_head)
    return QueryTile(earlier + later, token + later, head + group_head, lse_offset, stored, live)


@triton.jit
def pairs_of(
    sequence: Sequence, tile: QueryTile, key_positions: tl.tensor, AXIS: tl.constexpr
) -> Pairs:
    """For a block that has the tile's rows along AXIS, and the keys along the other."""
    head = tl.expand_dims(tile.head, 1 - AXIS)
    position = tl.expand_dims(sequence.position + tile.index, 1 - AXIS)
    return Pairs(sequence.number, head, position, tl.expand_dims(key_positions, AXIS))


@triton.jit
def shifted(queries: Queries, tile: QueryTile, tokens: tl.tensor) -> QueryTile:
    lse_offset = tile.lse_offset + tokens * (queries.GROUPS * queries.GROUP_HEADS)
    return QueryTile(tile.index, tile.token + tokens, tile.head, lse_offset, tile.stored, tile.live)


@triton.jit
def row_pointers(
    x: Heads, rows: tl.tensor, head: tl.tensor, mask: tl.tensor, OF_TAIL: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to some rows of `x` and their mask, both `[rows, WIDTH]` or `[rows, TAIL_WIDTH]`."""
    WIDTH: tl.constexpr = x.TAIL_WIDTH if OF_TAIL else x.WIDTH
    SKIPPED: tl.constexpr = WIDTH - (x.TAIL if OF_TAIL else x.CHANNELS)
    SHIFT: tl.constexpr = SKIPPED - x.CHANNELS if OF_TAIL else SKIPPED
    columns = tl.arange(0, WIDTH)[None, :]
    starts = (rows * x.row_stride + head.to(tl.int64) * x.head_stride)[:, None]
    starts = tl.multiple_of(starts, [x.ALIGNMENT, x.ALIGNMENT])
    return x.data + starts + (columns - SHIFT), mask[:, None] & (columns >= SKIPPED)


@triton.jit
def load_tile(x: Heads, tile: QueryTile, OF_TAIL: tl.constexpr = False) -> tl.tensor:
    pointers, mask = row_pointers(x, tile.token, tile.head, tile.live, OF_TAIL)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_tile(x: Heads, tile: QueryTile, values: tl.tensor, OF_TAIL: tl.constexpr = False) -> None:
    """Store the tile's rows, with zeros for padding."""
    pointers, mask = row_pointers(x, tile.token, tile.head, tile.stored, OF_TAIL)
    tl.store(pointers, tl.where(tile.live[:, None], values, 0), mask)


@triton.jit
def inverse_rms(queries: Queries, q: tl.tensor) -> tl.tensor:
    mean_square = tl.sum(q * q, 1) / queries.CHANNELS
    return tl.rsqrt(mean_square + queries.norm_eps)[:, None]


@triton.jit
def prepared(queries: Queries, tile: QueryTile, q: tl.tensor) -> tl.tensor:
    """The normed and rotated queries, in their own dtype."""
    wide = q.to(tl.float32)
    if queries.norm_eps is not None:
        wide *= inverse_rms(queries, wide)
    return rotated(queries, tile, wide, 1).to(q.dtype)


@triton.jit
def rotated(queries: Queries, tile: QueryTile, x: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    if queries.cos is not None:
        # The channels are cut into chunks, of which the last holds every rotary pair.
        CHUNK: tl.constexpr = _power_of_two(queries.PAIRS)
        CHUNKS: tl.constexpr = queries.WIDTH // (2 * CHUNK)
        pair = tl.arange(0, CHUNK)[None, None, :] - (CHUNK - queries.PAIRS)
        angles = tile.token[:, None, None] * queries.PAIRS + pair
        mask = tile.live[:, None, None] & (pair >= 0)
        cos = tl.load(queries.cos + angles, mask, 1)
        sin = tl.load(queries.sin + angles, mask, 0) * DIRECTION

        a, b = tl.split(tl.reshape(x, [x.shape[0], CHUNKS, CHUNK, 2]))
        is_rotary = (tl.arange(0, CHUNKS)[None, :, None] == CHUNKS - 1) & (pair >= 0)
        a, b = tl.where(is_rotary, a * cos - b * sin, a), tl.where(is_rotary, a * sin + b * cos, b)
        # Not `tl.join`: the queries would get a layout for which Triton does not prefetch keys.
        is_a = tl.arange(0, 2)[None, None, None, :] == 0
        x = tl.reshape(tl.where(is_a, a[:, :, :, None], b[:, :, :, None]), x.shape)
    return x


@triton.constexpr_function
def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
