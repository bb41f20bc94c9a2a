"""Patches a model. A sparse one gets our attention modules, and wrappers that plan each call."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers import DeepseekV4Model
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

from c128_inductor._cache.settings import check_dtype
from c128_inductor._checks import FLOATS, check_flag
from c128_inductor._old_names import find_moved
from c128_inductor.hf import _forward as wrappers
from c128_inductor.hf import _indexer, _latent, _latent_plan, _small_steps
from c128_inductor.hf._attention import PatchedAttention
from c128_inductor.hf._rotary import TransformersRotary
from c128_inductor.hf._switch import switch, switch_back
from c128_inductor.nn import CompressedAttention

Model = TypeVar("Model", bound=nn.Module)

__getattr__ = functools.partial(find_moved, __name__)

# These are kept on the body.
_SETTINGS = (
    "c128_cache_dtype",
    "c128_trains_indexer",
    "c128_has_warned",
    "c128_has_warned_of_labels",
    "c128_has_warned_of_positions",
)


def patch(
    model: Model,
    *,
    train_indexer: bool = False,
    quantize_keys: bool = False,
    cache_dtype: torch.dtype | None = None,
) -> Model:
    """Have `model` attend with our kernels, in place. Its weights and their names stay as they are.

    `model` is a transformers model, or holds one, as PEFT's wrappers do. DeepSeek-V4,
    DeepSeek-V3.2 and GLM-5 get our layers, and any other model that uses the attention interface
    `attn_implementation="c128"`.

    Args:
        train_indexer: add the indexers' loss to the model's. It reaches their parameters alone.
        quantize_keys: round DeepSeek-V4's keys as the serving engines do.
        cache_dtype: the `dtype` of the `Cache` that DeepSeek-V4 makes for itself, as in `generate`.
    """
    check_flag("train_indexer", train_indexer)
    check_flag("quantize_keys", quantize_keys)
    if not (bodies := _bodies(model)):
        if quantize_keys or cache_dtype is not None:
            name = "quantize_keys" if quantize_keys else "cache_dtype"
            raise ValueError(f"{name} needs a DeepSeek-V4 model, got {type(model).__name__}")
        if latent := _bodies(model, _latent.BODIES):
            _patch_latent(model, latent, train_indexer)
        else:
            _check_ordinary(model, train_indexer)
            switch(model)
        return model
    needed = {"attention_mask", "position_ids", "use_cache", wrappers.CACHE}
    if missing := needed - {*wrappers.PARAMETERS}:
        raise ValueError(
            f"the layout of transformers {transformers.__version__} is unknown: "
            f"DeepseekV4Model.forward takes no {', '.join(sorted(missing))}"
        )
    attentions = [attention for body in bodies for attention in _attentions(body)]
    layers = {x: _layer_for(x) for x in attentions if not isinstance(x, PatchedAttention)}
    configs = [replace(layers.get(x, x).config, quantize_keys=quantize_keys) for x in attentions]
    check_dtype("cache_dtype", cache_dtype, configs)
    for body in bodies if train_indexer else []:
        _check_trainable(model, body)

    for attention, layer in layers.items():  # every layer is accepted before any is changed
        _set_class(attention, PatchedAttention)
        attention.original_config, attention.rotary_emb = attention.config, layer.rotary_emb
    for attention, config in zip(attentions, configs, strict=True):
        attention.config = config
    for body in bodies:
        body.c128_cache_dtype, body.c128_trains_indexer = cache_dtype, train_indexer
        _set_indexer_training(body, train_indexer)
        for module in body.modules():
            if "forward" not in vars(module):  # one that someone else has replaced stays theirs
                module.__class__ = _small_steps.PATCHED.get(type(module), type(module))
        for module, name, wrapper in _wrapped_methods(model, body):
            _wrap(module, name, wrapper, body)
        for module in body, *_heads(model, body):
            if "c128_hook" not in vars(module):
                hook = functools.partial(wrappers.plan_ahead, body)
                module.c128_hook = module.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def unpatch(model: Model) -> Model:
    """Restore transformers' own attention, in place."""
    bodies = _bodies(model, (DeepseekV4Model, *_latent.BODIES))
    if not bodies:
        switch_back(model)
    for body in bodies:
        _set_indexer_training(body, False)
        for module in body.modules():
            _restore_class(module, _latent.PATCHED | _small_steps.PATCHED)
        for attention in _attentions(body) if wrappers.is_patched(body) else []:
            _set_class(attention, DeepseekV4Attention)
            attention.config = attention.original_config
            del attention.original_config, attention.rotary_emb
        for module, name, wrapper in _wrapped_methods(model, body):
            _unwrap(module, name, wrapper)
        for module in body, *_heads(model, body):
            if hook := vars(module).pop("c128_hook", None):
                hook.remove()
        for name in _SETTINGS:
            vars(body).pop(name, None)
    return model


