"""The backward by tiles of keys: each passes over the queries that see it.

A tile is consecutive rows of the keys, whichever sequences they belong to. It takes those
sequences in turn, and adds to each one's own rows. So a NaN stays in its sequence, sequences may
share keys, and no atomics are needed. Blocks are `[keys, rows]` here.
"""

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.grad_queries import (
    Prepared,
    Stored,
    load_prepared,
)
from c128_inductor.kernels.attention.shared.flash.inputs import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.keys import (
    LOG2_E,
    Extent,
    extent_of,
    product,
    read_rows,
)
from c128_inductor.kernels.attention.shared.flash.queries import (
    Sequence,
    cells,
    places_of,
    sequence_at,
    tile_at,
)
from c128_inductor.kernels.common.triton_table import LENGTH, QUERY_ROW, cell, owner

_SCANNED = tl.constexpr(128)  # sequences at a time
_COMPARED = tl.constexpr(256)  # of a token's indices at a time


@triton.jit(do_not_specialize=["sequences", "key_rows"])
def grad_keys(
    queries: Queries,
    keys: Keys,
    stored: Stored,
    sums: Rows,
    sequences: tl.tensor,
    key_rows: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`sums` starts at zero. The grid's second axis deals out the tiles of queries, and each of
    those splits has `key_rows` rows of `sums`."""
    group = tl.program_id(0) % queries.GROUPS
    start = (tl.program_id(0) // queries.GROUPS).to(tl.int64) * KEYS
    rows = start + tl.arange(0, KEYS) + tl.program_id(1).to(tl.int64) * key_rows

    # Sequences that share their keys have the same first row.
    first_row = cell(keys.table, owner(keys.table, sequences, start, keys.COLUMN), keys.COLUMN)
    number = owner(keys.table, sequences, first_row - 1, keys.COLUMN) + 1
    last = owner(keys.table, sequences, start + (KEYS - 1) + keys.reach, keys.COLUMN)
    number = _next_reader(keys, number, last, start, start + KEYS)
    while number <= last:
        extent = extent_of(keys, number)
        first = start - extent.row
        counted = first + tl.arange(0, KEYS)
        own = (counted >= 0) & (counted < extent.size)
        k, v = read_rows(queries, keys.storage, extent, group, counted, own)
        sequence = sequence_at(queries, number)
        grad_k, grad_v = _sum(queries, keys, stored, sequence, group, extent, first, k, v, ROWS)
        _add(queries, sums.k, rows, group, own, grad_k)
        if sums.v is not None:
            _add(queries, sums.v, rows, group, own, grad_v)
        tl.debug_barrier()  # the next sequence may add to the same rows
        number = _next_reader(keys, number + 1, last, start, start + KEYS)


@triton.jit
def _next_reader(
    keys: Keys, number: tl.tensor, last: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """The first sequence from `number` to `last` with a key among these rows, or `last + 1`."""
    found = last + 1
    while (number <= last) & (found > last):
        numbers = tl.minimum(number + tl.arange(0, _SCANNED), last)
        extent = extent_of(keys, numbers)
        meets = tl.maximum(extent.row, start) < tl.minimum(extent.row + extent.size, stop)
        found = tl.min(tl.where(meets & (cell(keys.table, numbers, LENGTH) > 0), numbers, found))
        number += _SCANNED
    return found


@triton.jit
def _sum(
    queries: Queries,
    keys: Keys,
    stored: Stored,
    sequence: Sequence,
    group: tl.tensor,
    extent: Extent,
    first: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The gradients that one sequence gives the keys from its `first`."""
    PLACES: tl.constexpr = places_of(queries.GROUP_HEADS, ROWS, keys.LISTED)
    counted = first + tl.arange(0, k.shape[0])
    # Key j is seen by the tokens from `opens[j]` to `closes[j]`.
    opens = tl.zeros_like(counted)
    closes = opens + sequence.length
    if keys.CAUSAL:
        opens = (extent.number + counted + 1) * keys.RATIO - 1 - sequence.position
        closes = opens + tl.cast(keys.window, tl.int64) * keys.RATIO
    opens = tl.minimum(tl.maximum(opens, 0), sequence.length).to(tl.int32)
    closes = tl.minimum(tl.maximum(closes, 0), sequence.length).to(tl.int32)
    all_start, all_stop = tl.max(opens).to(tl.int64) * PLACES, tl.min(closes).to(tl.int64) * PLACES

    # Tiles and their splits are counted from the sequence's start, so that the order of a key's sum
    # does not depend on where its sequence lies in the batch.
    splits = tl.num_programs(1)
    start = tl.min(opens).to(tl.int64) * PLACES // ROWS
    start += (tl.program_id(1) + splits - start % splits) % splits
    steps = tl.cdiv(tl.cdiv(tl.max(closes).to(tl.int64) * PLACES, ROWS) - start, splits)

    grad_k, grad_v = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for step in range(steps.to(tl.int32)):
        place = (start + step * splits) * ROWS
        tile = tile_at(queries, sequence, group, place, sequence.length, ROWS, PLACES)
        rows = load_prepared(queries, stored, tile)
        logits = _logits(queries, rows, k)
        if (place < all_start) | (place + ROWS > all_stop):
            index = tile.index[None, :]
            seen = (opens[:, None] <= index) & (index < closes[:, None])
            logits = tl.where(seen, logits, float("-inf"))
        if keys.indices is not None:
            listed = _is_listed(keys, sequence.query_row + place // PLACES, counted)
            logits = tl.where(listed[:, None], logits, float("-inf"))
        grad_k, grad_v = _step(queries, keys.storage, rows, logits, v, grad_k, grad_v)
    return grad_k, grad_v


@triton.jit
def _is_listed(keys: Keys, token: tl.tensor, counted: tl.tensor) -> tl.tensor:
    matches = tl.zeros([counted.shape[0], _COMPARED], tl.int1)
    for first in tl.static_range(0, keys.LISTED, _COMPARED):
        column = first + tl.arange(0, _COMPARED)
        listed = tl.load(keys.indices + token * keys.LISTED + column, column < keys.LISTED, -1)
        matches |= listed[None, :] == counted.to(listed.dtype)[:, None]
    return tl.max(matches.to(tl.int32), 1) > 0


@triton.jit
def _logits(queries: Queries, rows: Prepared, k: tl.tensor) -> tl.tensor:
    """The logarithms of the weights, in base 2."""
    return product(k, tl.trans(rows.query), None) * (queries.scale * LOG2_E) - rows.lse[None, :]


@triton.jit
def _step(
    queries: Queries,
    storage: Rows,
    rows: Prepared,
    logits: tl.tensor,
    v: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    weights = tl.exp2(logits)
    grad_weights = product(v, tl.trans(rows.grad_mix), None)
    grad_dots = weights * (grad_weights - rows.shift[None, :]) * queries.scale
    grad_k = product(grad_dots, rows.query, grad_k)
    if storage.v is None:
        grad_k = product(weights, rows.grad_mix, grad_k)
    else:
        grad_v = product(weights, rows.grad_mix, grad_v)
    return grad_k, grad_v


@triton.jit
def _add(
    queries: Queries, x: Heads, rows: tl.tensor, group: tl.tensor, own: tl.tensor, grad: tl.tensor
) -> None:
    pointers, mask = cells(queries, x, rows, group, own)
    tl.store(pointers, tl.load(pointers, mask, 0).to(tl.float32) + grad, mask)


@triton.jit(do_not_specialize=["sequences"])
def scatter_listed(
    queries: Queries,
    keys: Keys,
    stored: Stored,
    sums: Heads,
    sequences: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`grad_keys` for listed keys, with work in proportion to the lists. A program takes some of
    one token's keys, sums over the heads, and adds the result atomically."""
    STEPS: tl.constexpr = (keys.LISTED + KEYS - 1) // KEYS
    token, group = (tl.program_id(0) // STEPS).to(tl.int64), tl.full([], 0, tl.int32)
    sequence = sequence_at(queries, owner(queries.table, sequences, token, QUERY_ROW))
    index = token - sequence.query_row
    column = tl.program_id(0) % STEPS * KEYS + tl.arange(0, KEYS)
    listing = (column < keys.LISTED) & (index < sequence.length)
    counted = tl.load(keys.indices + token * keys.LISTED + column, listing, -1)
    seen = (counted >= 0) & (counted < (sequence.position + index + 1) // keys.RATIO)
    if tl.max(seen.to(tl.int32)) > 0:
        extent = extent_of(keys, sequence.number)
        k, v = read_rows(queries, keys.storage, extent, group, counted, seen)
        grad = tl.zeros(k.shape, tl.float32)
        for head in range(0, queries.GROUP_HEADS, ROWS):
            place = index * queries.GROUP_HEADS + head
            tile = tile_at(queries, sequence, group, place, index + 1, ROWS, queries.GROUP_HEADS)
            rows = load_prepared(queries, stored, tile)
            grad, _ = _step(queries, keys.storage, rows, _logits(queries, rows, k), v, grad, grad)
        pointers, mask = cells(queries, sums, extent.row + counted, group, seen)
        tl.atomic_add(pointers, grad, mask, sem="relaxed")


@triton.jit(do_not_specialize=["size", "splits"])
def add_splits(
    parts: tl.tensor, total: tl.tensor, size: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """In order. That of `torch.sum` depends on the size, which differs among a batch's forms."""
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    so_far = tl.zeros([BLOCK], tl.float32)
    for split in tl.range(splits, num_stages=4):
        so_far += tl.load(parts + split * size.to(tl.int64) + element, element < size, 0)
    tl.store(total + element, so_far, element < size)
