"""Indexing a captured tensor inside a mod."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from c128_inductor._compat import fail


def with_indexed_dims_first(x: Tensor, index: Any) -> tuple[Tensor, list[Any]]:
    """For `x[index]`: a view of `x` that has the ints and slices applied, and the indices that are
    left, which are for the view's first dimensions."""
    parts = list(index) if isinstance(index, tuple) else [index]
    named = len([part for part in parts if part is not None and part is not ...])
    if named > x.dim():
        fail(IndexError, f"a mod gives {named} indices to a tensor of {x.dim()} dimensions")
    static, indices, dims, dim = [], [], [], 0
    for part in parts:
        if part is ...:
            dim += x.dim() - named
        elif part is None or isinstance(part, slice):
            dim += 1
        elif not isinstance(part, (int, torch.SymInt)):
            indices.append(part)
            dims.append(dim)
            part, dim = slice(None), dim + 1
        static.append(part)
    if len(indices) < len(parts):
        x = x[tuple(static)].movedim(dims, list(range(len(dims))))
    return x, indices


class IndexWithoutReading(TorchFunctionMode):
    """PyTorch indexes with a 0-d tensor by reading its value, which Dynamo cannot do."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is Tensor.__getitem__ or func is operator.getitem:  # the latter in an export
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(part, Tensor) for part in parts):
                return torch.ops.aten.index(*with_indexed_dims_first(*args))
        return func(*args, **(kwargs or {}))
