"""Reading the table inside a Triton kernel, and spreading a batch over tiles without the host.

A sequence's *span* is the rows from its first to the next sequence's first, so it includes the
padding behind it. Sequence -1 is an empty one, whose span is the rows before the first sequence.
"""

import triton
import triton.language as tl

from c128_inductor.kernels.common.table import Sequences

_COLUMNS = tl.constexpr(len(Sequences._fields))
QUERY_ROW, LENGTH, POSITION, KEY_ROW, ENTRY_ROW = map(tl.constexpr, range(len(Sequences._fields)))

_PROBES = tl.constexpr(32)  # a warp's worth: each round of a search waits for one load


def tile_count(rows: int, sequences: int, size: int, places: int = 1) -> int:
    """The tiles that `find_tile` numbers. At most one for each span is empty."""
    return rows * places // size + sequences + 1


@triton.jit
def cell(table: tl.tensor, sequence: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """In int64, since rows become addresses."""
    return tl.load(table + sequence.to(tl.int64) * _COLUMNS + COLUMN, sequence >= 0, 0).to(tl.int64)


@triton.jit
def owner(
    table: tl.tensor, sequences: tl.tensor, row: tl.tensor, COLUMN: tl.constexpr
) -> tl.tensor:
    """The last sequence whose COLUMN is at or before `row`."""
    return _search(table, sequences, row, COLUMN, 1, 1, 0)


@triton.jit
def find_tile(
    table: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    COLUMN: tl.constexpr,
    SIZE: tl.constexpr,
    PLACES: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's sequence, its first place within the span, and the rows of the span.

    Each of the `rows` rows has PLACES places, such as its heads, and each span is cut into tiles of
    SIZE places. Sequence s starts at tile `first row * PLACES // SIZE + s + 1`, which leaves room
    for the one before it and takes no sum over the batch. A spare tile starts past its span.
    """
    sequence = _search(table, sequences, tile, COLUMN, SIZE, PLACES, 1)
    first = cell(table, sequence, COLUMN)
    following = cell(table, tl.minimum(sequence + 1, sequences - 1), COLUMN)
    span = tl.minimum(tl.where(sequence + 1 < sequences, following, rows), rows) - first
    return sequence, (tile - (first * PLACES // SIZE + sequence + 1)) * SIZE, span


@triton.jit
def _search(
    table: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    COLUMN: tl.constexpr,
    SIZE: tl.constexpr,
    PLACES: tl.constexpr,
    SPARES: tl.constexpr,
) -> tl.tensor:
    """The last sequence that starts at or before `tile`, with SPARES more tiles for each."""
    sequence, candidates = tl.full([], -1, tl.int32), sequences + 1
    while candidates > 1:
        step = tl.cdiv(candidates, _PROBES)
        probes = tl.minimum(sequence + step * tl.arange(0, _PROBES), sequences - 1)
        firsts = cell(table, probes, COLUMN) * PLACES // SIZE + (probes + 1) * SPARES
        sequence = tl.max(tl.where(firsts <= tile, probes, sequence))
        candidates = step
    return sequence
