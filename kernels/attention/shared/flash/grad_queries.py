"""The backward by tiles of queries: the preprocessing for all gradients, and the gradient of q."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Keys, Queries
from c128_inductor.kernels.attention.shared.flash.forward import weight_of
from c128_inductor.kernels.attention.shared.flash.keys import (
    dot,
    key_range_of,
    read_rows,
    read_tails,
    step_keys,
    where_seen,
)
from c128_inductor.kernels.attention.shared.flash.logits import LOG2_E, logits_of, modded_gradients
from c128_inductor.kernels.attention.shared.flash.queries import (
    QueryTile,
    Sequence,
    inverse_rms,
    load_tile,
    pairs_of,
    prepared,
    program_tile,
    rotated,
    store_tile,
)

_INFINITY = tl.constexpr(float("inf"))


class PreparedTile(NamedTuple):
    """What the backward needs of each row of a tile.

    A logit's gradient is `exp(logit - lse) * (grad_acc · value - delta)`.
    """

    query: tl.tensor  # normed and rotated
    grad_acc: tl.tensor  # of the output before it is rotated back
    lse: tl.tensor
    delta: tl.tensor
    query_tail: tl.tensor  # unused if there is no tail


class PreparedTensors(NamedTuple):
    """The fields of `PreparedTile` for all the queries, in global memory."""

    query: Heads
    grad_acc: Heads
    lse: Tensor
    delta: Tensor
    end: None = None  # for Triton 3.6: see `arguments.py`


@triton.jit
def _row_dots(grad: tl.tensor, out: tl.tensor) -> tl.tensor:
    """Where one key has nearly all the weight, `delta` must cancel `grad_acc · value`. In fp32 the
    order of the sum shows in the difference, so both come from the same kind of product."""
    if out.dtype == tl.float32:
        row = tl.arange(0, out.shape[0])
        terms = tl.where(row[:, None] == row[None, :], dot(grad, tl.trans(out), None), 0)
    else:
        terms = grad * out.to(tl.float32)
    return tl.sum(terms, 1)


@triton.jit(do_not_specialize=["sequences", "tokens"])
def prepare(
    queries: Queries,
    q: Heads,
    out: Heads,
    grad_out: Heads,
    grad_lse: tl.tensor,
    results: PreparedTensors,
    sink_terms: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """`query` and `grad_acc` are written only where they differ from `q` and `grad_out`."""
    _, _, tile = program_tile(queries, sequences, tokens, ROWS, 0)
    grad = load_tile(grad_out, tile).to(tl.float32)
    delta = _row_dots(grad, load_tile(out, tile))
    if grad_lse is not None:
        delta -= tl.load(grad_lse + tile.lse_offset, tile.live, 0)
    tl.store(results.delta + tile.lse_offset, delta, tile.stored)

    if queries.sink is not None:
        sink = tl.load(queries.sink + tile.head, tile.live, 0)
        weight = weight_of(sink, tl.load(results.lse + tile.lse_offset, tile.live, 0))
        tl.store(sink_terms + tile.lse_offset, -weight * delta, tile.stored)
    if queries.cos is not None:
        store_tile(results.grad_acc, tile, rotated(queries, tile, grad, 1))
    if queries.cos is not None or queries.norm_eps is not None:
        query = prepared(queries, tile, load_tile(q, tile))
        store_tile(results.query, tile, query)


@triton.jit
def load_prepared(queries: Queries, stored: PreparedTensors, tile: QueryTile) -> PreparedTile:
    """`lse` is in base 2. A row without a query gets no weights."""
    query = load_tile(stored.query, tile)
    return PreparedTile(
        query,
        load_tile(stored.grad_acc, tile),
        tl.load(stored.lse + tile.lse_offset, tile.live, _INFINITY) * LOG2_E,
        tl.load(stored.delta + tile.lse_offset, tile.live, 0),
        load_tile(stored.query, tile, True) if stored.query.TAIL > 0 else query,
    )


@triton.jit(do_not_specialize=["sequences", "tokens"])
def grad_queries(
    queries: Queries,
    q: Heads,
    keys: Keys,
    more_keys: Keys,
    HAS_MORE: tl.constexpr,
    stored: PreparedTensors,
    grad_q: Heads,
    sequences: tl.tensor,
    tokens: tl.tensor,
    LISTED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    sequence, group, tile = program_tile(queries, sequences, tokens, ROWS, LISTED)
    rows = load_prepared(queries, stored, tile)
    grad = tl.zeros([ROWS, queries.WIDTH], tl.float32)
    grad, grad_tail = _accumulate(queries, q, keys, sequence, group, tile, rows, grad, KEYS)
    if HAS_MORE:
        grad, _ = _accumulate(queries, q, more_keys, sequence, group, tile, rows, grad, KEYS)
    if q.TAIL > 0:
        store_tile(grad_q, tile, grad_tail * queries.logits.scale, True)

    grad = rotated(queries, tile, grad * queries.logits.scale, -1)
    if queries.norm_eps is not None:
        raw = load_tile(q, tile).to(tl.float32)
        factor = inverse_rms(queries, raw)
        normed = raw * factor
        grad = (grad - normed * (tl.sum(grad * normed, 1) / queries.CHANNELS)[:, None]) * factor
    tl.debug_barrier()  # `stored.query` may lie in `grad_q`
    store_tile(grad_q, tile, grad)


@triton.jit
def _accumulate(
    queries: Queries,
    q: Heads,
    keys: Keys,
    sequence: Sequence,
    group: tl.tensor,
    tile: QueryTile,
    rows: PreparedTile,
    grad: tl.tensor,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`grad` with these keys' terms, and the gradient of any tail."""
    key_range = key_range_of(keys, sequence, tile)
    grad_tail = tl.zeros([grad.shape[0], q.TAIL_WIDTH], tl.float32)
    for step in range(tl.cdiv(key_range.stop - key_range.start, KEYS)):
        first = key_range.start + step * KEYS
        key_index, seen = step_keys(keys, tile, key_range, first, KEYS)
        k, v = read_rows(queries, keys.storage, key_range.extent, group, key_index, seen)
        dots = dot(rows.query, tl.trans(k), None)
        if q.TAIL > 0:
            k_tail = read_tails(keys.storage, key_range.extent, group, key_index, seen)
            dots = dot(rows.query_tail, tl.trans(k_tail), dots)
        lse, delta = rows.lse[:, None], rows.delta[:, None]
        grad_weights = dot(rows.grad_acc, tl.trans(v), None)
        if queries.logits.HAS_MODS:
            dots = where_seen(keys, key_range, first, seen, dots, -_INFINITY)
            pairs = pairs_of(sequence, tile, key_range.extent.number + key_index, 0)
            _, grad_scores = modded_gradients(
                dots, lse, grad_weights, delta, pairs, queries.logits, True
            )
        else:
            grad_scores = tl.exp2(logits_of(dots, queries.logits) - lse) * (grad_weights - delta)
            grad_scores = where_seen(keys, key_range, first, seen, grad_scores, 0)
        grad = dot(grad_scores, k, grad)
        if q.TAIL > 0:
            grad_tail = dot(grad_scores, k_tail, grad_tail)
    return grad, grad_tail
