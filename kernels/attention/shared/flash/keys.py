"""The keys that a tile of queries sees, a step at a time.

Keys are counted here from the first that their sequence has. No key outside the tile's view is
read, so the padding and the neighbours may hold NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.inputs import Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.queries import Sequence, Tile, cells
from c128_inductor.kernels.common.triton_table import ENTRY_ROW, LENGTH, POSITION, cell

LOG2_E = tl.constexpr(1.4426950408889634)
_MOST = tl.constexpr(2**31 - 1)


class Extent(NamedTuple):
    """A sequence's keys."""

    anchor: tl.tensor  # what the table's column holds
    row: tl.tensor  # of the first
    number: tl.tensor  # of the first
    size: tl.tensor


class View(NamedTuple):
    """Row r of a tile sees the keys from `starts[r]` to `stops[r]`."""

    extent: Extent
    starts: tl.tensor
    stops: tl.tensor
    start: tl.tensor  # the steps go from here to `stop`, over keys or over a list of them
    stop: tl.tensor
    all_start: tl.tensor  # every row sees the keys from here to `all_stop`
    all_stop: tl.tensor


@triton.jit
def extent_of(keys: Keys, sequence: tl.tensor) -> Extent:
    anchor, position = cell(keys.table, sequence, keys.COLUMN), cell(keys.table, sequence, POSITION)
    end = (position + cell(keys.table, sequence, LENGTH)) // keys.RATIO
    if keys.COLUMN == ENTRY_ROW:
        row, number = anchor, tl.zeros_like(position)
    else:
        earlier = tl.maximum(tl.minimum(position, keys.reach), 0)
        row, number = anchor - earlier, position - earlier
    return Extent(anchor, row, number, end - number)


@triton.jit
def view_of(keys: Keys, sequence: Sequence, tile: Tile) -> View:
    extent = extent_of(keys, sequence.number)
    if keys.CAUSAL:
        stops = (sequence.position + tile.index + 1) // keys.RATIO - extent.number
        starts = stops - keys.window
    else:
        starts = tl.zeros_like(tile.token)
        stops = starts + extent.size
    starts = tl.minimum(tl.maximum(starts, 0), extent.size).to(tl.int32)
    stops = tl.where(tile.live, tl.minimum(tl.maximum(stops, 0), extent.size), 0).to(tl.int32)

    stop = tl.max(stops)
    start = tl.minimum(tl.min(tl.where(tile.live, starts, _MOST)), stop)
    if keys.indices is not None:
        start, stop = tl.zeros_like(start), tl.where(stop > 0, keys.LISTED, 0)
    all_start = tl.max(tl.where(tile.live, starts, 0))
    all_stop = tl.min(tl.where(tile.live, stops, _MOST))
    return View(extent, starts, stops, start, stop, all_start, all_stop)


@triton.jit
def step_keys(
    keys: Keys, tile: Tile, view: View, first: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys of the step from `first`, and whether any row sees each."""
    counted = first + tl.arange(0, KEYS)
    seen = counted < view.stop
    if keys.indices is not None:
        counted = tl.load(keys.indices + tl.min(tile.token) * keys.LISTED + counted, seen, -1)
        seen = (counted >= 0) & (counted < view.all_stop)
    return counted, seen


@triton.jit
def where_seen(
    keys: Keys,
    view: View,
    first: tl.tensor,
    seen: tl.tensor,
    x: tl.tensor,
    HIDDEN: tl.constexpr,
) -> tl.tensor:
    """`x`, which is `[rows, keys]`, with HIDDEN where a row does not see a key."""
    if keys.indices is not None:
        x = tl.where(seen[None, :], x, HIDDEN)
    elif (first < view.all_start) | (first > view.all_stop - x.shape[1]):
        counted = first + tl.arange(0, x.shape[1])[None, :]
        x = tl.where((view.starts[:, None] <= counted) & (counted < view.stops[:, None]), x, HIDDEN)
    return x


@triton.jit
def read_rows(
    queries: Queries,
    storage: Rows,
    extent: Extent,
    group: tl.tensor,
    counted: tl.tensor,
    seen: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and values `[keys, WIDTH]`, and zeros for those not seen. Any reader looks like this."""
    pointers, mask = cells(queries, storage.k, extent.row + counted, group, seen)
    k = tl.load(pointers, mask, 0)
    v = k
    if storage.v is not None:
        pointers, mask = cells(queries, storage.v, extent.row + counted, group, seen)
        v = tl.load(pointers, mask, 0)
    return k, v


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, with `a` rounded as `b` is. By default Triton would round fp32 to tf32."""
    if b.dtype == tl.float32 and total is not None:
        # One chain of thousands of additions would double the error. Triton folds a plain + in.
        result = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, total)
    else:
        result = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    return result
