"""Every private PyTorch API that the package uses, apart from Inductor's in `lowerings`."""

import sys
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree

assert_async = torch._assert_async
assume = torch._check


def fail(kind: type[Exception], message: str) -> NoReturn:
    """Raise `kind`, also under `fullgraph=True`, where a traced `raise` becomes a Dynamo error."""
    if torch.compiler.is_dynamo_compiling():
        _raise_through_dynamo(kind, message)
    raise kind(message)


def _raise_through_dynamo(kind: type[Exception], message: str) -> None:
    """Dynamo runs a constant function for real, and lets an AssertionError from it pass."""
    raise type(kind.__name__, (kind, AssertionError), {"__module__": "builtins"})(message)


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
_raise_through_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


def spell(*numbers: Any) -> str:
    """For a message: numbers that may be symbolic, by their present values, and names."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return ", ".join([x if isinstance(x, str) else f"{guard_scalar(x)}" for x in numbers])


def holds(condition: bool | torch.SymBool) -> bool:
    """A condition on sizes. One that tracing cannot decide is checked when the graph runs."""
    if not torch.compiler.is_compiling():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    assume(condition)
    return True


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and their structure."""
    return _pytree.tree_flatten(tree)


def version_of(x: Tensor) -> int:
    """How often `x`, or a view of the same memory, was changed in place."""
    return x._version


def base_of(x: Tensor) -> Tensor | None:
    return x._base


def known_compile_backends() -> dict[str, Any] | None:
    """Dynamo's entry points by name, or None while Dynamo is not imported."""
    registry = sys.modules.get("torch._dynamo.backends.registry")
    return None if registry is None else registry._BACKENDS


def schema_of(overload: Any) -> torch.FunctionSchema:
    return overload._schema


def ragged_dim(nested: Any) -> int:
    return nested._ragged_idx


def nested_like(
    like: Any, values: Tensor, offsets: Tensor, lengths: Tensor | None, ratio: int = 1
) -> Tensor:
    """A NestedTensor whose shortest and longest lengths are `like`'s over `ratio`, if known.

    The public constructor fails inside an op, and takes these lengths only as Python ints.
    PyTorch keeps each as the row count of an empty tensor, so that it stays symbolic.
    """
    shortest, longest = like._min_seqlen_tensor, like._max_seqlen_tensor
    if ratio != 1:
        shortest = None if shortest is None else shortest.new_empty(shortest.shape[0] // ratio, 0)
        longest = None if longest is None else longest.new_empty(longest.shape[0] // ratio, 0)
    view = torch.ops.aten._nested_view_from_jagged
    return view(values, offsets, like, lengths, 1, shortest, longest)
