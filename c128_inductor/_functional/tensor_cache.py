"""A memo for functions of tensors."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from c128_inductor._compat import base_of, flatten, version_of

_CAPACITY = 256

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Memo(NamedTuple):
    result: Any
    states: list[Hashable]  # `_states` of the arguments, and then of the result
    watchers: list[weakref.ref[Tensor]]  # each drops the memo when its argument dies


def tensor_cache(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Remember the last 256 results of `function`, by tensors' identity and other values' equality.

    A result is dropped when it or an argument is changed in place, by `requires_grad_` too, or when
    an argument dies. Writes that PyTorch does not count go unseen, such as those through `.data`
    and those of fused optimizers.

    The function just runs for inference tensors, which count no changes, for unhashable arguments,
    during CUDA graph capture and under `torch.compile`.
    """
    memos: OrderedDict[Hashable, _Memo] = OrderedDict()

    @functools.wraps(function)
    def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or _is_capturing():
            return function(*args, **kwargs)
        tensors, key = _tensors((args, kwargs)), _key((args, kwargs))
        if key is None or any(x.is_inference() for x in tensors):
            return function(*args, **kwargs)

        states = _states(tensors)
        memo = memos.pop(key, None)
        if memo is None or memo.states != states + _states(memo.result):
            result = function(*args, **kwargs)
            if _would_keep_alive(result, tensors) or any(
                x.is_inference() for x in _tensors(result)
            ):
                return result
            watchers = [weakref.ref(x, lambda _: memos.pop(key, None)) for x in tensors]
            memo = _Memo(result, states + _states(result), watchers)
        memos[key] = memo
        if len(memos) > _CAPACITY:
            memos.popitem(last=False)
        return memo.result

    return cached


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _key(arguments: Any) -> Hashable | None:
    """The key includes the grad and autocast modes, since the result depends on them."""
    leaves, structure = flatten(arguments)
    values = tuple((type(x), id(x) if isinstance(x, Tensor) else x) for x in leaves)
    autocast = [
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")
    ]
    key: Any = values, structure, torch.is_grad_enabled(), *autocast
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in flatten(tree)[0] if isinstance(x, Tensor)]


def _states(tree: Any) -> list[Hashable]:
    """What shows that a tensor was changed: `requires_grad_` and `Module.to` count no write."""
    return [(version_of(x), x.requires_grad, x.dtype, x.device) for x in _tensors(tree)]


def _would_keep_alive(result: Any, arguments: list[Tensor]) -> bool:
    """Whether the result is an argument, a view of one, or holds them for a backward pass."""
    return any(
        x.grad_fn is not None or any(x is given or base_of(x) is given for given in arguments)
        for x in _tensors(result)
    )
