"""Switches a model to `attn_implementation="c128"`, and adds what the interface does not carry."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from c128_inductor._compat import assume, is_dynamic
from c128_inductor.hf._interface import NAME, POSITIONS

# These compute a bias from the distance between a query and a key alone.
_RELATIVE = ("T5Attention", "MT5Attention")


def switch(model: nn.Module) -> None:
    parts = _parts(model)
    for part in parts:  # all are noted first, since setting one sets those inside it
        vars(part).setdefault("c128_original", part.config._attn_implementation)
    for part in parts:
        part.set_attn_implementation(NAME)
    for module in model.modules():
        if hasattr(module, "c128_hook"):
            continue
        if type(module).__name__ in _RELATIVE:
            module.compute_bias = functools.partial(_bias_by_distance, module)  # type: ignore[assignment]
            _add_hook(module, _skip_zero_bias)
        elif module in parts and (index := _positions_index(module)) is not None:
            _add_hook(module, functools.partial(_hand_on_positions, index))


def switch_back(model: nn.Module) -> None:
    for part in _parts(model):
        original = vars(part).pop("c128_original", part.config._attn_implementation)
        default = original == NAME and part.get_correct_attn_implementation(None)
        part.set_attn_implementation(default or original)
    for module in model.modules():
        if hook := vars(module).pop("c128_hook", None):
            hook.remove()
            vars(module).pop("compute_bias", None)


def _parts(model: nn.Module) -> list[Any]:
    """The models within `model` that use the interface, from the outermost in."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if parts := [part for part in models if part._can_set_attn_implementation()]:
        return parts
    raise TypeError(
        "model must be or hold a transformers model that uses the attention interface, "
        f"got {type(model).__name__}"
    )


def _add_hook(module: Any, hook: Any) -> None:
    module.c128_hook = module.register_forward_pre_hook(hook, with_kwargs=True)


def _positions_index(model: nn.Module) -> int | None:
    """Where an innermost model takes `position_ids`, if it hands unknown arguments on."""
    parameters = inspect.signature(model.forward).parameters
    is_innermost = sum(isinstance(module, PreTrainedModel) for module in model.modules()) == 1
    hands_on = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    if is_innermost and hands_on and "position_ids" in parameters:
        return list(parameters).index("position_ids")
    return None


def _hand_on_positions(index: int, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Some models, such as ModernBERT, give their `position_ids` to neither interface."""
    positions = args[index] if index < len(args) else kwargs.get("position_ids")
    if positions is None or model.config._attn_implementation != NAME:
        return None
    if is_dynamic(positions.shape[-1]):  # transformers cannot trace a length that might be zero
        assume(positions.shape[-1] >= 1)
    return args, kwargs | {POSITIONS: positions}


def _bias_by_distance(
    module: Any, query_length: int, key_length: int, device: Any = None, past_seen_tokens: Any = 0
) -> Tensor:
    """`[H, T + T_kv - 1]`, a value for each diagonal of the `[1, H, T, T_kv]` that T5 makes."""
    compute = type(module).compute_bias
    if module.config._attn_implementation != NAME:
        return compute(module, query_length, key_length, device, past_seen_tokens)
    last_query = past_seen_tokens + query_length - 1
    return compute(module, 1, query_length + key_length - 1, device, last_query)[0, :, 0]


def _skip_zero_bias(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """T5's cross attention would make `[1, H, T, T_kv]` zeros. An empty bias stands for them."""
    has_bias = module.has_relative_attention_bias or kwargs.get("position_bias") is not None
    if has_bias or len(args) != 1 or module.config._attn_implementation != NAME:
        return None
    return args, kwargs | {"position_bias": args[0].new_empty(0, 0)}
