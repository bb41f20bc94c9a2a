"""Sends a module's attention on jagged batches to `jagged_attention`, and leaves the rest alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from c128_inductor._batch.forms import Jagged
from c128_inductor._compat import (
    call_in_mode,
    call_outside_mode,
    function_modes,
    ragged_dim,
    wrap_recomputations,
)
from c128_inductor._functional.jagged import attend
from c128_inductor._functional.multihead import jagged_forward_of
from c128_inductor._ops.helpers import note_declined_sdpa

Model = TypeVar("Model", bound=nn.Module)

# These are routed only when they are given a jagged batch. They leave their fused paths while any
# `TorchFunctionMode` is active, which changes padding rows and refuses strided NestedTensors.
_STOCK_MODULES = (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)

# These need routing only for their norms, in case one is compiled or checkpointed on its own.
_STOCK_DECODERS = (nn.TransformerDecoder, nn.TransformerDecoderLayer)


def route_sdpa(model: Model) -> Model:
    """Serve `model`'s attention on jagged NestedTensors with `jagged_attention`.

    That covers `F.scaled_dot_product_attention` on `[B, H, j, D]`, and `nn.MultiheadAttention` on
    `[B, j, E]`, and so PyTorch's encoders and decoders too. It changes `model` in place and returns
    it. Other calls go to PyTorch as before; `explain` lists the calls of SDPA that do, and why.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    # Checkpointing runs a submodule again during the backward, outside its parent's forward.
    for module in model.modules():
        if isinstance(module, fx.GraphModule):
            _route_graph(module)
        elif isinstance(module, _STOCK_MODULES) or type(module).forward is nn.Transformer.forward:
            _wrap_forward(module, _routed_if_jagged)
        elif module is model or _may_attend(module):
            _wrap_forward(module, _routed)
    return model


def _may_attend(module: nn.Module) -> bool:
    is_pytorchs = type(module).__module__.startswith(("torch.nn.", "torch.jit."))
    return not is_pytorchs or isinstance(module, _STOCK_DECODERS)


def _wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    original: Any = module.forward
    if getattr(original, "func", None) is wrapper:
        return
    if getattr(original, "func", None) is _routed:  # a stock module that release 0.1.0 pickled
        original = original.args[0]
    forwards = [original]
    if getattr(original, "__func__", None) is type(module).forward and original.__self__ is module:
        # Dynamo guards on a stored method's identity, so it would compile each layer anew.
        forwards = [functools.partial(_class_forward, module)]
    if wrapper is _routed_if_jagged:
        forwards.append(jagged_forward_of(original) or forwards[0])
    # A partial can be copied and pickled. transformers reads the signature of `forward`.
    module.forward = functools.update_wrapper(functools.partial(wrapper, *forwards), original)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _route_graph(module: fx.GraphModule) -> None:
    """A graph's `forward` is generated anew for each copy and edit, so its nodes are changed."""
    nodes = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    for node in nodes:
        node.target = _routed_sdpa
    if nodes:
        module.recompile()


def _routed_sdpa(*args: Any, **kwargs: Any) -> Any:
    for x in *args, *kwargs.values():
        if isinstance(x, fx.Proxy):  # unpickling traces the graph's code, and must keep this call
            return x.tracer.create_proxy("call_function", _routed_sdpa, args, kwargs)
    return _routed(F.scaled_dot_product_attention, *args, **kwargs)


def _routed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(mode, _Router) for mode in function_modes()):
        return forward(*args, **kwargs)
    return call_in_mode(_Router(), forward, *args, **kwargs)


def _routed_if_jagged(
    forward: Callable[..., Any], jagged_forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if any(_is_jagged(x) for x in (*args, *kwargs.values())):
        return _routed(jagged_forward, *args, **kwargs)
    modes = function_modes()
    if modes and isinstance(modes[-1], _Router):
        return call_outside_mode(forward, *args, **kwargs)
    return forward(*args, **kwargs)


def _is_jagged(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.jagged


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
        elif torch.compiler.is_dynamo_compiling():
            if func is F.layer_norm:
                return _layer_norm(*args, **kwargs)
            if func is Tensor.values:
                # Dynamo hands over `Tensor`'s method, not the NestedTensor's, which has a backward.
                return args[0].values()
            if func is Tensor.unflatten:
                # Handed this method as a function, Dynamo in torch 2.11 fails on its `super()`.
                return args[0].unflatten(*args[1:], **kwargs)
        return func(*args, **kwargs)


def _layer_norm(input: Any, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch normalises a NestedTensor's values just so, but cannot compile its own backward."""
    if _is_jagged(input) and ragged_dim(input) == 1 and len(normalized_shape) <= input.dim() - 2:
        values = F.layer_norm(input.values(), normalized_shape, *args, **kwargs)
        return Jagged("input", input).unpack(values)
    return F.layer_norm(input, normalized_shape, *args, **kwargs)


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
        if not _is_jagged(x) or x.dim() != 4 or ragged_dim(x) != 2:
            return "it takes jagged NestedTensors [B, H, j, D]"
    if attn_mask is not None:
        return "it takes no mask"
    if value.shape[1] != key.shape[1]:
        return "it takes as many heads of values as of keys"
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
    if not torch.compiler.is_compiling():
        # A checkpointed function runs again in the backward, outside every module's forward.
        wrap_recomputations(_routed)
    q, k, v = (narrow_as_sdpa(x).transpose(1, 2) for x in (query, key, value))
    out, _ = attend(q, k, v, causal=is_causal, scale=scale, dropout_p=dropout_p, align_ends=False)
    return out.transpose(1, 2)


def narrow_as_sdpa(x: Tensor) -> Tensor:
    """What autocast does to the inputs of PyTorch's own attention."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x
