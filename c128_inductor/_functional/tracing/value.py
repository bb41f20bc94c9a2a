"""The stand-in that a mod computes with, which records each op as nodes of a program."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from c128_inductor._compat import flatten, op_name
from c128_inductor._functional.tracing.functions import FUNCTIONS
from c128_inductor._functional.tracing.indexing import with_indexed_dims_first
from c128_inductor.kernels.attention.mods import nodes
from c128_inductor.kernels.attention.mods.nodes import BOOL, FLOAT, INT32, INT64, Node
from c128_inductor.kernels.attention.mods.program import INPUTS, Program

# A mod may take a short row of a captured tensor, as for a dot product. The code is unrolled.
_MOST_ELEMENTS = 256

_IN_PLACE = re.compile(r"([a-z]\w*)_|__i(?!nvert)(\w+)__")  # such as `add_` and `__iadd__`

_COMPUTED_AS = {
    torch.bool: BOOL,
    **dict.fromkeys([torch.uint8, torch.int8, torch.int16, torch.int32], INT32),
    torch.int64: INT64,
    **dict.fromkeys([torch.float16, torch.bfloat16, torch.float32, torch.float64], FLOAT),
}
_SHOWN_AS = {BOOL: torch.bool, INT32: torch.int32, INT64: torch.int64, FLOAT: torch.float32}


class Trace:
    """One run of the mods. `unbind` gives their arguments, as it does for the tensor that takes
    this object's place under Dynamo."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.captured = device, list[Tensor]()
        self.is_grad_enabled = torch.is_grad_enabled()

    def unbind(self) -> list["Value"]:
        return [Value(self, Node("input", dtype, value=name)) for name, dtype in INPUTS.items()]

    def load(self, tensor: Tensor, indices: Sequence[Node]) -> Node:
        if tensor.is_nested:
            raise TypeError("a mod cannot read a NestedTensor: capture its values and offsets")
        if tensor.device != self.device:
            if tensor.dim() or not tensor.is_cpu:
                raise ValueError(
                    f"a tensor that a mod reads must be on {self.device}, got {tensor.device}"
                )
            tensor = tensor.to(self.device)
        numbers = [number for number, x in enumerate(self.captured) if x is tensor]
        if not numbers:
            numbers = [len(self.captured)]
            self.captured.append(tensor)
        return Node("load", _computed_as(tensor.dtype), *indices, value=numbers[0])

    def operand(self, x: Any) -> Any:
        """A node, an array of nodes, or else `x` itself."""
        if isinstance(x, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            kinds = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64}
            x = torch.scalar_tensor(x, dtype=kinds.get(type(x), torch.bool), device=self.device)
        if isinstance(x, Tensor):
            x = Row(self, x, [])
        if isinstance(x, np.generic):
            return x.item()
        return x.nodes if isinstance(x, Value) else x

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        bare = name.strip("_")
        if in_place := _IN_PLACE.fullmatch(name):
            if type(args[0]) is not Value:
                raise TypeError(
                    f"a mod cannot use {name} on a captured tensor, which it would change"
                )
            args[0].nodes = self.call(in_place[1] or in_place[2], args, kwargs).nodes
            return args[0]
        if bare not in FUNCTIONS and bare.removeprefix("r") in FUNCTIONS:  # such as `__rsub__`
            bare, args = bare.removeprefix("r"), args[::-1]
        if bare in ("min", "max") and len(args) == 2 and isinstance(args[1], (Value, Tensor)):
            bare += "imum"
        if bare not in FUNCTIONS and bare not in _METHODS:
            _refuse(name)
        try:
            if bare in _METHODS:
                return _METHODS[bare](self, *args, **kwargs)
            return self.map(FUNCTIONS[bare], *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"a mod cannot use {name} in this way: {error}") from error

    def map(self, function: Callable[..., Node], *args: Any, **kwargs: Any) -> "Value":
        def apply(*operands: Any) -> Node:
            named = zip(kwargs, operands[len(args) :], strict=True)
            return function(*operands[: len(args)], **dict(named))

        operands = [self.operand(x) for x in (*args, *kwargs.values())]
        if any(isinstance(x, np.ndarray) for x in operands):
            return Value(self, np.frompyfunc(apply, len(operands), 1)(*operands))
        return Value(self, apply(*operands))


