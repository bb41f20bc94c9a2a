"""Reverse-mode differentiation of an expression, with PyTorch's choices at ties and kinks."""

import math
from collections.abc import Callable

from c128_inductor.kernels.attention.mods.nodes import (
    FLOAT,
    Node,
    apply,
    constant,
    in_order,
    where,
)


def slopes_of(result: Node) -> dict[Node, Node]:
    """The derivative of `result` by each floating input and load that it has one for."""
    slopes = {result: constant(1, FLOAT)}
    for node in reversed(in_order([result])):
        if node in slopes and node.op in _RULES:
            terms = _RULES[node.op](slopes[node], node, *node.operands)
            for x, term in zip(node.operands, terms, strict=True):
                if term is not None:
                    slopes[x] = slopes[x] + term if x in slopes else term
    return {node: slope for node, slope in slopes.items() if node.op in ("input", "load")}


def slope_by_score(slopes: dict[Node, Node]) -> Node:
    by_score = [slope for node, slope in slopes.items() if node.op == "input"]
    return sum(by_score, constant(0, FLOAT))


def _to_smaller(grad: Node, a: Node, b: Node) -> list[Node | None]:
    tied = where(apply("eq", a, b), grad * 0.5, grad)
    return [where(a > b, 0.0, tied), where(a < b, 0.0, tied)]


def _of_power(grad: Node, y: Node, base: Node, exponent: Node) -> list[Node | None]:
    by_base = where(apply("eq", exponent, 0), 0.0, exponent * apply("pow", base, exponent - 1))
    by_exponent = where(apply("eq", y, 0), 0.0, y * apply("log", base))
    return [grad * by_base, grad * by_exponent]


# Given the gradient of a node, the node and its operands, each gives the operands' terms.
_RULES: dict[str, Callable[..., list[Node | None]]] = {
    "add": lambda grad, y, a, b: [grad, grad],
    "sub": lambda grad, y, a, b: [grad, -grad],
    "mul": lambda grad, y, a, b: [grad * b, grad * a],
    "div": lambda grad, y, a, b: [grad / b, -grad * y / b],
    "fmod": lambda grad, y, a, b: [grad, -grad * apply("floor", (a - y) / b + 0.5)],
    "pow": _of_power,
    "minimum": lambda grad, y, a, b: _to_smaller(grad, a, b),
    "maximum": lambda grad, y, a, b: _to_smaller(grad, b, a),
    "where": lambda grad, y, test, a, b: [None, where(test, grad, 0.0), where(test, 0.0, grad)],
    "neg": lambda grad, y, x: [-grad],
    "abs": lambda grad, y, x: [where(x > 0, grad, where(x < 0, -grad, 0.0))],
    "exp2": lambda grad, y, x: [grad * math.log(2) * y],
    "log": lambda grad, y, x: [grad / x],
    "sqrt": lambda grad, y, x: [grad * 0.5 / y],
    "tanh": lambda grad, y, x: [grad * (1 - y * y)],
    "sin": lambda grad, y, x: [grad * apply("cos", x)],
    "cos": lambda grad, y, x: [-grad * apply("sin", x)],
    "erf": lambda grad, y, x: [
        grad * (2 / math.sqrt(math.pi)) * apply("exp2", x * x * -math.log2(math.e))
    ],
}
