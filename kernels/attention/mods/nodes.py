"""Scalar expressions. Every backend implements the ops that are listed here, and no others."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

# In the order of promotion. "float" is fp32, or fp64 if the queries are.
DTYPES = BOOL, INT32, INT64, FLOAT = "bool", "int32", "int64", "float"
_INTEGERS, _NUMBERS = (INT32, INT64), (INT32, INT64, FLOAT)

# Each op's count of operands, and the dtypes that it computes in. Its operands have one dtype.
# `quotient` and `fmod` round towards zero, as in C.
ELEMENTWISE: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(["add", "sub", "mul", "fmod", "minimum", "maximum", "lt", "le"], (2, _NUMBERS)),
    **dict.fromkeys(["eq", "ne"], (2, DTYPES)),
    **dict.fromkeys(["and", "or", "xor"], (2, (BOOL, *_INTEGERS))),
    **dict.fromkeys(["quotient", "lshift", "rshift"], (2, _INTEGERS)),
    **dict.fromkeys(["neg", "abs"], (1, _NUMBERS)),
    **dict.fromkeys(["div", "pow"], (2, (FLOAT,))),
    **dict.fromkeys(["exp2", "log", "sqrt", "tanh", "sin", "cos", "erf", "floor"], (1, (FLOAT,))),
    "detach": (1, (FLOAT,)),
}
COMPARISONS = ("eq", "ne", "lt", "le")

_serials = itertools.count()


class Node:
    """One scalar. Beside the `ELEMENTWISE` ops there are these:

    input       the input that `value` names
    constant    the number `value`
    load        an element of captured tensor number `value`, with an operand for each index
    cast        its operand in this node's dtype
    where       its second operand if the first is true, and else its third
    """

    __slots__ = ("dtype", "op", "operands", "serial", "value")

    def __init__(self, op: str, dtype: str, *operands: "Node", value: Any = None) -> None:
        self.op, self.dtype, self.operands, self.value = op, dtype, operands, value
        self.serial = next(_serials)  # an operand is older than its users

    def is_constant(self, value: float) -> bool:
        return self.op == "constant" and self.value == value

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("div", self, other)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __and__(self, other: "Operand") -> "Node":
        return apply("and", self, other)

    def __xor__(self, other: "Operand") -> "Node":
        return apply("xor", self, other)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("lt", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("lt", other, self)


Operand = Node | bool | int | float


def constant(value: float, dtype: str) -> Node:
    kind = {BOOL: bool, FLOAT: float}.get(dtype, int)
    return Node("constant", dtype, value=kind(value))


def dtype_of(x: Operand) -> str:
    if isinstance(x, Node):
        return x.dtype
    if isinstance(x, bool):
        return BOOL
    if isinstance(x, int):
        return INT32 if -(2**31) <= x < 2**31 else INT64
    return FLOAT


def common_dtype(*operands: Operand, least: str = BOOL) -> str:
    return max(least, *map(dtype_of, operands), key=DTYPES.index)


def cast(x: Operand, dtype: str) -> Node:
    if not isinstance(x, Node):
        x = constant(x, dtype_of(x))
    if x.dtype == dtype:
        return x
    if x.op == "constant" and (dtype == BOOL or DTYPES.index(x.dtype) < DTYPES.index(dtype)):
        return constant(x.value, dtype)
    return Node("cast", dtype, x)


_NEUTRAL = {"add": 0, "mul": 1}
_FOLDED = ("add", "sub", "mul", "neg")


def apply(op: str, *operands: Operand) -> Node:
    """An `ELEMENTWISE` op, on operands that are promoted as in PyTorch."""
    dtypes = ELEMENTWISE[op][1]
    dtype = common_dtype(*operands, least=dtypes[0])
    if dtype not in dtypes:
        raise TypeError(f"{op} takes no {dtype} operands")
    nodes = [cast(x, dtype) for x in operands]
    if dtype == FLOAT and op in _FOLDED and all(x.op == "constant" for x in nodes):
        return constant(getattr(operator, op)(*(x.value for x in nodes)), FLOAT)
    if op == "sub" and nodes[1].is_constant(0):
        return nodes[0]
    if op in _NEUTRAL and nodes[0].op == "constant":
        nodes.reverse()  # as in ATen's graphs, so that eager and compiled calls share a kernel
    neutral = True if (op, dtype) == ("and", BOOL) else _NEUTRAL.get(op)
    if neutral is not None:
        for x, other in nodes, nodes[::-1]:
            if other.is_constant(neutral):
                return x
    return Node(op, BOOL if op in COMPARISONS else dtype, *nodes)


def where(condition: Operand, a: Operand, b: Operand) -> Node:
    dtype, condition = common_dtype(a, b), cast(condition, BOOL)
    if condition.op == "constant":
        return cast(a if condition.value else b, dtype)
    return Node("where", dtype, condition, cast(a, dtype), cast(b, dtype))


def in_order(results: Iterable[Node]) -> list[Node]:
    """All that `results` depend on, and they themselves, with operands before their users."""
    found, pending = set[Node](), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.serial)