class Value:
    """A scalar, or a short vector, with the methods and operators of a tensor."""

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the op to this class

    def __init__(self, trace: Trace, nodes: Any) -> None:
        self.trace, self.nodes = trace, nodes  # a node, or an array of them

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace = next(x.trace for x in flatten([args, kwargs])[0] if isinstance(x, Value))
        namespace, name = op_name(func)
        if namespace == "c128":  # the op that the mods are for, given their results
            program = Program(*(_scalar(x, "a mod's result") for x in kwargs["captured"]))
            kwargs = kwargs | {"mods": program.dumps(), "captured": trace.captured}
            return func(**kwargs)
        if (namespace, name) == ("approx", "tanh"):  # Attention Gym's, in an `autograd.Function`
            return trace.map(FUNCTIONS["tanh"], *args)
        if namespace not in ("", "aten"):
            _refuse(f"{namespace}::{name}")
        return _call(trace, name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a mod cannot use {name}")
        if name == "where":
            return lambda condition, other: _call(self.trace, name, condition, self, other)
        return functools.partial(_call, self.trace, name, self)

    def __getitem__(self, index: Any) -> "Value":
        if any(isinstance(x, (Value, Tensor)) for x in flatten(index)[0]):
            return _index(self.trace, self, index)
        return Value(self.trace, np.asarray(self.nodes)[index])

    def __iter__(self) -> Iterator["Value"]:
        return (self[i] for i in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a mod cannot branch on a tensor, or make it a Python number. In place of if, and, "
            "or, min and max, use torch.where, &, |, torch.minimum and torch.maximum"
        )

    __int__ = __float__ = __bool__
    __hash__ = object.__hash__

    @property
    def shape(self) -> torch.Size:
        return torch.Size(np.shape(self.nodes))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return _SHOWN_AS[np.ravel(self.nodes)[0].dtype]

    @property
    def device(self) -> torch.device:
        return self.trace.device


class Row(Value):
    """A captured tensor with indices for its first dimensions. It is read when it is used."""

    def __init__(self, trace: Trace, tensor: Tensor, indices: list[Node]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    def __getitem__(self, index: Any) -> "Row":
        return _index(self.trace, self, index)

    def movedim(self, source: list[int], destination: list[int]) -> "Row":
        """Dynamo records this for `with_indexed_dims_first`."""
        dims = ([dim + len(self.indices) for dim in x] for x in (source, destination))
        return Row(self.trace, self.tensor.movedim(*dims), self.indices)

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape[len(self.indices) :]

    @functools.cached_property
    def nodes(self) -> Any:
        def load(*place: int) -> Node:
            last = [nodes.constant(i, INT32) for i in place]
            return self.trace.load(self.tensor, [*self.indices, *last])

        if not self.shape:
            return load()
        if not 0 < math.prod(self.shape) <= _MOST_ELEMENTS:
            raise ValueError(
                f"a mod computes with 1 to {_MOST_ELEMENTS} elements at a time, and got "
                f"{list(self.shape)} of a captured tensor: index it with b, h, q_idx or kv_idx"
            )
        shape = [int(size) for size in self.shape]
        return np.array([load(*place) for place in np.ndindex(*shape)]).reshape(shape)


def _call(trace: Trace, name: str, /, *args: Any, **kwargs: Any) -> Any:
    result = trace.call(name, args, kwargs)
    is_hidden = trace.is_grad_enabled and not torch.is_grad_enabled()
    if is_hidden and getattr(result, "dtype", None) == torch.float32:
        raise TypeError(
            f"a mod cannot use {name} inside an autograd.Function or under no_grad, since the "
            "kernels derive their own gradient. Use detach() to stop a gradient"
        )
    return result


def _refuse(name: str) -> NoReturn:
    raise TypeError(f"a mod cannot use {name}: it may use elementwise ops, and index its tensors")


def _computed_as(dtype: Any) -> str:
    dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(dtype, dtype)
    if dtype not in _COMPUTED_AS:
        raise TypeError(f"a mod cannot use the dtype {dtype}")
    return _COMPUTED_AS[dtype]


def _scalar(x: Value, what: str) -> Node:
    if math.prod(x.shape) != 1:
        raise ValueError(f"{what} must be one number, got the shape {list(x.shape)}")
    return np.ravel(x.nodes)[0]


def _index(trace: Trace, tensor: Any, index: Any) -> Row:
    if isinstance(tensor, Row):
        later = index if isinstance(index, tuple) else (index,)
        tensor, index = tensor.tensor, (*(Value(trace, x) for x in tensor.indices), *later)
    if not isinstance(tensor, Tensor):
        raise TypeError("only a captured tensor can be indexed with what a mod computes")
    tensor, given = with_indexed_dims_first(tensor, index)
    values = [x if isinstance(x, Value) else Row(trace, x, []) for x in given]
    indices = [_scalar(x, "an index in a mod") for x in values]
    if any(x.dtype not in (INT32, INT64) for x in indices):
        raise TypeError("an index must be an integer")
    return Row(trace, tensor, indices)


def _to(trace: Trace, x: Any, *args: Any, dtype: Any = None, **_: Any) -> Value:
    for target in args:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    return x if dtype is None else trace.map(lambda y: nodes.cast(y, _computed_as(dtype)), x)


def _full(trace: Trace, like: Any, size: Any, value: Any, dtype: Any = None, **_: Any) -> Value:
    shape = np.ravel(np.array(size, dtype=int)).tolist()
    filled = np.full(shape, trace.operand(value), dtype=object)[()]
    return _to(trace, Value(trace, filled), dtype or like.dtype)


def _reduced(name: str, dtype: str = BOOL) -> Callable[..., Value]:
    """It computes in at least `dtype`."""

    def reduce(trace: Trace, x: Any, dim: Any = None, keepdim: bool = False) -> Value:
        terms = trace.map(lambda y: nodes.cast(y, nodes.common_dtype(y, least=dtype)), x)
        join = np.frompyfunc(FUNCTIONS[name], 2, 1, identity=None)
        axis = tuple(dim) if isinstance(dim, Sequence) else dim
        return Value(trace, join.reduce(np.asarray(terms.nodes), axis, keepdims=keepdim))

    return reduce


def _reshaped(function: Callable[..., Any]) -> Callable[..., Value]:
    return lambda trace, x, dim=None: Value(trace, function(np.asarray(x.nodes), dim)[()])


def _conversion(dtype: torch.dtype) -> Callable[..., Value]:
    return lambda trace, x: _to(trace, x, dtype)


def _filling(value: int) -> dict[str, Callable[..., Value]]:
    name = "ones" if value else "zeros"
    return {
        f"new_{name}": lambda trace, x, size, **given: _full(trace, x, size, value, **given),
        f"{name}_like": lambda trace, x, **given: _full(trace, x, x.shape, value, **given),
    }


def _dot(trace: Trace, a: Any, b: Any) -> Value:
    if a.ndim != 1 or a.shape != b.shape:
        raise TypeError(f"it takes two equally long vectors, got {[*a.shape]} and {[*b.shape]}")
    return _sum(trace, trace.map(FUNCTIONS["mul"], a, b))


def _embedding(
    trace: Trace,
    index: Value,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Row:
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
        raise TypeError("it takes no padding_idx, max_norm, scale_grad_by_freq or sparse")
    return _index(trace, weight, index)


_sum = _reduced("add", INT32)
_CONVERSIONS = ("bool", "int", "long", "half", "bfloat16", "float", "double")

# What is not elementwise.
_METHODS: dict[str, Callable[..., Any]] = {
    "getitem": _index,
    "index": lambda trace, x, index: _index(trace, x, tuple(index)),
    "embedding": _embedding,
    **dict.fromkeys(["to", "type", "type_as"], _to),
    **{name: _conversion(getattr(torch, name)) for name in _CONVERSIONS},
    **_filling(0),
    **_filling(1),
    "new_full": _full,
    "full_like": lambda trace, x, fill_value, **given: _full(
        trace, x, x.shape, fill_value, **given
    ),
    "sum": _sum,
    "any": _reduced("logical_or"),
    "all": _reduced("logical_and"),
    **dict.fromkeys(["dot", "matmul"], _dot),
    "unsqueeze": _reshaped(np.expand_dims),
    "squeeze": _reshaped(np.squeeze),
    "dim": lambda trace, x: x.ndim,
    "size": lambda trace, x, dim=None: x.shape if dim is None else x.shape[dim],
    "is_floating_point": lambda trace, x: x.dtype.is_floating_point,
}


def _operator(name: str) -> Callable[..., Value]:
    return lambda self, *others: _call(self.trace, name, self, *others)


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    for _method in f"__{_name}__", f"__r{_name}__":
        setattr(Value, _method, _operator(_method))
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "matmul"]:
    setattr(Value, f"__{_name}__", _operator(f"__{_name}__"))
