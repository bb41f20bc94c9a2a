"""A cache held as plain tensors, which a step replaces rather than writes to.

Unlike pages they can carry an autograd graph, a tangent or the samples of `vmap`, and a graph can
return them. In exchange each step copies all the entries.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor._cache.layer import read_dtype
from c128_inductor._cache.model import Cache
from c128_inductor._cache.progress import check_count, to_device
from c128_inductor._compat import anywhere, forbids_graph_breaks, outside_transforms
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.common.table import entry_bound

INDEXER = "indexer."  # begins the names of an indexer's pools

_TOO_FAR = "a sequence cannot be cropped or rolled back further than its keys were kept"

Held = dict[str, Tensor]


@dataclass(frozen=True)
class TensorCache:
    """B sequences.

    Attributes:
        layers: each layer's tensors `[B, *, channels]`, named as a `LayerCache` names its pools.
            `window` and `groups` end with a sequence's last token, and `entries` begins with its
            first entry. Their other rows mean nothing.
        lengths: `[B]`.
        least: `[B]`, the lengths to which the sequences can be rolled back.
    """

    layers: list[Held]
    lengths: Tensor
    least: Tensor

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        """Copies of a cache share the graph, so each of them trains the common prefix."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorCache, (mapped(self.layers, lambda _, x: x.detach()), self.lengths, self.least)

    def selected(self, rows: Tensor) -> "TensorCache":
        def select(_: str, x: Tensor) -> Tensor:
            return x[rows.to(x.device)]

        layers = mapped(self.layers, select)
        return TensorCache(layers, select("", self.lengths), select("", self.least))

    def rolled_back(self, counts: Tensor) -> "TensorCache":
        lengths = self.lengths - (counts := counts.to(self.lengths.device))
        refuse_where((lengths > 0) & (lengths < self.least), _TOO_FAR)

        def shift(name: str, x: Tensor) -> Tensor:
            if name.endswith("entries"):
                return x.clone()  # under `no_grad` it leaves the graph, as the others do
            return take(x, torch.arange(x.shape[1], device=counts.device) - counts[:, None])

        return TensorCache(mapped(self.layers, shift), lengths, self.least.minimum(lengths))

    def keys(self, number: int, positions: Tensor) -> Tensor:
        """`[B, T, D]`: a layer's keys at recent `positions`, and zeros at negative ones."""
        keys = self.layers[number]["window"]
        positions, lengths = positions.to(keys.device), self.lengths.to(keys.device)
        found = take(keys, positions - lengths[:, None] + keys.shape[1])
        return found.where(positions[..., None] >= 0, 0)


def mapped(layers: list[Held], function: Callable[[str, Tensor], Tensor]) -> list[Held]:
    return [{name: function(name, x) for name, x in held.items()} for held in layers]


def refuse_where(condition: Tensor, message: str) -> None:
    """Raise a `ValueError` if any is true. A graph that may not break raises it when it runs."""
    if forbids_graph_breaks():
        torch.ops.c128.require(~condition.cpu(), message)
    elif anywhere(condition):
        raise ValueError(message)


def take(x: Tensor, places: Tensor) -> Tensor:
    """`x[b, places[b]]` for each b. A place outside `x` gets the nearest row."""
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    return x[rows, places.to(x.device).clamp(0, x.shape[1] - 1)]


def last_places(is_marked: Tensor, count: int) -> Tensor:
    """`[B, count]`: the columns of each row's last marks in order, after -1 if it has fewer."""
    ends = is_marked.cumsum(1)
    numbers = ends[:, -1:] + torch.arange(1 - count, 1, device=ends.device)
    return torch.searchsorted(ends, numbers).where(numbers > 0, -1)


