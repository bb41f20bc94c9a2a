"""The backward by tiles of keys: each passes over the queries that see it.

A tile is consecutive rows of the keys, whichever sequences they belong to. It takes those
sequences in turn, and adds to each one's own rows. So a NaN stays in its sequence, sequences may
share keys, and no atomics are needed. Blocks are `[keys, rows]` here.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.grad_queries import (
    PreparedTensors,
    PreparedTile,
    load_prepared,
)
from c128_inductor.kernels.attention.shared.flash.keys import (
    Extent,
    dot,
    extent_of,
    read_rows,
    read_tails,
)
from c128_inductor.kernels.attention.shared.flash.logits import Pairs, logits_of, modded_gradients
from c128_inductor.kernels.attention.shared.flash.queries import (
    Sequence,
    pairs_of,
    row_pointers,
    sequence_at,
    tile_at,
    token_rows_of,
)
from c128_inductor.kernels.common.triton_table import LENGTH, QUERY_ROW, cell, owner

_SCANNED = tl.constexpr(128)  # sequences that `_next_sequence` checks at a time
_COMPARED = tl.constexpr(256)  # indices that `_is_listed` compares at a time


class Gradients(NamedTuple):
    """Of a tile of keys. The compiler drops those that a call does not have."""

    k: tl.tensor
    v: tl.tensor
    tail: tl.tensor


@triton.jit(do_not_specialize=["sequences", "key_rows"])
def grad_keys(
    queries: Queries,
    keys: Keys,
    stored: PreparedTensors,
    sums: Rows,
    sequences: tl.tensor,
    key_rows: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """`sums` starts at zero. The grid's second axis divides the tiles of queries, and each of
    those splits has `key_rows` rows of `sums`."""
    group = tl.program_id(0) % queries.GROUPS
    start = (tl.program_id(0) // queries.GROUPS).to(tl.int64) * KEYS
    rows = start + tl.arange(0, KEYS) + tl.program_id(1).to(tl.int64) * key_rows

    # Sequences that share their keys have the same first row.
    first_row = cell(keys.table, owner(keys.table, sequences, start, keys.COLUMN), keys.COLUMN)
    number = owner(keys.table, sequences, first_row - 1, keys.COLUMN) + 1
    last = owner(keys.table, sequences, start + (KEYS - 1) + keys.reach, keys.COLUMN)
    number = _next_sequence(keys, number, last, start, start + KEYS)
    while number <= last:
        extent = extent_of(keys, number)
        first = start - extent.row
        key_index = first + tl.arange(0, KEYS)
        own = (key_index >= 0) & (key_index < extent.size)
        k, v = read_rows(queries, keys.storage, extent, group, key_index, own)
        sequence = sequence_at(queries, number)
        k_tail = read_tails(keys.storage, extent, group, key_index, own) if sums.k.TAIL > 0 else k
        grad_k, grad_v, grad_tail = _sequence_gradients(
            queries, keys, stored, sequence, group, extent, first, k, v, k_tail, ROWS
        )
        _add(sums.k, rows, group, own, grad_k, False)
        if sums.v is not None:
            _add(sums.v, rows, group, own, grad_v, False)
        if sums.k.TAIL > 0:
            _add(sums.k, rows, group, own, grad_tail, True)
        tl.debug_barrier()  # the next sequence may add to the same rows
        number = _next_sequence(keys, number + 1, last, start, start + KEYS)


@triton.jit
def _next_sequence(
    keys: Keys, number: tl.tensor, last: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    """The first sequence from `number` to `last` with a key among these rows, or `last + 1`."""
    found = last + 1
    while (number <= last) & (found > last):
        numbers = tl.minimum(number + tl.arange(0, _SCANNED), last)
        extent = extent_of(keys, numbers)
        overlaps = tl.maximum(extent.row, start) < tl.minimum(extent.row + extent.size, stop)
        found = tl.min(tl.where(overlaps & (cell(keys.table, numbers, LENGTH) > 0), numbers, found))
        number += _SCANNED
    return found


@triton.jit
def _sequence_gradients(
    queries: Queries,
    keys: Keys,
    stored: PreparedTensors,
    sequence: Sequence,
    group: tl.tensor,
    extent: Extent,
    first: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_tail: tl.tensor,
    ROWS: tl.constexpr,
) -> Gradients:
    """The gradients that one sequence gives the keys from its `first`."""
    TOKEN_ROWS: tl.constexpr = token_rows_of(queries.GROUP_HEADS, ROWS, keys.LISTED)
    key_index = first + tl.arange(0, k.shape[0])
    # Key j is seen by the tokens from `first_token[j]` to `end_token[j]`.
    first_token = tl.zeros_like(key_index)
    end_token = first_token + sequence.length
    if keys.CAUSAL:
        first_token = (extent.number + key_index + 1) * keys.RATIO - 1 - sequence.position
        end_token = first_token + tl.cast(keys.window, tl.int64) * keys.RATIO
    first_token = tl.minimum(tl.maximum(first_token, 0), sequence.length).to(tl.int32)
    end_token = tl.minimum(tl.maximum(end_token, 0), sequence.length).to(tl.int32)
    all_start = tl.max(first_token).to(tl.int64) * TOKEN_ROWS  # these rows see all the keys
    all_stop = tl.min(end_token).to(tl.int64) * TOKEN_ROWS

    # Tiles and their splits are counted from the sequence's start, so that the order of a key's sum
    # does not depend on where its sequence lies in the batch.
    splits = tl.num_programs(1)
    start = tl.min(first_token).to(tl.int64) * TOKEN_ROWS // ROWS
    start += (tl.program_id(1) + splits - start % splits) % splits
    steps = tl.cdiv(tl.cdiv(tl.max(end_token).to(tl.int64) * TOKEN_ROWS, ROWS) - start, splits)

    grads = _zeros(keys.storage, k, v)
    for step in range(steps.to(tl.int32)):
        packed_row = (start + step * splits) * ROWS
        tile = tile_at(queries, sequence, group, packed_row, sequence.length, ROWS, TOKEN_ROWS)
        rows = load_prepared(queries, stored, tile)
        scores = _scores(queries, keys.storage, k, k_tail, rows)
        if (packed_row < all_start) | (packed_row + ROWS > all_stop):
            index = tile.index[None, :]
            seen = (first_token[:, None] <= index) & (index < end_token[:, None])
            scores = tl.where(seen, scores, float("-inf"))
        if keys.indices is not None:
            listed = _is_listed(keys, sequence.query_row + packed_row // TOKEN_ROWS, key_index)
            scores = tl.where(listed[:, None], scores, float("-inf"))
        pairs = pairs_of(sequence, tile, extent.number + key_index, 1)
        grads = _step(queries, keys.storage, rows, scores, pairs, v, grads)
    return grads


@triton.jit
def _zeros(storage: Rows, k: tl.tensor, v: tl.tensor) -> Gradients:
    grad_tail = tl.zeros([k.shape[0], storage.k.TAIL_WIDTH], tl.float32)
    return Gradients(tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32), grad_tail)


@triton.jit
def _is_listed(keys: Keys, token: tl.tensor, key_index: tl.tensor) -> tl.tensor:
    matches = tl.zeros([key_index.shape[0], _COMPARED], tl.int1)
    for first in tl.static_range(0, keys.LISTED, _COMPARED):
        column = first + tl.arange(0, _COMPARED)
        listed = tl.load(keys.indices + token * keys.LISTED + column, column < keys.LISTED, -1)
        matches |= listed[None, :] == key_index.to(listed.dtype)[:, None]
    return tl.max(matches.to(tl.int32), 1) > 0


@triton.jit
def _scores(
    queries: Queries, storage: Rows, k: tl.tensor, k_tail: tl.tensor, rows: PreparedTile
) -> tl.tensor:
    """What `_step` takes, with -inf for a hidden pair: the dot products if there are mods, and else
    the base-2 logarithms of the weights."""
    scores = dot(k, tl.trans(rows.query), None)
    if storage.k.TAIL > 0:
        scores = dot(k_tail, tl.trans(rows.query_tail), scores)
    if not queries.logits.HAS_MODS:
        scores = logits_of(scores, queries.logits) - rows.lse[None, :]
    return scores


@triton.jit
def _step(
    queries: Queries,
    storage: Rows,
    rows: PreparedTile,
    scores: tl.tensor,
    pairs: Pairs | None,
    v: tl.tensor,
    grads: Gradients,
) -> Gradients:
    grad_k, grad_v, grad_tail = grads
    grad_weights, delta = dot(v, tl.trans(rows.grad_acc), None), rows.delta[None, :]
    if queries.logits.HAS_MODS:
        weights, grad_scores = modded_gradients(
            scores, rows.lse[None, :], grad_weights, delta, pairs, queries.logits, False
        )
    else:
        weights = tl.exp2(scores)
        grad_scores = weights * (grad_weights - delta)
    grad_k = dot(grad_scores * queries.logits.scale, rows.query, grad_k)
    if storage.v is None:
        grad_k = dot(weights, rows.grad_acc, grad_k)
    else:
        grad_v = dot(weights, rows.grad_acc, grad_v)
    if storage.k.TAIL > 0:
        grad_tail = dot(grad_scores * queries.logits.scale, rows.query_tail, grad_tail)
    return Gradients(grad_k, grad_v, grad_tail)


@triton.jit
def _add(
    x: Heads,
    rows: tl.tensor,
    group: tl.tensor,
    own: tl.tensor,
    grad: tl.tensor,
    OF_TAIL: tl.constexpr,
) -> None:
    pointers, mask = row_pointers(x, rows, group, own, OF_TAIL)
    tl.store(pointers, tl.load(pointers, mask, 0).to(tl.float32) + grad, mask)


@triton.jit(do_not_specialize=["sequences"])
def scatter_listed(
    queries: Queries,
    keys: Keys,
    stored: PreparedTensors,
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
    key_index = tl.load(keys.indices + token * keys.LISTED + column, listing, -1)
    if keys.CAUSAL:
        visible = (sequence.position + index + 1) // keys.RATIO
    else:
        visible = extent_of(keys, sequence.number).size
    seen = (key_index >= 0) & (key_index < visible)
    if tl.max(seen.to(tl.int32)) > 0:
        extent = extent_of(keys, sequence.number)
        k, v = read_rows(queries, keys.storage, extent, group, key_index, seen)
        k_tail = read_tails(keys.storage, extent, group, key_index, seen) if sums.TAIL > 0 else k
        grads = _zeros(keys.storage, k, v)
        for head in range(0, queries.GROUP_HEADS, ROWS):
            packed_row = index * queries.GROUP_HEADS + head
            tile = tile_at(
                queries, sequence, group, packed_row, index + 1, ROWS, queries.GROUP_HEADS
            )
            rows = load_prepared(queries, stored, tile)
            scores = _scores(queries, keys.storage, k, k_tail, rows)
            grads = _step(queries, keys.storage, rows, scores, None, v, grads)
        pointers, mask = row_pointers(sums, extent.row + key_index, group, seen)
        tl.atomic_add(pointers, grads.k, mask, sem="relaxed")
        if sums.TAIL > 0:
            pointers, mask = row_pointers(sums, extent.row + key_index, group, seen, True)
            tl.atomic_add(pointers, grads.tail, mask, sem="relaxed")


@triton.jit(do_not_specialize=["size", "splits"])
def add_splits(
    parts: tl.tensor, total: tl.tensor, size: tl.tensor, splits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Sum the splits in order. The order of `torch.sum` depends on the tensor's size, which differs
    among the forms of a batch."""
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for split in tl.range(splits, num_stages=4):
        acc += tl.load(parts + split * size.to(tl.int64) + element, element < size, 0)
    tl.store(total + element, acc, element < size)
