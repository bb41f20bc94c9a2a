"""The keys that a tile of queries sees, a step at a time.

A key's index counts from the first key that its sequence holds. No key outside the tile's range is
read, so the padding and the neighbours may hold NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.flash.arguments import Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.queries import QueryTile, Sequence, row_pointers
from c128_inductor.kernels.common.triton_table import ENTRY_ROW, LENGTH, POSITION, cell

_INT32_MAX = tl.constexpr(2**31 - 1)


class Extent(NamedTuple):
    """A sequence's keys."""

    base_row: tl.tensor  # what the table's column holds
    row: tl.tensor  # of its first key
    number: tl.tensor  # that key's position, or its number among the entries
    size: tl.tensor


class KeyRange(NamedTuple):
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
    base_row, position = (
        cell(keys.table, sequence, keys.COLUMN),
        cell(keys.table, sequence, POSITION),
    )
    end = (position + cell(keys.table, sequence, LENGTH)) // keys.RATIO
    if keys.COLUMN == ENTRY_ROW:
        row, number = base_row, tl.zeros_like(position)
    else:
        earlier = tl.maximum(tl.minimum(position, keys.reach), 0)
        row, number = base_row - earlier, position - earlier
    return Extent(base_row, row, number, end - number)


@triton.jit
def key_range_of(keys: Keys, sequence: Sequence, tile: QueryTile) -> KeyRange:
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
    start = tl.minimum(tl.min(tl.where(tile.live, starts, _INT32_MAX)), stop)
    if keys.indices is not None:
        start, stop = tl.zeros_like(start), tl.where(stop > 0, keys.LISTED, 0)
    all_start = tl.max(tl.where(tile.live, starts, 0))
    all_stop = tl.min(tl.where(tile.live, stops, _INT32_MAX))
    return KeyRange(extent, starts, stops, start, stop, all_start, all_stop)


@triton.jit
def step_keys(
    keys: Keys, tile: QueryTile, key_range: KeyRange, first: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys of the step from `first`, and whether any row sees each."""
    key_index = first + tl.arange(0, KEYS)
    seen = key_index < key_range.stop
    if keys.indices is not None:
        key_index = tl.load(keys.indices + tl.min(tile.token) * keys.LISTED + key_index, seen, -1)
        seen = (key_index >= 0) & (key_index < key_range.all_stop)
    return key_index, seen


@triton.jit
def where_seen(
    keys: Keys,
    key_range: KeyRange,
    first: tl.tensor,
    seen: tl.tensor,
    x: tl.tensor,
    HIDDEN: tl.constexpr,
) -> tl.tensor:
    """`x`, which is `[rows, keys]`, with HIDDEN where a row does not see a key."""
    if keys.indices is not None:
        x = tl.where(seen[None, :], x, HIDDEN)
    elif (first < key_range.all_start) | (first > key_range.all_stop - x.shape[1]):
        key_index = first + tl.arange(0, x.shape[1])[None, :]
        x = tl.where(
            (key_range.starts[:, None] <= key_index) & (key_index < key_range.stops[:, None]),
            x,
            HIDDEN,
        )
    return x


@triton.jit
def read_rows(
    queries: Queries,
    storage: Rows,
    extent: Extent,
    group: tl.tensor,
    key_index: tl.tensor,
    seen: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Keys and values `[keys, WIDTH]`, with zeros for those not seen.

    An op that stores its keys in another way passes its own function with this signature.
    """
    pointers, mask = row_pointers(storage.k, extent.row + key_index, group, seen)
    k = tl.load(pointers, mask, 0)
    v = k
    if storage.v is not None:
        pointers, mask = row_pointers(storage.v, extent.row + key_index, group, seen)
        v = tl.load(pointers, mask, 0)
    return k, v


@triton.jit
def read_tails(
    storage: Rows, extent: Extent, group: tl.tensor, key_index: tl.tensor, seen: tl.tensor
) -> tl.tensor:
    """The keys' tails `[keys, TAIL_WIDTH]`, with zeros for those not seen."""
    pointers, mask = row_pointers(storage.k, extent.row + key_index, group, seen, True)
    return tl.load(pointers, mask, 0)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b`, with `a` in the dtype of `b`. fp32 is not rounded to Triton's default tf32."""
    if b.dtype == tl.float32 and acc is not None:
        # Accumulating inside `tl.dot` makes one chain of thousands of additions, which doubles the
        # error. Triton would fold a plain `+` back into it, so this adds with an FMA.
        result = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, acc)
    else:
        result = tl.dot(a.to(b.dtype), b, acc, input_precision="ieee")
    return result