def _patch_latent(model: nn.Module, bodies: list[Any], train_indexer: bool) -> None:
    attentions: list[Any] = [
        x for body in bodies for x in body.modules() if isinstance(x, (*_latent.PATCHED,))
    ]
    for attention in attentions:
        if type(attention) not in (*_latent.PATCHED, *_latent.PATCHED.values()):
            raise ValueError(
                f"the layout of {type(attention).__name__} is unknown: patch transformers' own "
                "attention, before it is sharded"
            )
        if attention.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, got {attention.attention_dropout}")
    for body in bodies if train_indexer else []:
        _check_trainable(model, body)

    for attention in attentions:
        _set_class(attention, _latent.PATCHED.get(type(attention), type(attention)))
    for body in bodies:
        body.c128_trains_indexer = train_indexer
        _set_indexer_training(body, train_indexer)
        for module, name, wrapper in _wrapped_methods(model, body):
            _wrap(module, name, wrapper, body)


def _check_ordinary(model: nn.Module, train_indexer: bool) -> None:
    for module in model.modules() if isinstance(model, nn.Module) else []:
        if hasattr(module, "kv_b_proj") and getattr(module, "indexer", None) is not None:
            raise ValueError(
                f"{type(module).__name__} is not served: of the latent sparse models, patch takes "
                "deepseek_v32 and glm_moe_dsa"
            )
    if train_indexer:
        raise ValueError(
            "train_indexer needs a DeepSeek-V4 model, a DeepSeek-V3.2 or a GLM-5, "
            f"got {type(model).__name__}"
        )


def _wrapped_methods(model: nn.Module, body: nn.Module) -> list[tuple[Any, str, Any]]:
    if isinstance(body, _latent.BODIES):
        heads = [(x, _forward_name(x), _latent_plan.head_forward) for x in _heads(model, body)]
        return [(body, _forward_name(body), _latent_plan.body_forward), *heads]
    methods: list[tuple[Any, str, Any]] = [(body, _forward_name(body), wrappers.body_forward)]
    for head in _heads(model, body):
        methods += [
            (head, _forward_name(head), wrappers.head_forward),
            (head, "prepare_inputs_for_generation", wrappers.prepare_inputs),
            (head, "_prepare_cache_for_generation", wrappers.prepare_cache),
            (head, "_prepare_static_cache", wrappers.prepare_static_cache),
        ]
    return [method for method in methods if hasattr(*method[:2])]


def _sparse_layers(body: nn.Module) -> list[Any]:
    layers = [module for module in body.modules() if isinstance(module, (*_indexer.TRAINING,))]
    return [layer for layer in layers if _indexer.indexer_of(layer) is not None]


def _check_trainable(model: nn.Module, body: nn.Module) -> None:
    if not _heads(model, body):
        raise ValueError(f"train_indexer needs a model that has a loss, got {type(model).__name__}")
    for layer in _sparse_layers(body):
        if type(layer) not in (*_indexer.TRAINING, *_indexer.TRAINING.values()):
            raise ValueError(
                f"train_indexer needs plain decoder layers, got {type(layer).__name__}: patch the "
                "model before it is sharded"
            )


def _set_indexer_training(body: nn.Module, trains: bool) -> None:
    """An indexer that is wholly frozen, as PEFT leaves it, is thawed."""
    for layer in _sparse_layers(body):
        if trains:
            _set_class(layer, _indexer.TRAINING.get(type(layer), type(layer)))
            weights = list(_indexer.indexer_of(layer).parameters())
            for weight in [] if any(x.requires_grad for x in weights) else weights:
                weight.requires_grad_(weight.dtype in FLOATS)
        else:
            _restore_class(layer, _indexer.TRAINING)


def _bodies(model: nn.Module, kinds: Any = DeepseekV4Model) -> list[Any]:
    modules = model.modules() if isinstance(model, nn.Module) else []
    return [module for module in modules if isinstance(module, kinds)]


def _heads(model: nn.Module, body: nn.Module) -> list[nn.Module]:
    owners = [module for module in model.modules() if body in module.children()]
    return [owner for owner in owners if isinstance(owner, transformers.GenerationMixin)]


def _attentions(body: nn.Module) -> list[Any]:
    return [module for module in body.modules() if isinstance(module, DeepseekV4Attention)]


def _layer_for(attention: Any) -> CompressedAttention:
    rope: Any = attention.config.rope_parameters[attention.rope_layer_type]
    if type(attention) is not DeepseekV4Attention:
        raise ValueError(
            f"the layout of {type(attention).__name__} is unknown: patch a plain "
            "DeepseekV4Attention, before it is sharded"
        )
    if rope.get("rope_type", "default") in ("default", "yarn"):
        return CompressedAttention.from_hf(attention)
    layer = CompressedAttention._sharing(attention, rope_parameters=None)
    layer.rotary_emb = TransformersRotary(attention)  # type: ignore[assignment]
    return layer


def _set_class(module: Any, kind: type) -> None:
    module.__class__ = kind
    if (name := _forward_name(module)) in vars(module):
        setattr(module, name, kind.forward.__get__(module))  # type: ignore[attr-defined]


def _restore_class(module: nn.Module, replacements: dict[type, type]) -> None:
    for original, ours in replacements.items():
        if type(module) is ours:
            _set_class(module, original)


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