@outside_transforms
def read_pages(
    cache: Cache, rows: int, widths: list[int] | None = None, newer: Mapping[Tensor, Tensor] = {}
) -> TensorCache:
    """A copy of the first slots of `cache`.

    Args:
        widths: each pool's count of rows for a slot.
        newer: what to read in place of some of its buffers.
    """
    sequences, rings = [cache._allocator.sequences[slot] for slot in range(rows)], cache._rings
    lengths, find = [x.length for x in sequences], _row_finder(cache, rows)
    layers: list[Held] = [{} for _ in cache.layers]
    for memory in cache._memories():
        for name in memory._host_counts:
            counts = getattr(memory, name)
            for slot, held in enumerate(newer.get(counts, counts)[1 : 1 + rows, 0].tolist()):
                check_count(cache._origin, slot, held, lengths[slot])
    for index, (number, label, memory, name, pool) in enumerate(_pools(cache)):
        if widths is not None:
            width = widths[index]
        elif name == "entries":
            width = entry_bound(max(lengths), memory._ratio)
        else:
            is_keys = name == "window"
            needed = rings.window + rings.rollback if is_keys else rings.history(memory._ratio)
            width = max(min(max(lengths), needed), 1)
        (places, _), pool = find(name, memory._ratio, width, pool.device), newer.get(pool, pool)
        if name == "groups":
            values = pool.flatten(0, 1)[places]
        else:
            values = pages.read(pool, places, memory._channels, read_dtype(pool))
        layers[number][label] = values.unflatten(0, (rows, width))
    ends = torch.tensor([lengths, [x.min_length for x in sequences]], device="cpu")
    return TensorCache(layers, *to_device(ends, layers[0]["window"].device))


def write_pages(tensors: TensorCache, cache: Cache) -> None:
    """Replace all that `cache` holds. It must have room."""
    lengths = tensors.lengths.tolist()
    cache.free([*cache.lengths])
    cache._allocator.extend([*range(len(lengths))], lengths)
    for slot, least in enumerate(tensors.least.tolist()):
        sequence = cache._allocator.sequences[slot]
        sequence.min_length = max(sequence.min_length, least)
    find = _row_finder(cache, len(lengths))
    for number, label, memory, name, pool in _pools(cache):
        values = tensors.layers[number][label].detach().to(pool.device)
        places, held = find(name, memory._ratio, values.shape[1], pool.device)
        places, values = places[held], values.flatten(0, 1)[held]
        if name == "groups":
            pool.flatten(0, 1)[places] = values.to(pool.dtype)
        else:
            pages.write(pool, places, values)
    cache._count_every_token()


def formats_of(cache: Cache) -> list[dict[str, tuple[torch.dtype, torch.device]]]:
    """Those of the tensors that `read_pages` makes."""
    layers: list[dict[str, Any]] = [{} for _ in cache.layers]
    for number, label, _, _, pool in _pools(cache):
        layers[number][label] = read_dtype(pool), pool.device
    return layers


def _pools(cache: Cache) -> Iterator[tuple[int, str, Any, str, Tensor]]:
    """Each pool's layer number, its name in `Held`, its memory, its own name, and the pool."""
    layers: Any = cache.layers
    for number, layer in enumerate(layers):
        for prefix, memory in ("", layer), (INDEXER, layer.indexer):
            for name, pool in memory._pools().items() if memory else ():
                yield number, prefix + name, memory, name, pool


def _row_finder(cache: Cache, rows: int) -> Callable[..., tuple[Tensor, Tensor]]:
    sequences = [cache._allocator.sequences[slot] for slot in range(rows)]
    ends = torch.tensor([[x.length] for x in sequences], device="cpu")

    @functools.cache
    def find(name: str, ratio: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """The pool's row for each of a tensor's `B * width`, and those that the pool holds."""
        numbers = torch.arange(width, device="cpu")
        if name == "entries":
            count = width // pages.PAGE_ROWS + 1
            lists = [[*x.pages[ratio], *[0] * count][:count] for x in sequences]
            places = pages.rows_of(ends.new_tensor(lists)).view(rows, -1)[:, :width]
            is_held = numbers < ends // ratio
        else:
            ring = cache._rings.key_rows if name == "window" else cache._rings.group_rows(ratio)
            positions, first = ends - width + numbers, pages.PAGE_ROWS * (name == "window")
            places = first + ring * torch.arange(rows, device="cpu")[:, None] + positions % ring
            is_held = positions >= (ends - ring).clamp(min=0)
        found = places.where(is_held, 0).flatten(), is_held.flatten().nonzero().flatten()
        return to_device(found[0], device), to_device(found[1], device)

    return find
