"""The forward: each tile of queries passes over its keys with an online softmax, in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Keys, Queries
from c128_inductor.kernels.attention.shared.flash.keys import (
    dot,
    key_range_of,
    read_tails,
    step_keys,
    where_seen,
)
from c128_inductor.kernels.attention.shared.flash.logits import LOG2_E, logits_of, modded_logits
from c128_inductor.kernels.attention.shared.flash.queries import (
    QueryTile,
    Sequence,
    load_tile,
    pairs_of,
    prepared,
    program_tile,
    rotated,
    shifted,
    store_tile,
)

# Below any logit. Starting from -inf would give NaN to a row that has seen no key yet.
_INITIAL_MAX = tl.constexpr(-1e38)
_MINUS_INFINITY = tl.constexpr(float("-inf"))

# A split takes at least this many keys, to make up for loading q and storing a partial result.
SPLIT_KEYS = tl.constexpr(128)


class Softmax(NamedTuple):
    """The online softmax of the keys so far. Its weights are `2 ** (logit - row_max)`."""

    row_max: tl.tensor
    row_sum: tl.tensor
    acc: tl.tensor


@triton.jit(do_not_specialize=["sequences", "tokens"])
def attend(
    queries: Queries,
    q: Heads,
    keys: Keys,
    more_keys: Keys,
    HAS_MORE: tl.constexpr,
    out: Heads,
    lse: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    READ: tl.constexpr,
    SPLIT: tl.constexpr,
    LISTED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With SPLIT, the grid's second axis divides the keys. Each split then has `tokens` rows of
    `out` and `lse`, and `merge` joins them. The sink and the padding belong to split 0."""
    sequence, group, tile = program_tile(queries, sequences, tokens, ROWS, LISTED)
    query = prepared(queries, tile, load_tile(q, tile))
    softmax = Softmax(
        tl.full([ROWS], _INITIAL_MAX, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, out.WIDTH], tl.float32),
    )
    softmax = _accumulate(
        queries, q, keys, sequence, group, tile, query, softmax, 0, READ, SPLIT, KEYS
    )
    if HAS_MORE:
        softmax = _accumulate(
            queries, q, more_keys, sequence, group, tile, query, softmax, 1, READ, SPLIT, KEYS
        )

    is_first = tl.program_id(1) == 0
    sink = tl.full([ROWS], _MINUS_INFINITY, tl.float32)
    if queries.sink is not None:
        sink = tl.load(queries.sink + tile.head, tile.live & is_first, _MINUS_INFINITY)
    factor, log_sum = _normaliser(softmax, sink)
    target = shifted(queries, tile, tl.program_id(1).to(tl.int64) * tokens) if SPLIT else tile
    padding_lse = tl.where(is_first, 0.0, _MINUS_INFINITY)
    tl.store(lse + target.lse_offset, tl.where(tile.live, log_sum, padding_lse), tile.stored)
    if not SPLIT or is_first | (tl.max((softmax.row_sum != 0).to(tl.int32)) > 0):
        store_tile(out, target, rotated(queries, tile, softmax.acc * factor[:, None], -1))


@triton.jit
def _accumulate(
    queries: Queries,
    q: Heads,
    keys: Keys,
    sequence: Sequence,
    group: tl.tensor,
    tile: QueryTile,
    query: tl.tensor,
    softmax: Softmax,
    FIRST_SPLIT: tl.constexpr,
    READ: tl.constexpr,
    SPLIT: tl.constexpr,
    KEYS: tl.constexpr,
) -> Softmax:
    key_range = key_range_of(keys, sequence, tile)
    start, stop = key_range.start, key_range.stop
    if SPLIT:
        splits = tl.num_programs(1)
        split_keys = tl.cdiv(stop - start, splits * SPLIT_KEYS) * SPLIT_KEYS
        start += (tl.program_id(1) + splits - FIRST_SPLIT) % splits * split_keys
        stop = tl.minimum(stop, start + split_keys)

    row_max, row_sum, acc = softmax
    if q.TAIL > 0:
        query_tail = load_tile(q, tile, True)
    # From a computed start, Triton 3.8 would load an element at a time and not prefetch.
    for step in range(tl.cdiv(stop - start, KEYS)):
        first = start + step * KEYS
        key_index, seen = step_keys(keys, tile, key_range, first, KEYS)
        k, v = READ(queries, keys.storage, key_range.extent, group, key_index, seen)
        dots = dot(query, tl.trans(k.to(query.dtype)), None)
        if q.TAIL > 0:
            k_tail = read_tails(keys.storage, key_range.extent, group, key_index, seen)
            dots = dot(query_tail, tl.trans(k_tail), dots)
        if queries.logits.HAS_MODS:
            pairs = pairs_of(sequence, tile, key_range.extent.number + key_index, 0)
            logits, keep = modded_logits(dots, pairs, queries.logits)
        else:
            logits = logits_of(dots, queries.logits)
        logits = where_seen(keys, key_range, first, seen, logits, _MINUS_INFINITY)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        weights, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        if queries.logits.HAS_MODS:
            weights *= keep
        acc = dot(weights, v.to(query.dtype), acc * rescale[:, None])
    return Softmax(row_max, row_sum, acc)


@triton.jit
def _normaliser(softmax: Softmax, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns `acc` into the output, and the lse. The sink may be infinite."""
    row_max, row_sum, _ = softmax
    sink_lead = sink * LOG2_E - row_max
    denominator = row_sum + tl.exp2(sink_lead)
    above = sink + tl.log(1 + row_sum * tl.exp2(-sink_lead))
    below = (row_max + tl.log2(denominator)) / LOG2_E
    return tl.where(row_sum == 0, 0, 1 / denominator), tl.where(sink_lead > 0, above, below)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program for each head of each token. A split without keys has written only its lse."""
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    split, channel = tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
    split_lse = tl.load(part_lse + split * rows + row, split < splits, _MINUS_INFINITY)
    row_max = tl.max(split_lse)
    row_sum = tl.sum(weight_of(split_lse, row_max))

    acc = tl.zeros([STEP, WIDTH], tl.float32)
    for first in range(0, splits, STEP):
        step = first + tl.arange(0, STEP)[:, None]
        log = tl.load(part_lse + step * rows + row, step < splits, _MINUS_INFINITY)
        written = (log != _MINUS_INFINITY) & (channel < CHANNELS)[None, :]
        part = tl.load(parts + (step * rows + row) * CHANNELS + channel[None, :], written, 0)
        acc += weight_of(log, row_max) * part
    tl.store(out + row * CHANNELS + channel, tl.sum(acc, 0) / row_sum, channel < CHANNELS)
    tl.store(lse + row, row_max + tl.log(row_sum))


@triton.jit
def weight_of(log_part: tl.tensor, log_whole: tl.tensor) -> tl.tensor:
    """`exp(log_part - log_whole)`, and 1 if both are the same infinity."""
    return tl.where(log_part == log_whole, 1, tl.exp(log_part - log_whole))
