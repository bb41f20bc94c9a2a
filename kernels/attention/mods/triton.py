"""A program as a Triton function, which the kernels of `flash` take as an argument."""

import functools
import hashlib
import linecache
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from c128_inductor.kernels.attention.mods.captured import FIXED_POINT, Captured, Layout
from c128_inductor.kernels.attention.mods.listing import Listing
from c128_inductor.kernels.attention.mods.nodes import BOOL, FLOAT, INT32, INT64, Node

_TYPES = {BOOL: "tl.int1", INT32: "tl.int32", INT64: "tl.int64", FLOAT: "tl.float32"}
_FIXED_POINT = tl.constexpr(FIXED_POINT)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "fmod": "%"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lshift": "<<", "rshift": ">>"}
_ANY = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "exp2", "log", "sin", "cos", "erf", "floor")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
    "neg": "-{0}",
    "saturate": "tl.where({0} > 0, tl.minimum({0}, 1.0), 0.0)",
    "sqrt": "tl.sqrt_rn({0})",
    "tanh": "tanh({0})",
    "where": "tl.where({0}, {1}, {2})",
}
# The compiler does not join an FMA with an addition that follows it.
_EXACT = _ANY | {"mul": "tl.fma({0}, {1}, 0.0)", "div": "tl.div_rn({0}, {1})"}


def arguments_of(captured: Captured) -> tuple[Any, ...]:
    """Triton compiles again if an integer in a tuple becomes 1 or a multiple of 16, so each is
    passed as an odd number above 1. The last entry keeps the tuple from being empty."""
    numbers = [2 * number + 3 for number in captured.numbers()]
    return *captured.tensors, *captured.sums, *captured.integer_sums, *numbers, 3


def source_of(mods: str, layouts: tuple[Layout, ...], name: str = "evaluate") -> str:
    """The function returns `Results`, and the arguments of `add_term` for each term."""
    listing = Listing(mods, layouts)
    sums, learned = len(layouts), sum(x.is_learned for x in layouts)
    lines = [
        f"{x.value} = (arguments[{sums + 2 * learned + i}] // 2 - 1).to({_TYPES[x.dtype]})"
        for i, x in enumerate(listing.numbers)
    ]
    lines += [f"{name} = {text}" for name, _, text in listing.statements(_spell)]
    names = listing.names
    terms = [
        f"(arguments[{sums + x.number}], arguments[{sums + learned + x.number}], "
        f"{names[x.offset]}, {names[x.sloped]})"
        for x in listing.terms
    ]
    lines.append(f"return {', '.join([*(names[x] for x in listing.results), *terms])}")
    header = f"def {name}(dot, log2_sum, scale, b, h, q_idx, kv_idx, arguments):"
    return "\n    ".join([header, *lines]) + "\n"


@functools.cache
def function_of(mods: str, layouts: tuple[Layout, ...]) -> Any:
    # Triton's cache may know a function in a tuple by its name alone.
    text = source_of(mods, layouts) + Path(__file__).read_text()
    return _defined(mods, layouts, f"mods_{hashlib.sha256(text.encode()).hexdigest()[:24]}")


def _defined(mods: str, layouts: tuple[Layout, ...], name: str) -> Any:
    source, file = source_of(mods, layouts, name), f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"__name__": __name__, "tl": tl, "tanh": tanh}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


def _spell(node: Node, operands: list[str], is_exact: bool) -> str:
    dtype = _TYPES[node.dtype]
    if node.op == "constant":
        text = repr(node.value)
        number = f"float('{text}')" if text in ("inf", "-inf", "nan") else text
        return f"tl.full([], {number}, {dtype})"
    if node.op == "cast":
        return f"{operands[0]} != 0" if node.dtype == BOOL else f"{operands[0]}.to({dtype})"
    if node.op == "load":
        loaded = f"tl.load(arguments[{node.value}] + {operands[0]})"
        return f"{loaded} != 0" if node.dtype == BOOL else f"{loaded}.to({dtype})"
    return (_EXACT if is_exact and node.dtype == FLOAT else _ANY)[node.op].format(*operands)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the usual formula cancels, so Lambert's continued fraction serves there."""
    square = x * x
    near = x * (945 + square * (105 + square)) / (945 + square * (420 + square * 15))
    return tl.where(square < 0.5, near, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def add_term(term: tl.tuple, factor: tl.tensor, SUMMATION: tl.constexpr) -> None:
    """Add a tile's terms to a learned tensor's gradient. If each row reads one element, as with a
    slope for each head or T5's distant buckets, the rows are summed first."""
    sums, integer_sums, offsets, sloped = term
    values = sloped * factor
    offsets, _ = tl.broadcast(offsets, values)
    last = tl.max(tl.where(values != 0, offsets, 0), 1)
    if tl.max(((values != 0) & (offsets != last[:, None])).to(tl.int32)) == 0:
        _add(sums, integer_sums, last, tl.sum(values, 1), SUMMATION)
    else:
        _add(sums, integer_sums, offsets, values, SUMMATION)


@triton.jit
def _add(
    sums: tl.tensor,
    integer_sums: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    SUMMATION: tl.constexpr,
) -> None:
    counts = values != 0
    if SUMMATION == "add":
        tl.atomic_add(sums + offsets, values, counts, sem="relaxed")
    elif SUMMATION == "largest":
        bits = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # a NaN is the largest
        tl.atomic_max(sums.to(tl.pointer_type(tl.int32)) + offsets, bits, counts, sem="relaxed")
    else:
        units = values / tl.load(sums + offsets, counts, 1.0) * _FIXED_POINT
        tl.atomic_add(integer_sums + offsets, units.to(tl.int64), counts, sem="relaxed")
