"""What the GPU kernels need of a program for one pair, as straight-line code in any language.

The code has the inputs `dot`, `log2_sum`, `scale`, `b`, `h`, `q_idx` and `kv_idx`, and `n0`, `n1`
and so on for `Captured.numbers`. A load has one operand, its offset, and `saturate` clamps to
[0, 1] and makes NaN 0. A kernel uses only some of the results, and its compiler drops the rest.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from c128_inductor.kernels.attention.mods.captured import Layout
from c128_inductor.kernels.attention.mods.derivative import slope_by_score, slopes_of
from c128_inductor.kernels.attention.mods.nodes import (
    FLOAT,
    INT32,
    INT64,
    Node,
    apply,
    cast,
    constant,
    in_order,
    where,
)
from c128_inductor.kernels.attention.mods.program import loads


class Results(NamedTuple):
    """The backward marks a pair that `causal` or `window` hides with a `dot` of -inf."""

    logit: Node  # in base 2, and -inf where `mask_mod` hides the key
    keep: Node  # dropout's factor
    weight: Node  # after the softmax, given the base-2 logarithm of its denominator
    sloped: Node  # the weight, times the derivative of the logit in base e by the score


class Term(NamedTuple):
    """A load of a learned tensor."""

    number: int  # among the learned tensors
    offset: Node  # in its contiguous gradient
    sloped: Node  # the weight, times the derivative of the logit by this load


class Listing:
    def __init__(self, mods: str, layouts: Sequence[Layout]) -> None:
        program, self.layouts = loads(mods), layouts
        dtypes = [INT64 if x.is_huge else INT32 for x in layouts for _ in range(2 * x.dims)]
        self.numbers = [_input(f"n{i}", dtype) for i, dtype in enumerate(dtypes)]
        self._dot, self._lowered = _input("dot", FLOAT), dict[Node, Node]()

        logit, mask, keep = map(self._lower, program)
        in_base_2 = Node("mul", FLOAT, logit, constant(math.log2(math.e), FLOAT))
        exponent = in_base_2 - _input("log2_sum", FLOAT)
        slopes = slopes_of(program.logit)
        by_score = slope_by_score(slopes)
        # If the mods only add a bias, a `dot` of -inf makes the exponent -inf or NaN by itself.
        seen = mask if by_score.is_constant(1) else mask & apply("ne", self._dot, -math.inf)
        # The sum of huge logits is rounded by a huge amount, which must not overflow the weight.
        weight = where(seen, Node("saturate", FLOAT, apply("exp2", exponent)), 0.0)

        def sloped(slope: Node) -> Node:
            """The slope of a hidden pair may be NaN."""
            product = weight * self._lower(slope)
            return product if slope.is_constant(1) else where(weight > 0, product, 0.0)

        self.results = Results(where(mask, in_base_2, -math.inf), keep, weight, sloped(by_score))
        learned = [number for number, x in enumerate(layouts) if x.is_learned]
        self.terms = [
            Term(learned.index(node.value), self._offset(node, is_dense=True), sloped(slope))
            for node, slope in slopes.items()
            if node.op == "load" and node.value in learned
        ]
        # An FMA would subtract the rounded maximum from an unrounded logit, which may be huge.
        self._exact = {in_base_2} | _feeding_a_choice(program, self._lowered)
        self.names = dict[Node, str]()

    def statements(
        self, spell: Callable[[Node, list[str], bool], str]
    ) -> Iterator[tuple[str, str, str]]:
        """The name, the dtype and the expression of each value. It fills `names` as it goes.

        `spell(node, operands, is_exact)` writes an expression. If `is_exact` is set, it must
        round as PyTorch does. Otherwise it may use the GPU's approximate instructions.
        """
        by_expression = dict[str, str]()
        of_terms = [x for term in self.terms for x in (term.offset, term.sloped)]
        for node in in_order([*self.results, *of_terms]):
            if node.op == "input":
                self.names[node] = node.value
                continue
            expression = spell(node, [self.names[x] for x in node.operands], node in self._exact)
            if node.op == "constant":
                self.names[node] = expression
            elif expression in by_expression:
                self.names[node] = by_expression[expression]
            else:
                self.names[node] = by_expression[expression] = f"x{len(by_expression)}"
                yield self.names[node], node.dtype, expression

    def _lower(self, result: Node) -> Node:
        for node in in_order([result]):
            if node not in self._lowered:
                self._lowered[node] = self._lower_one(node)
        return self._lowered[result]

    def _lower_one(self, node: Node) -> Node:
        if node.op == "input" and node.value == "score":
            return self._dot * _input("scale", FLOAT)
        if node.op == "load":
            return Node("load", node.dtype, self._offset(node, is_dense=False), value=node.value)
        operands = [self._lowered[x] for x in node.operands]
        if node.op == "detach":
            return operands[0]
        if node.op == "pow":
            return _power(*operands)
        return Node(node.op, node.dtype, *operands, value=node.value)

    def _offset(self, load: Node, is_dense: bool) -> Node:
        """A negative index counts from the end, and one outside the tensor is clamped."""
        dims = self.layouts[load.value].dims
        first = sum(2 * x.dims for x in self.layouts[: load.value])
        sizes, strides = (self.numbers[i : i + dims] for i in (first, first + dims))
        offset = constant(0, INT32)
        for operand, size, stride in zip(load.operands, sizes, strides, strict=True):
            index = self._lowered[operand]
            index = apply("minimum", where(index < 0, index + size, index), size - 1)
            index = cast(apply("maximum", index, 0), size.dtype)
            if is_dense:
                offset = index if offset.is_constant(0) else offset * size + index
            else:
                offset = offset + index * stride
        return offset


def _input(name: str, dtype: str) -> Node:
    return Node("input", dtype, value=name)


def _power(base: Node, exponent: Node) -> Node:
    size = apply("exp2", exponent * math.log2(math.e) * apply("log", apply("abs", base)))
    parity = exponent - apply("floor", exponent * 0.5) * 2
    if_odd = where(apply("eq", parity, 1), -size, math.nan)
    if_negative = where(apply("eq", parity, 0), size, if_odd)
    return where(apply("eq", exponent, 0), 1.0, where(base < 0, if_negative, size))


def _feeding_a_choice(program: Sequence[Node], lowered: dict[Node, Node]) -> set[Node]:
    """What is computed from the indices alone and then rounded or compared, as for T5's buckets.
    An error in its last bit would select another value altogether."""
    nodes, of_score = in_order(program), set[Node]()
    for node in nodes:
        if node.value == "score" or not of_score.isdisjoint(node.operands):
            of_score.add(node)
    choices = [x for x in nodes if x.dtype != FLOAT or x.op in ("floor", "fmod")]
    return {lowered[x] for x in in_order(x for x in choices if x not in of_score)}
