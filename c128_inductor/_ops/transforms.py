"""An op under `torch.func`: its gradient, as the registered one cannot serve, and its `vmap`."""

from collections.abc import Callable
from typing import Any

import torch

from c128_inductor._compat import flatten, is_eager, is_under_func_grad, map_trees


def as_function(
    overload: Any,
    save: Callable[..., None] | None = None,
    gradients: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """The op as an `autograd.Function` of its arguments in order, with the given derivative."""

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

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


def refuse_gradient_through_mods(arguments: dict[str, Any]) -> None:
    """Their op takes a list of tensors, in which a `Function` would miss the gradients."""
    if not (is_under_func_grad() and is_eager() and torch.is_grad_enabled()):
        return
    if any(isinstance(x, torch.Tensor) and x.requires_grad for x in flatten(arguments)[0]):
        raise NotImplementedError(
            "torch.func.grad, vjp and jacrev do not go through a mod, softcap or dropout_p: use "
            "torch.autograd.grad"
        )


def vmap_by_loop(overload: Any) -> Callable[..., Any]:
    """A rule that calls the op for each sample. PyTorch's own loop takes no optional results."""

    def rule(info: Any, in_dims: Any, *args: Any) -> Any:
        def sample(n: int) -> Any:
            return map_trees(lambda x, dim: x if dim is None else x.select(dim, n), args, in_dims)

        if not info.batch_size:
            raise ValueError(f"vmap over {overload} needs at least one sample")
        samples = [overload(*sample(n)) for n in range(info.batch_size)]
        results = map_trees(lambda *xs: None if xs[0] is None else torch.stack(xs), *samples)
        return results, map_trees(lambda x: None if x is None else 0, results)

    return rule
