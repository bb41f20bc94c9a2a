"""Reading the table inside a Triton kernel, and spreading a batch over tiles without the host.

A sequence's *span* is the rows from its first to the next sequence's first, so it includes the
padding behind it. Sequence -1 is an empty one, whose span is the rows before the first sequence.
"""

import triton
import triton.language as tl

from c128_inductor.kernels.table import Sequences

_COLUMNS = tl.constexpr(len(Sequences._fields))
QUERY_ROW, LENGTH, POSITION, KEY_ROW, ENTRY_ROW = map(tl.constexpr, range(len(Sequences._fields)))

_PROBES = tl.constexpr(32)  # a warp's worth: each round of a search waits for one load


def tile_count(rows: int, sequences: int, size: int, places: int = 1) -> int:
    """The tiles that `find_tile` numbers. At most one for each span is empty."""
    return rows * places // size + sequences + 1


@triton.jit
def cell(table: tl.tensor, sequence: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(table + sequence.to(tl.int64) * _COLUMNS + COLUMN, sequence >= 0, 0)


@triton.jit
def first_row(
    table: tl.tensor, sequence: tl.tensor, COLUMN: tl.constexpr, reach: tl.tensor
) -> tl.tensor:
    """Where a span starts, in int64: at COLUMN, less up to `reach` earlier tokens."""
    row = cell(table, sequence, COLUMN).to(tl.int64)
    if reach is not None:
        row -= tl.minimum(cell(table, sequence, POSITION), reach)
    return row


@triton.jit
def find_tile(
    table: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    COLUMN: tl.constexpr,
    SIZE: tl.constexpr,
    PLACES: tl.constexpr = 1,
    reach: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's sequence, its first place within the span, and the span's rows, both in int64.

    Each of the `rows` rows has PLACES places, such as its heads, and each span is cut into tiles of
    SIZE places. Sequence s starts at tile `first_row * PLACES // SIZE + s + 1`, which leaves room
    for the one before it and takes no sum over the batch. A spare tile starts past its span.
    """
    sequence, candidates = tl.full([], -1, tl.int32), sequences + 1
    while candidates > 1:
        step = tl.cdiv(candidates, _PROBES)
        probes = tl.minimum(sequence + step * tl.arange(0, _PROBES), sequences - 1)
        firsts = first_row(table, probes, COLUMN, reach) * PLACES // SIZE + probes + 1
        sequence = tl.max(tl.where(firsts <= tile, probes, sequence))
        candidates = step
    first = first_row(table, sequence, COLUMN, reach)
    following = first_row(table, tl.minimum(sequence + 1, sequences - 1), COLUMN, reach)
    span = tl.minimum(tl.where(sequence + 1 < sequences, following, rows), rows) - first
    return sequence, (tile - (first * PLACES // SIZE + sequence + 1)) * SIZE, span
