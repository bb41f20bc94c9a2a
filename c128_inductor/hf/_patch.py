"""Patches a model. DeepSeek-V4 gets our attention modules, and a plan for each call's batch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import DeepseekV4Model, DynamicCache
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

from c128_inductor._batch.batch import DEFAULT_RATIO
from c128_inductor._compat import fail, skip_when_outermost
from c128_inductor.hf._attention import ForwardBatch, PatchedAttention
from c128_inductor.hf._cache import paged_layer_of, unfilled_cache
from c128_inductor.hf._sequences import TokenLayout
from c128_inductor.hf._switch import switch, switch_back
from c128_inductor.nn import CompressedAttention

Model = TypeVar("Model", bound=nn.Module)

_PARAMETERS = list(inspect.signature(DeepseekV4Model.forward).parameters)[1:]
_CACHE_NAMES = ("cache", "past_key_values")  # newer transformers take both names
_CACHE = next((name for name in _CACHE_NAMES if name in _PARAMETERS), "cache")


def patch(model: Model) -> Model:
    """Have `model` attend with our kernels, in place. Its weights and their names stay as they are.

    `model` is a transformers model, or holds one, as PEFT's wrappers do. DeepSeek-V4 gets our
    layers, and any other model that uses the attention interface `attn_implementation="c128"`.
    """
    if not _bodies(model):
        switch(model)
        return model
    bodies = [body for body in _bodies(model) if not _is_patched(body)]
    if missing := {"attention_mask", "position_ids", "use_cache", _CACHE} - {*_PARAMETERS}:
        raise ValueError(
            f"the layout of transformers {transformers.__version__} is unknown: "
            f"DeepseekV4Model.forward takes no {', '.join(sorted(missing))}"
        )
    layers = {
        attention: _layer_for(attention) for body in bodies for attention in _attentions(body)
    }

    for attention, layer in layers.items():  # every layer is accepted before any is changed
        _set_class(attention, PatchedAttention)
        attention.original_config, attention.config = attention.config, layer.config
        attention.rotary_emb = layer.rotary_emb
    for body in bodies:
        _wrap(body, _forward_name(body), _forward, body)
        for owner in _generators(model, body):
            _wrap(owner, "prepare_inputs_for_generation", _prepare_inputs, body)
        for module in body, *_generators(model, body):
            hook = functools.partial(_plan_ahead, body)
            module.c128_hook = module.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def unpatch(model: Model) -> Model:
    """Restore transformers' own attention, in place."""
    if not _bodies(model):
        switch_back(model)
    for body in filter(_is_patched, _bodies(model)):
        for attention in _attentions(body):
            _set_class(attention, DeepseekV4Attention)
            attention.config = attention.original_config
            del attention.original_config, attention.rotary_emb
        _unwrap(body, _forward_name(body), _forward)
        for owner in _generators(model, body):
            _unwrap(owner, "prepare_inputs_for_generation", _prepare_inputs)
        for module in body, *_generators(model, body):
            if hook := vars(module).pop("c128_hook", None):
                hook.remove()
    return model


