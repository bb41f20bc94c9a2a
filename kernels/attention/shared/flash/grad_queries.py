"""The backward by tiles of queries: what all gradients need first, and the gradient of q."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.attention.shared.flash.forward import share_of
from c128_inductor.kernels.attention.shared.flash.inputs import Heads, Keys, Queries
from c128_inductor.kernels.attention.shared.flash.keys import (
    LOG2_E,
    product,
    read_rows,
    step_keys,
    view_of,
    where_seen,
)
from c128_inductor.kernels.attention.shared.flash.queries import (
    Sequence,
    Tile,
    inverse_rms,
    load_tile,
    own_tile,
    prepared,
    rotated,
    store_tile,
)

_INFINITY = tl.constexpr(float("inf"))


class Prepared(NamedTuple):
    """Of a tile's rows. A logit's gradient is `exp(logit - lse) * (grad_mix · value - shift)`."""

    query: tl.tensor  # normed and rotated
    grad_mix: tl.tensor  # of the output before it is rotated back
    lse: tl.tensor
    shift: tl.tensor


class Stored(NamedTuple):
    """The same for every query, in memory."""

    query: Heads
    grad_mix: Heads
    lse: Tensor
    shift: Tensor
    end: None = None  # see `inputs`


@triton.jit(do_not_specialize=["sequences", "tokens"])
def prepare(
    queries: Queries,
    q: Heads,
    out: Heads,
    grad_out: Heads,
    grad_lse: tl.tensor,
    results: Stored,
    sink_terms: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """`query` and `grad_mix` are written only where they differ from `q` and `grad_out`."""
    _, _, tile = own_tile(queries, sequences, tokens, ROWS, 0)
    grad = load_tile(queries, grad_out, tile).to(tl.float32)
    shift = tl.sum(grad * load_tile(queries, out, tile).to(tl.float32), 1)
    if grad_lse is not None:
        shift -= tl.load(grad_lse + tile.place, tile.live, 0)
    tl.store(results.shift + tile.place, shift, tile.stored)

    if queries.sink is not None:
        sink = tl.load(queries.sink + tile.head, tile.live, 0)
        weight = share_of(sink, tl.load(results.lse + tile.place, tile.live, 0))
        tl.store(sink_terms + tile.place, -weight * shift, tile.stored)
    if queries.cos is not None:
        store_tile(queries, results.grad_mix, tile, rotated(queries, tile, grad, 1))
    if queries.cos is not None or queries.norm_eps is not None:
        query = prepared(queries, tile, load_tile(queries, q, tile))
        store_tile(queries, results.query, tile, query)


@triton.jit
def load_prepared(queries: Queries, stored: Stored, tile: Tile) -> Prepared:
    """`lse` is in base 2. A row without a query gets no weights."""
    return Prepared(
        load_tile(queries, stored.query, tile),
        load_tile(queries, stored.grad_mix, tile),
        tl.load(stored.lse + tile.place, tile.live, _INFINITY) * LOG2_E,
        tl.load(stored.shift + tile.place, tile.live, 0),
    )


@triton.jit(do_not_specialize=["sequences", "tokens"])
def grad_queries(
    queries: Queries,
    q: Heads,
    keys: Keys,
    more_keys: Keys,
    HAS_MORE: tl.constexpr,
    stored: Stored,
    grad_q: Heads,
    sequences: tl.tensor,
    tokens: tl.tensor,
    LISTED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    sequence, group, tile = own_tile(queries, sequences, tokens, ROWS, LISTED)
    rows = load_prepared(queries, stored, tile)
    grad = tl.zeros([ROWS, queries.WIDTH], tl.float32)
    grad = _include(queries, keys, sequence, group, tile, rows, grad, KEYS)
    if HAS_MORE:
        grad = _include(queries, more_keys, sequence, group, tile, rows, grad, KEYS)

    grad = rotated(queries, tile, grad * queries.scale, -1)
    if queries.norm_eps is not None:
        raw = load_tile(queries, q, tile).to(tl.float32)
        factor = inverse_rms(queries, raw)
        unit = raw * factor
        grad = (grad - unit * (tl.sum(grad * unit, 1) / queries.CHANNELS)[:, None]) * factor
    tl.debug_barrier()  # `stored.query` may lie in `grad_q`
    store_tile(queries, grad_q, tile, grad)


@triton.jit
def _include(
    queries: Queries,
    keys: Keys,
    sequence: Sequence,
    group: tl.tensor,
    tile: Tile,
    rows: Prepared,
    grad: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    view = view_of(keys, sequence, tile)
    for step in range(tl.cdiv(view.stop - view.start, KEYS)):
        first = view.start + step * KEYS
        counted, seen = step_keys(keys, tile, view, first, KEYS)
        k, v = read_rows(queries, keys.storage, view.extent, group, counted, seen)
        logits = product(rows.query, tl.trans(k), None) * (queries.scale * LOG2_E)
        grad_weights = product(rows.grad_mix, tl.trans(v), None)
        grad_logits = tl.exp2(logits - rows.lse[:, None]) * (grad_weights - rows.shift[:, None])
        grad = product(where_seen(keys, view, first, seen, grad_logits, 0), k, grad)
    return grad
