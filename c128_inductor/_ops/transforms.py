"""An op's gradient for `torch.func.grad` and `vjp`, which cannot use the registered one."""

from collections.abc import Callable
from typing import Any

import torch


def as_function(
    overload: Any,
    save: Callable[..., None] | None = None,
    gradients: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """The op as an `autograd.Function` of its arguments in order, with the given derivative."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(*args: Any) -> Any:
            return overload(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if save:
                save(ctx, inputs, output)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if gradients is None:
                raise NotImplementedError(f"{overload} has no derivative")
            return gradients(ctx, *grads)

    return Function.apply
