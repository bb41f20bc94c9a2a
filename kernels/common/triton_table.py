"""Reading the table inside a Triton kernel, and spreading a batch over tiles without the host.

A sequence's *span* is the rows from its first to the next sequence's first, so it includes the
padding behind it. Sequence -1 is an empty one, whose span is the rows before the first sequence.
"""

import triton
import triton.language as tl

from c128_inductor.kernels.common.table import Sequences

_COLUMNS = tl.constexpr(len(Sequences._fields))
QUERY_ROW, LENGTH, POSITION, KEY_ROW, ENTRY_ROW = map(tl.constexpr, range(len(Sequences._fields)))

_PROBES = tl.constexpr(32)  # one for each thread of a warp, so a round of a search takes one load


def tile_count(rows: int, sequences: int, size: int, token_rows: int = 1) -> int:
    """How many tiles `find_tile` numbers. At most one in each span is empty."""
    return rows * token_rows // size + sequences + 1


@triton.jit
def cell(table: tl.tensor, sequence: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """One element of the table. It is returned as int64, since rows become addresses."""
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
    TOKEN_ROWS: tl.constexpr = 1,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence of `tile`, the tile's first row within it, and the tokens in its span.

    A token takes TOKEN_ROWS rows of a tile, such as one for each head, and each span is cut into
    tiles of SIZE rows. Sequence s starts at tile `first token * TOKEN_ROWS // SIZE + s + 1`, which
    leaves room for the sequence before it without a prefix sum. A spare tile starts past its span.
    """
    sequence = _search(table, sequences, tile, COLUMN, SIZE, TOKEN_ROWS, 1)
    first = cell(table, sequence, COLUMN)
    following = cell(table, tl.minimum(sequence + 1, sequences - 1), COLUMN)
    span = tl.minimum(tl.where(sequence + 1 < sequences, following, rows), rows) - first
    return sequence, (tile - (first * TOKEN_ROWS // SIZE + sequence + 1)) * SIZE, span


@triton.jit
def _search(
    table: tl.tensor,
    sequences: tl.tensor,
    tile: tl.tensor,
    COLUMN: tl.constexpr,
    SIZE: tl.constexpr,
    TOKEN_ROWS: tl.constexpr,
    SPARES: tl.constexpr,
) -> tl.tensor:
    """The last sequence that starts at or before `tile`, with SPARES more tiles for each."""
    sequence, candidates = tl.full([], -1, tl.int32), sequences + 1
    while candidates > 1:
        step = tl.cdiv(candidates, _PROBES)
        probes = tl.minimum(sequence + step * tl.arange(0, _PROBES), sequences - 1)
        firsts = cell(table, probes, COLUMN) * TOKEN_ROWS // SIZE + (probes + 1) * SPARES
        sequence = tl.max(tl.where(firsts <= tile, probes, sequence))
        candidates = step
    return sequence
