"""Plans a cached call inside a graph that may not break, as with `fullgraph=True`.

Pages are assigned on the host, so such a call keeps tensors instead.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache

from c128_inductor._cache.tensors import INDEXER, Held, TensorCache, read_pages
from c128_inductor._compat import flatten, graph_name
from c128_inductor.hf._cache import PagedCacheLayer, tensor_plan
from c128_inductor.hf._cache_layers import UnfilledCacheLayer
from c128_inductor.hf._cache_setup import attentions_of, install, is_recording
from c128_inductor.hf._cache_state import BY_HANDLE, Pending
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout
from c128_inductor.hf._tensor_step import TensorStep
from c128_inductor.kernels.common.table import entry_bound

_DOCUMENTS = "packed documents cannot go into a cache: pass use_cache=False"
_OTHER_MARKS = "under fullgraph=True, attention_mask must mark the cached columns as before"


def traced_plan(body: Any, cache: Any, arguments: dict[str, Any]) -> ForwardBatch | None:
    """None if the host has to look at the cache first."""
    if not isinstance(cache, DynamicCache | StaticCache):
        return None
    attentions, layer = attentions_of(body), next(iter(cache.layers), None)
    if is_recording(cache):
        return None
    if not isinstance(layer, PagedCacheLayer):
        is_filled = any(getattr(x, "keys", None) is not None for x in cache.layers)
        if is_filled or isinstance(layer, UnfilledCacheLayer):
            return None
        plan = (layer := PagedCacheLayer(None)).plan_first(attentions, arguments)
        layer.is_compileable = isinstance(cache, StaticCache)
        install(cache, layer)
        return plan
    configs = [x.config for x in sorted(attentions, key=lambda x: x.layer_idx)]
    if layer.is_changing or layer.holds_nothing or configs != layer.layer_configs():
        return None
    if layer.get_seq_length() == 0:
        return layer.plan_first(attentions, arguments)
    return _continued(layer, [x.layer_idx for x in attentions], arguments, body)


def _continued(
    layer: PagedCacheLayer, order: list[int], arguments: dict[str, Any], body: Any
) -> ForwardBatch | None:
    last = layer.pending if layer.pending is not None and layer.pending.plan.has_run else None
    before = layer.is_token if last is None else last.is_token
    layout = TokenLayout(arguments, before.shape[1])
    past = layer.tensors if last is None else None
    if last is not None and isinstance(last.plan.cache, TensorStep):
        if (past := last.plan.cache.result()) is None:
            return None
        if last.has_documents is not None:
            torch.ops.c128.require(~last.has_documents, _DOCUMENTS)
    elif last is not None and last.plan.graph == graph_name():
        return None  # this graph writes the pages, and the op would not wait for that
    if layout.rows != before.shape[0]:
        return None
    if past is None:
        dtype = torch.promote_types(body.embed_tokens.weight.dtype, torch.float32)
        past = _from_pages(layer, before, torch.empty(0, dtype=dtype, device=layout.device))

    layer.tensors, layer.is_token = past, before  # in case the call fails and the graph goes on
    is_token = torch.cat([before.to(layout.device), layout.is_token()], dim=1)
    marks = is_token if layout.mask is None else layout.mask.to(layout.device).ne(0) == is_token
    torch.ops.c128.require(marks, _OTHER_MARKS)
    has_documents = layout.starts().sum(1) > 1
    torch.ops.c128.require(~has_documents, _DOCUMENTS)
    step = TensorStep(past, order, is_token, layer.reach)
    plan = tensor_plan(step, layout.is_token(), has_padding=layout.mask is not None)
    layer.pending, layer.original = Pending(plan, is_token, has_documents=has_documents), None
    return plan


def _from_pages(layer: PagedCacheLayer, is_token: Tensor, like: Tensor) -> TensorCache:
    (rows, columns), blanks = is_token.shape, []
    for config in layer.layer_configs():
        sizes = {"window": (config.sliding_window + layer.reach, config.head_dim)}
        halves = 1 + int(config._is_sparse)
        parts = [("", config.head_dim), (INDEXER, config.index_head_dim)][:halves]
        for prefix, channels in parts if config._ratio else ():
            sizes[prefix + "entries"] = entry_bound(columns, config._ratio), channels
            sizes[prefix + "groups"] = halves * config._ratio + layer.reach, 2 * halves * channels
        blanks.append({name: like.new_empty(rows, *size) for name, size in sizes.items()})
    flat = [x for held in blanks for x in held.values()]
    least, *found = torch.ops.c128_hf.read_pages(layer.handle, flat)
    values = iter(found)
    layers: list[Held] = [{name: next(values) for name in held} for held in blanks]
    return TensorCache(layers, is_token.sum(1).to(like.device), least)


@torch.library.custom_op("c128_hf::read_pages", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _read_pages(handle: Tensor, blanks: list[Tensor]) -> list[Tensor]:
    """A `TensorCache`'s `least`, and its tensors in the order of the pools, each like its blank."""
    layer = BY_HANDLE[int(handle)]
    if layer.pending and not layer.pending.plan.has_run:  # Dynamo reads any other after the graph
        layer._settle()
    tensors = read_pages(layer.cache, len(blanks[0]), [x.shape[1] for x in blanks])
    least = tensors.least.maximum(tensors.lengths - layer.reach).to(blanks[0].device)
    return [least, *(x.to(y) for x, y in zip(flatten(tensors.layers)[0], blanks, strict=True))]


@_read_pages.register_fake
def _(handle: Tensor, blanks: list[Tensor]) -> list[Tensor]:
    least = blanks[0].new_empty(blanks[0].shape[0], dtype=torch.int64)
    return [least, *map(torch.empty_like, blanks)]