def _forward(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """Plans the batch once for all the layers, and keeps transformers from building a mask."""
    if not _is_patched(body):  # unpatched, but another library's wrapper still calls this
        return inner(*args, **kwargs)
    arguments = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    _check_options(body, arguments)
    given = [arguments.pop(name) for name in _CACHE_NAMES if name in arguments]
    cache = next((cache for cache in given if cache is not None), None)
    plan = arguments.get("c128_plan")
    if plan is None and cache is None:
        plan, cache = _first_plan(body, arguments)
    elif plan is None:
        plan = _cached_plan(body, cache, arguments)
    ours = {"attention_mask": {"sliding_attention": None}, "use_cache": False, _CACHE: cache}
    return inner(**arguments | ours | {"c128_plan": plan})


def _check_options(body: Any, arguments: dict[str, Any]) -> None:
    if arguments.get("output_attentions", body.config.output_attentions):
        fail(ValueError, "a patched model has no output_attentions: it never forms the weights")
    if arguments.get("is_causal", getattr(body.config, "is_causal", None)) is False:
        fail(ValueError, "a patched model is causal, got is_causal=False")


def _first_plan(body: Any, arguments: dict[str, Any]) -> tuple[ForwardBatch, Any]:
    """The batch and the cache for a call that was given no cache.

    `use_cache` is on by default, also in calls that cannot fill one. Those get an unfilled cache.
    """
    layout, use_cache = TokenLayout(arguments), arguments.get("use_cache")
    use_cache = body.config.use_cache if use_cache is None else use_cache
    can_store = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if use_cache and can_store and layout.starts().sum(1).max() <= 1:
        return _cached_plan(body, cache := DynamicCache(), arguments), cache
    ratios = {attention.config._ratio or DEFAULT_RATIO for attention in _attentions(body)}
    return ForwardBatch(layout.batch(sorted(ratios))), unfilled_cache() if use_cache else None


@torch.compiler.disable  # the page allocator runs on the CPU, outside any graph
def _cached_plan(body: Any, cache: Any, arguments: dict[str, Any]) -> ForwardBatch:
    _check_options(body, arguments)  # before the cache counts the tokens
    layer = paged_layer_of(cache, body, TokenLayout.main_input(arguments).device)
    return layer.plan(TokenLayout(arguments, layer.columns))


def _prepare_inputs(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """Plan a `generate` step here, just before `forward` and so outside any compiled graph."""
    inputs = inner(*args, **kwargs)
    if _is_patched(body) and inputs.get(_CACHE) is not None:
        inputs["c128_plan"] = _cached_plan(body, inputs[_CACHE], inputs)
    return inputs


@skip_when_outermost
def _plan_ahead(body: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Plan a cached call in a forward pre-hook, which runs before any compiled graph begins."""
    arguments = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
    cache = arguments.get(_CACHE, arguments.get("past_key_values"))
    if cache is None or "c128_plan" in kwargs or not hasattr(body, "c128_hook"):
        return None
    return args, kwargs | {"c128_plan": _cached_plan(body, cache, arguments)}


def _bodies(model: nn.Module) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else []
    return [module for module in modules if isinstance(module, DeepseekV4Model)]


def _generators(model: nn.Module, body: nn.Module) -> list[nn.Module]:
    owners = [module for module in model.modules() if body in module.children()]
    return [owner for owner in owners if isinstance(owner, transformers.GenerationMixin)]


def _attentions(body: nn.Module) -> list[Any]:
    return [module for module in body.modules() if isinstance(module, DeepseekV4Attention)]


def _is_patched(body: nn.Module) -> bool:
    return any(isinstance(module, PatchedAttention) for module in body.modules())


def _layer_for(attention: Any) -> CompressedAttention:
    if type(attention) is not DeepseekV4Attention:
        raise ValueError(
            f"the layout of {type(attention).__name__} is unknown: patch a plain "
            "DeepseekV4Attention, before it is sharded"
        )
    return CompressedAttention.from_hf(attention)


def _set_class(attention: Any, kind: type) -> None:
    attention.__class__ = kind
    if (name := _forward_name(attention)) in vars(attention):
        setattr(attention, name, kind.forward.__get__(attention))  # type: ignore[attr-defined]


def _forward_name(module: nn.Module) -> str:
    """Accelerate's hooks take the place of `forward`, and call it under another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _wrap(module: nn.Module, name: str, wrapper: Callable[..., Any], body: nn.Module) -> None:
    """A partial, unlike a closure, follows the module through `deepcopy` and pickling."""
    inner = getattr(module, name)
    if getattr(inner, "func", None) is not wrapper:
        setattr(
            module, name, functools.update_wrapper(functools.partial(wrapper, inner, body), inner)
        )


def _unwrap(module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
    outer = getattr(module, name)
    if getattr(outer, "func", None) is wrapper:
        delattr(module, name)
        if getattr(module, name, None) != outer.args[0]:
            setattr(module, name, outer.args[0])
