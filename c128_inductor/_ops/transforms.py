"""An op beyond plain autograd: under `torch.func`, and differentiated twice."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from c128_inductor._compat import flatten, map_trees


def as_function(
    overload: Any, save: Callable[..., None], gradients: Callable[..., Any]
) -> Callable[..., Any]:
    """The op as an `autograd.Function` of its arguments in order, with the given derivative."""

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*args: Any) -> Any:
            return overload(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, inputs, output)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            return gradients(ctx, *grads)

    return Function.apply


def differentiable(
    kernel: Callable[..., Any], formula: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    """`kernel(**arguments)`, with the derivative of `formula`, which gives the same in ATen ops."""
    leaves, structure = flatten(arguments)
    places = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    constants = [None if n in places else x for n, x in enumerate(leaves)]
    result_structure: Any = None

    def call(function: Callable[..., Any], tensors: Sequence[Any]) -> tuple[Any, ...]:
        nonlocal result_structure
        given = _replaced(constants, places, tensors)
        results, result_structure = flatten(function(**structure.unflatten(given)))
        return tuple(results)

    def save(ctx: Any, inputs: tuple[Any, ...], _: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, *grads: Any) -> Any:
        return tuple(
            vjp(lambda xs: call(formula, xs), ctx.saved_tensors, ctx.needs_input_grad, grads)
        )

    function = as_function(lambda *tensors: call(kernel, tensors), save, gradients)
    results = function(*(leaves[n] for n in places))
    return result_structure.unflatten(results)


def vjp(
    function: Callable[..., Any], inputs: Sequence[Any], needs: Sequence[bool], grads: Sequence[Any]
) -> list[Any]:
    """The gradient of each of the `inputs` that `needs` one, given those of some of the results."""
    places = [n for n, is_needed in enumerate(needs) if is_needed]
    given = [n for n, grad in enumerate(grads) if grad is not None]

    def reduced(*needed: Any) -> list[Any]:
        results = function(_replaced(inputs, places, needed))
        return [results[n] for n in given]

    if not given:
        return [None] * len(inputs)
    pull = torch.func.vjp(reduced, *(inputs[n] for n in places))[1]
    return _replaced([None] * len(inputs), places, pull([grads[n] for n in given]))


def _replaced(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, values, strict=True))
    return [new.get(n, x) for n, x in enumerate(items)]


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
