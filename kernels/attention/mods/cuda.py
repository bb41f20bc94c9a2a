"""A program as CUDA C++, which the TileLang kernels call."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import torch

from c128_inductor.kernels.attention.mods.captured import FIXED_POINT, Captured, Layout, Summation
from c128_inductor.kernels.attention.mods.listing import Listing, Results
from c128_inductor.kernels.attention.mods.nodes import BOOL, FLOAT, INT32, INT64, Node

_TYPES = {BOOL: "bool", INT32: "int32_t", INT64: "int64_t", FLOAT: "float"}
_STORED = {
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "fmod": "%"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lshift": "<<", "rshift": ">>"}
_ANY = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()} | {
    "neg": "-({0})",
    "where": "{0} ? {1} : {2}",
}
# Integers wrap around, which C++ promises only for unsigned ones.
_INTEGER = {op: f"mods::bits({{0}}) {_INFIX[op]} {{1}}" for op in ("add", "sub", "mul", "lshift")}
_INTEGER |= {"abs": "abs({0})", "minimum": "min({0}, {1})", "maximum": "max({0}, {1})"}
_FLOAT = {
    **{op: f"{op}f({{0}})" for op in ("exp2", "log", "sqrt", "erf", "floor")},
    **{op: f"{op}f(mods::reduced({{0}}))" for op in ("sin", "cos")},
    **{op: f"mods::{op}({{0}}, {{1}})" for op in ("minimum", "maximum", "fmod")},
    "abs": "fabsf({0})",
    "saturate": "__saturatef({0})",
    "tanh": "mods::fast_tanh({0})",
}
_EXACT = {
    **{op: f"__nv_{op}f({{0}})" for op in ("log", "tanh")},
    "mul": "__fmul_rn({0}, {1})",
    "div": "mods::exact_div({0}, {1})",
    "sqrt": "mods::exact_sqrt({0})",
}

_PAIR = (
    "float dot, float log2_sum, float scale, int32_t b, int32_t h, int32_t q_idx, int32_t kv_idx"
)
_FUNCTION = "__device__ __forceinline__"


class Code(NamedTuple):
    """It defines a function for each of `Results`, and `add_terms` and `flush_terms`.

    After their own arguments they all take those of `arguments_of`.
    """

    source: str
    dtypes: tuple[str, ...]  # of those arguments
    terms: int
    has_dropout: bool

    def with_helpers(self) -> str:
        return Path(__file__).with_name("helpers.cuh").read_text() + self.source


def arguments_of(captured: Captured) -> list[int]:
    tensors = *captured.tensors, *captured.sums, *captured.integer_sums
    return [*(x.data_ptr() for x in tensors), *captured.numbers()]


@functools.lru_cache(maxsize=256)
def code_of(mods: str, layouts: tuple[Layout, ...], summation: Summation) -> Code:
    listing = Listing(mods, layouts)
    learned = range(sum(x.is_learned for x in layouts))
    addresses = [f"tensor{i}" for i in range(len(layouts))]
    addresses += [f"{name}{i}" for name in ("sums", "integer_sums") for i in learned]
    dtypes = dict.fromkeys(addresses, INT64) | {x.value: x.dtype for x in listing.numbers}
    declared = "".join(f", {_TYPES[dtype]} {name}" for name, dtype in dtypes.items())
    call = f"evaluate(dot, log2_sum, scale, b, h, q_idx, kv_idx{''.join(f', {x}' for x in dtypes)})"

    statements = listing.statements(functools.partial(_spell, layouts))
    body = [f"  const {_TYPES[dtype]} {name} = {text};" for name, dtype, text in statements]
    names, terms = listing.names, listing.terms
    results = [names[x] for x in listing.results]
    results += [names[x] for term in terms for x in (term.offset, term.sloped)]
    lines = [
        f"{_FUNCTION} mods::Results<{len(terms)}> evaluate({_PAIR}{declared}) {{",
        *body,
        f"  return {{{', '.join(results)}}};",
        "}",
        *(
            f"{_FUNCTION} float mod_{name}({_PAIR}{declared}) {{ return {call}.{name}; }}"
            for name in Results._fields
        ),
    ]
    if terms:
        totals = [
            f"mods::Total<mods::{summation}>{{sums{x.number}, integer_sums{x.number}, "
            f"{FIXED_POINT}f}}"
            for x in terms
        ]
        runs = "int64_t* offsets, float* sums"
        lines += [
            f"{_FUNCTION} void add_terms({runs}, float factor, {_PAIR}{declared}) {{",
            f"  const auto results = {call};",
            *(
                f"  {total}.add(offsets[{i}], sums[{i}], results.terms[{i}], factor);"
                for i, total in enumerate(totals)
            ),
            "}",
            f"{_FUNCTION} void flush_terms({runs}{declared}) {{",
            *(f"  {total}.flush(offsets[{i}], sums[{i}]);" for i, total in enumerate(totals)),
            "}",
        ]
    has_dropout = not listing.results.keep.is_constant(1)
    return Code("\n".join(lines) + "\n", tuple(dtypes.values()), len(terms), has_dropout)


def _spell(layouts: tuple[Layout, ...], node: Node, operands: list[str], is_exact: bool) -> str:
    if node.op == "constant":
        return _literal(node)
    if node.op == "cast":
        return f"{_TYPES[node.dtype]}({operands[0]})"
    if node.op == "load":
        return (
            f"mods::load<{_STORED[layouts[node.value].dtype]}>(tensor{node.value}, {operands[0]})"
        )
    special = {FLOAT: _FLOAT | _EXACT if is_exact else _FLOAT, BOOL: {}}.get(node.dtype, _INTEGER)
    return (special.get(node.op) or _ANY[node.op]).format(*operands)


def _literal(node: Node) -> str:
    if node.dtype == BOOL:
        return str(node.value).lower()
    if node.dtype != FLOAT:
        return f"{_TYPES[node.dtype]}({node.value})"
    value = torch.tensor(node.value, dtype=torch.float32, device="cpu").item()
    if math.isnan(value):
        return "NAN"
    return f"{'-' * (value < 0)}INFINITY" if math.isinf(value) else f"{node.value!r}f"
