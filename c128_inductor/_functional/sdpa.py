"""Sends a module's `scaled_dot_product_attention` on NestedTensors to `jagged_attention`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from c128_inductor._compat import function_modes, ragged_dim
from c128_inductor._functional.jagged import attend
from c128_inductor._ops.helpers import note_declined_sdpa

Model = TypeVar("Model", bound=torch.nn.Module)


def route_sdpa(model: Model) -> Model:
    """Serve `model`'s calls of `F.scaled_dot_product_attention` on `[B, H, j, D]` NestedTensors.

    It changes `model` in place and returns it. Other modules, dense calls, and calls with dropout
    or a mask go to PyTorch as before; `explain` lists the calls of `model` that do, and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    # Checkpointing runs a submodule again during the backward, outside its parent's forward.
    for module in model.modules():
        is_stock = type(module).__module__.startswith("torch.nn.")
        is_routed = getattr(module.forward, "func", None) is _routed
        if (module is model or not is_stock) and not is_routed:
            # A partial can be copied and pickled. transformers reads the signature of `forward`.
            routed = functools.partial(_routed, module.forward)
            module.forward = functools.update_wrapper(routed, module.forward)
    return model


def _routed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, _Router) for mode in function_modes()):
        return forward(*args, **kwargs)
    with _Router():
        return forward(*args, **kwargs)


class _Router(TorchFunctionMode):
    """Sees the calls of the thread that entered it, and Dynamo traces through it."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            reason = _declines(*args, **kwargs)
            if reason is None:
                return _serve(*args, **kwargs)
            note_declined_sdpa(reason)
        elif torch.compiler.is_dynamo_compiling() and func is Tensor.unflatten:
            # Handed this method as a function, Dynamo in torch 2.11 fails on its `super()`.
            return args[0].unflatten(*args[1:], **kwargs)
        return func(*args, **kwargs)


def _declines(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> str | None:
    for x in query, key, value:
        if x.layout != torch.jagged or x.dim() != 4 or ragged_dim(x) != 2:
            return "it takes jagged NestedTensors [B, H, j, D]"
    if attn_mask is not None:
        return "it takes no mask"
    if dropout_p != 0:
        return "it has no dropout"
    if value.shape[1] != key.shape[1] or value.shape[3] != key.shape[3]:
        return "it takes values of the keys' shape"
    if key.shape[1] != query.shape[1] and not enable_gqa:
        return "the head counts differ, and enable_gqa is not set"
    return None


def _serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    q, k, v = (_autocast(x).transpose(1, 2) for x in (query, key, value))
    return attend(q, k, v, causal=is_causal, scale=scale, align_ends=False)[0].transpose(1, 2)


def _autocast(x: Tensor) -> Tensor:
    """What autocast does to the inputs of PyTorch's own attention."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
