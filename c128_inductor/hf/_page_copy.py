"""Copies a cache's pages into tensors whose sizes are known beforehand, so that a graph can do it.

Only the host knows which pages a row has, so the copy is an op that looks the cache up.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from c128_inductor._cache.tensors import INDEXER, Held, TensorCache, formats_of, read_pages
from c128_inductor._compat import flatten
from c128_inductor.kernels.common.table import entry_bound

_BY_NUMBER: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Handle(NamedTuple):
    """Stands for a `CacheState` that has pages, since an op takes no object."""

    number: Tensor
    formats: list[dict[str, tuple[torch.dtype, torch.device]]]

    @staticmethod
    def of(state: Any) -> "Handle":
        _BY_NUMBER[id(state)] = state
        return Handle(torch.tensor(id(state), device="cpu"), formats_of(state.cache))


def copy_of_pages(state: Any, columns: int, retracts: bool = False) -> TensorCache:
    """What a `CacheState` holds, with the entries of as many `columns`.

    If this `retracts`, a call that was planned and has not run is taken back first.
    """
    rows, blanks = len(state.is_token), []
    for config, formats in zip(state.layer_configs(), state.handle.formats, strict=True):
        sizes = {"window": (config.sliding_window + state.reach, config.head_dim)}
        halves = 1 + int(config._is_sparse)
        parts = [("", config.head_dim), (INDEXER, config.index_head_dim)][:halves]
        for prefix, channels in parts if config._ratio else ():
            sizes[prefix + "entries"] = entry_bound(columns, config._ratio), channels
            sizes[prefix + "groups"] = halves * config._ratio + state.reach, 2 * halves * channels
        blanks.append(
            {
                name: torch.empty(rows, *sizes[name], dtype=dtype, device=device)
                for name, (dtype, device) in formats.items()
            }
        )
    flat = [x for held in blanks for x in held.values()]
    number = state.handle.number
    least, *found = torch.ops.c128_hf.read_pages(number, _buffers(state), flat, retracts)
    values, lengths = iter(found), state.is_token.sum(1).to(least.device)
    layers: list[Held] = [{name: next(values) for name in held} for held in blanks]
    return TensorCache(layers, lengths, least.maximum(lengths - state.reach))


def _buffers(state: Any) -> list[Tensor]:
    """Those that an earlier call in the same graph may have written. It may have written copies."""
    memories = [*state.reused.memories.values()] if state.reused else []
    memories += [x.indexer for x in memories if x.indexer is not None]
    found = [(x.window, x.entries, x.groups, x.key_counts, x.group_counts) for x in memories]
    return [x for buffers in found for x in buffers if x is not None]


@torch.library.custom_op("c128_hf::read_pages", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _read_pages(
    number: Tensor, buffers: list[Tensor], blanks: list[Tensor], retracts: bool
) -> list[Tensor]:
    """A `TensorCache`'s `least`, and its tensors in the order of the pools, each like its blank."""
    state, widths = _BY_NUMBER[int(number)], [x.shape[1] for x in blanks]
    written = dict(zip(_buffers(state), buffers, strict=False))
    if retracts:
        state._settle()
    tensors = read_pages(state.cache, len(blanks[0]), widths, {} if retracts else written)
    return [tensors.least.clone(), *flatten(tensors.layers)[0]]


@_read_pages.register_fake
def _(number: Tensor, buffers: list[Tensor], blanks: list[Tensor], retracts: bool) -> list[Tensor]:
    least = blanks[0].new_empty(blanks[0].shape[0], dtype=torch.int64)
    return [least, *map(torch.empty_like, blanks)]
