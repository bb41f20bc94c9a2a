"""The forward: each tile of queries passes over its keys with a running softmax, in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.inputs import Heads, Keys, Queries
from c128_inductor.kernels.attention.shared.flash.keys import (
    LOG2_E,
    product,
    step_keys,
    view_of,
    where_seen,
)
from c128_inductor.kernels.attention.shared.flash.queries import (
    Sequence,
    Tile,
    load_tile,
    moved,
    own_tile,
    prepared,
    rotated,
    store_tile,
)

# Below any logit. Starting from -inf would give NaN to a row that has seen no key yet.
_FLOOR = tl.constexpr(-1e38)
_MINUS_INFINITY = tl.constexpr(float("-inf"))

# A split takes at least this many keys, which pay for its load of q and its store of a result.
SPLIT_KEYS = tl.constexpr(128)


class Softmax(NamedTuple):
    """Of the keys so far: the weights are `2 ** (logit - top)`."""

    top: tl.tensor
    total: tl.tensor
    mix: tl.tensor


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
    """With SPLIT, the grid's second axis shares out the keys. Each split then has `tokens` rows of
    `out` and `lse`, and `merge` joins them. The sink and the padding belong to split 0."""
    sequence, group, tile = own_tile(queries, sequences, tokens, ROWS, LISTED)
    query = prepared(queries, tile, load_tile(queries, q, tile))
    softmax = Softmax(
        tl.full([ROWS], _FLOOR, tl.float32),
        tl.zeros([ROWS], tl.float32),
        tl.zeros([ROWS, queries.WIDTH], tl.float32),
    )
    softmax = _include(queries, keys, sequence, group, tile, query, softmax, 0, READ, SPLIT, KEYS)
    if HAS_MORE:
        softmax = _include(
            queries, more_keys, sequence, group, tile, query, softmax, 1, READ, SPLIT, KEYS
        )

    is_first = tl.program_id(1) == 0
    sink = tl.full([ROWS], _MINUS_INFINITY, tl.float32)
    if queries.sink is not None:
        sink = tl.load(queries.sink + tile.head, tile.live & is_first, _MINUS_INFINITY)
    factor, log_total = _normaliser(softmax, sink)
    target = moved(queries, tile, tl.program_id(1).to(tl.int64) * tokens) if SPLIT else tile
    blank = tl.where(is_first, 0.0, _MINUS_INFINITY)
    tl.store(lse + target.place, tl.where(tile.live, log_total, blank), tile.stored)
    if not SPLIT or is_first | (tl.max((softmax.total != 0).to(tl.int32)) > 0):
        store_tile(queries, out, target, rotated(queries, tile, softmax.mix * factor[:, None], -1))


@triton.jit
def _include(
    queries: Queries,
    keys: Keys,
    sequence: Sequence,
    group: tl.tensor,
    tile: Tile,
    query: tl.tensor,
    softmax: Softmax,
    FIRST_SPLIT: tl.constexpr,
    READ: tl.constexpr,
    SPLIT: tl.constexpr,
    KEYS: tl.constexpr,
) -> Softmax:
    view = view_of(keys, sequence, tile)
    start, stop = view.start, view.stop
    if SPLIT:
        splits = tl.num_programs(1)
        share = tl.cdiv(stop - start, splits * SPLIT_KEYS) * SPLIT_KEYS
        start += (tl.program_id(1) + splits - FIRST_SPLIT) % splits * share
        stop = tl.minimum(stop, start + share)

    top, total, mix = softmax
    # From a computed start, Triton 3.8 would load an element at a time and not prefetch.
    for step in range(tl.cdiv(stop - start, KEYS)):
        first = start + step * KEYS
        counted, seen = step_keys(keys, tile, view, first, KEYS)
        k, v = READ(queries, keys.storage, view.extent, group, counted, seen)
        logits = product(query, tl.trans(k.to(query.dtype)), None) * (queries.scale * LOG2_E)
        logits = where_seen(keys, view, first, seen, logits, _MINUS_INFINITY)
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        mix = product(weights, v.to(query.dtype), mix * decay[:, None])
    return Softmax(top, total, mix)


@triton.jit
def _normaliser(softmax: Softmax, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What turns `mix` into the output, and the lse. The sink may be infinite."""
    top, total, _ = softmax
    lead = sink * LOG2_E - top
    denominator = total + tl.exp2(lead)
    above = sink + tl.log(1 + total * tl.exp2(-lead))
    below = (top + tl.log2(denominator)) / LOG2_E
    return tl.where(total == 0, 0, 1 / denominator), tl.where(lead > 0, above, below)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program for each head of each token. A split without keys has written only its lse."""
    place, places = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    split, channel = tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    logs = tl.load(part_lse + split * places + place, split < splits, _MINUS_INFINITY)
    top = tl.max(logs)
    total = tl.sum(share_of(logs, top))

    mix = tl.zeros([STEP, WIDTH], tl.float32)
    for first in range(0, splits, STEP):
        step = first + tl.arange(0, STEP)[:, None]
        log = tl.load(part_lse + step * places + place, step < splits, _MINUS_INFINITY)
        written = (log != _MINUS_INFINITY) & (channel < CHANNELS)[None, :]
        part = tl.load(parts + (step * places + place) * CHANNELS + channel[None, :], written, 0)
        mix += share_of(log, top) * part
    tl.store(out + place * CHANNELS + channel, tl.sum(mix, 0) / total, channel < CHANNELS)
    tl.store(lse + place, top + tl.log(total))


@triton.jit
def share_of(log_part: tl.tensor, log_whole: tl.tensor) -> tl.tensor:
    """`exp(log_part - log_whole)`, where an infinite part is the whole."""
    return tl.where(log_part == log_whole, 1, tl.exp(log_part - log_whole))
