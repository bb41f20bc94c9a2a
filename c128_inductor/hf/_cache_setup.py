"""Puts our layers into one of transformers' caches, when a patched model is first given it."""

from typing import Any

import torch
from torch import nn
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, StaticCache

from c128_inductor._cache.model import Cache
from c128_inductor._compat import fail, forbids_graph_breaks, outside_transforms
from c128_inductor.hf._attention import PatchedAttention
from c128_inductor.hf._cache import PagedCacheLayer
from c128_inductor.hf._cache_layers import HOLDS_NOTHING, LaterCacheLayer, UnfilledCacheLayer
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout

# Marks a cache that `generate` was given before it recorded. Any recording is then for drafts.
FOR_DRAFTS = "c128_is_for_drafts"


def is_recording(cache: Any) -> bool:
    return any(getattr(x, "record_past", False) for x in getattr(cache, "layers", ()))


def unfilled_cache() -> DynamicCache:
    return _with_layers(DynamicCache(), UnfilledCacheLayer())


def first_cache(body: Any, arguments: dict[str, Any]) -> tuple[ForwardBatch, DynamicCache]:
    """The plan of a call that keeps tensors, and the new cache that will hold them.

    This reads nothing from the device and makes no pages, so a compiler can trace it.
    """
    layer = _without_pages(body)
    plan = layer.plan_first(arguments, order_of(body))
    return plan, install(DynamicCache(), layer)


def static_cache(body: Any, max_columns: int) -> StaticCache:
    """transformers 5.17 cannot construct one for DeepSeek-V4."""
    cache = object.__new__(StaticCache)
    cache_utils.Cache.__init__(cache, layers=[])
    layer = _new_layer(cache, body, body.device)
    layer.max_columns = max_columns
    install(cache, layer)
    return cache


def paged_layer_of(cache: Any, body: Any, arguments: dict[str, Any]) -> PagedCacheLayer:
    """Our layer in `cache`. It is put there in place, as its owner may pass it again."""
    if not isinstance(cache, DynamicCache | StaticCache):
        fail(
            ValueError,
            "a patched model keeps its own pages in a DynamicCache or a StaticCache, and takes no "
            f"other cache_implementation, got {type(cache).__name__}; for FP8 pages, patch it with "
            "cache_dtype",
        )
    first = next(iter(cache.layers), None)
    if isinstance(first, UnfilledCacheLayer):
        fail(ValueError, HOLDS_NOTHING)
    device = TokenLayout.main_input(arguments).device
    if isinstance(first, PagedCacheLayer) and forbids_graph_breaks():
        first.check_configs(_configs(body))
        return first
    if isinstance(first, PagedCacheLayer):
        attention = next(x for x in body.layers.modules() if "original_config" in vars(x))
        is_empty = not (first.columns or first.pending)
        if first.cache is None or (is_empty and first.made_for != _format(body, device)):
            first.adopt(_cached_layers(body), _new_pages(body, device))
            first.made_for = _format(body, device)
        elif attention not in first.cache._layer_numbers:
            first.adopt(_cached_layers(body), first.cache)
        return first
    layer = _new_layer(cache, body, device)
    if filled := [x for n, x in enumerate(cache.layers) if cache.get_seq_length(n)]:
        layer.take_over(filled, _active_attentions(body), arguments)
    if not forbids_graph_breaks():  # a graph that fails changes no object
        layer.original = vars(cache).copy()
    install(cache, layer)
    return layer


def restore(cache: Any) -> None:
    """After a failure, give `cache` back its own layers if no call of ours has used it."""
    first = next(iter(getattr(cache, "layers", ())), None)
    if not isinstance(first, PagedCacheLayer) or first.original is None:
        return
    if not (first.pending and first.pending.plan.has_run):
        vars(cache).update(first.original)


def _format(body: Any, device: torch.device) -> tuple[Any, ...]:
    """What decides the pages' dtype and device. A cache that is reset may outlive those."""
    return body.dtype, device, vars(body).get("c128_cache_dtype")


@outside_transforms
def _new_pages(body: Any, device: torch.device) -> Cache:
    dtype = vars(body).get("c128_cache_dtype")
    cache = Cache(_cached_layers(body), 1, 1, PagedCacheLayer.reach, dtype)
    for memory in cache.layers:
        if next(memory.buffers()).is_meta:  # an offloaded layer, which runs where the inputs are
            memory.to_empty(device=device)
    return cache


def _without_pages(body: Any) -> PagedCacheLayer:
    layer = PagedCacheLayer(None)
    layer.configs = _configs(body)
    return layer


def _new_layer(cache: Any, body: Any, device: torch.device) -> PagedCacheLayer:
    if forbids_graph_breaks():
        layer = _without_pages(body)
    else:
        layer = PagedCacheLayer(_new_pages(body, device))
        layer.made_for = _format(body, device)
    layer.record_past = is_recording(cache)
    layer.records_prompts = layer.record_past and not getattr(cache, FOR_DRAFTS, False)
    layer.is_compileable = isinstance(cache, StaticCache)
    layer.max_columns = max([0, *(getattr(x, "max_compression_len", 0) for x in cache.layers)])
    has_windows = layer.is_compileable or any(x.is_sliding for x in cache.layers)
    layer.keeps_all = layer.only_slides and not has_windows
    return layer


def _cached_layers(body: Any) -> nn.Module:
    """The attention modules, and the embedding, which tells the dtype."""
    return nn.ModuleList([*_active_attentions(body), body.embed_tokens])


def _active_attentions(body: Any) -> list[PatchedAttention]:
    """One for each `layer_idx` in turn.

    PEFT's copies of a module share its memory. This has the one that its wrapper now stands for.
    """
    active = [getattr(getattr(x, "self_attn", None), "sinks", None) for x in body.layers]
    copies = [x for x in body.modules() if isinstance(x, PatchedAttention)]
    preferred = [x for x in copies if any(x.sinks is sinks for sinks in active)]
    layers = {x.layer_idx: x for x in copies + preferred}
    return [layers[number] for number in sorted(layers)]


def _configs(body: Any) -> list[Any]:
    return [x.config for x in sorted(attentions_of(body), key=lambda x: x.layer_idx)]


def order_of(body: Any) -> list[int]:
    return [x.layer_idx for x in attentions_of(body)]


def attentions_of(body: Any) -> list[PatchedAttention]:
    """One for each `layer_idx`, in the order in which they run."""
    return [*{x.layer_idx: x for x in body.modules() if isinstance(x, PatchedAttention)}.values()]


def install(cache: Any, first: PagedCacheLayer) -> Any:
    later = [LaterCacheLayer(first, number) for number in range(1, len(first.layer_configs()))]
    return _with_layers(cache, first, *later)


def _with_layers(cache: Any, *layers: DynamicLayer) -> Any:
    cache.layers, cache.layer_class_to_replicate, cache.offloading = [*layers], None, False
    return cache
