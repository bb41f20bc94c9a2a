"""The elementwise functions that a mod may use, by PyTorch's names, in the ops of a program."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from c128_inductor.kernels.attention.mods.nodes import (
    BOOL,
    FLOAT,
    INT32,
    Node,
    Operand,
    apply,
    cast,
    common_dtype,
    constant,
    where,
)

_LOG2_E = math.log2(math.e)
_MOST_MULTIPLIED = 16  # the largest whole exponent that becomes products


def _add(a: Operand, b: Operand, *, alpha: Operand = 1) -> Node:
    if common_dtype(a, b) == BOOL:
        return apply("or", a, b)
    return apply("add", a, b if alpha == 1 else apply("mul", b, alpha))


def _sub(a: Operand, b: Operand, *, alpha: Operand = 1) -> Node:
    return apply("sub", a, b if alpha == 1 else apply("mul", b, alpha))


def _or_logical(op: str, for_bools: str) -> Callable[..., Node]:
    return lambda a, b: apply(for_bools if common_dtype(a, b) == BOOL else op, a, b)


def _is_power_of_two(x: Operand) -> bool:
    return isinstance(x, int) and x > 0 and x.bit_count() == 1


def _remainder(a: Operand, b: Any) -> Node:
    if _is_power_of_two(b) and common_dtype(a) != FLOAT:
        return apply("and", a, b - 1)
    rest = apply("fmod", a, b)
    return where(apply("ne", rest, 0) & ((rest < 0) ^ apply("lt", b, 0)), rest + b, rest)


def _floor_divide(a: Operand, b: Any) -> Node:
    if common_dtype(a, b) == FLOAT:
        return _round(apply("sub", a, _remainder(a, b)) / b)
    if _is_power_of_two(b):
        return apply("rshift", a, b.bit_length() - 1)
    rest = apply("fmod", a, b)
    return apply("quotient", a, b) - (apply("ne", rest, 0) & ((rest < 0) ^ apply("lt", b, 0)))


def _divide(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if rounding_mode is None:
        return apply("div", a, b)
    return _trunc(apply("div", a, b)) if common_dtype(a, b) == FLOAT else apply("quotient", a, b)


def _pow(base: Operand, exponent: Operand) -> Node:
    dtype = common_dtype(base, exponent, least=INT32)
    if not isinstance(exponent, Node) and exponent in range(_MOST_MULTIPLIED + 1):
        return reduce(Node.__mul__, [base] * int(exponent), constant(1, dtype))
    if dtype == FLOAT:
        if not isinstance(base, Node) and base > 0:
            return apply("exp2", cast(exponent, FLOAT) * math.log2(base))
        return apply("pow", base, exponent)
    if base != 2:
        raise TypeError("a power of integers needs a base of 2, or a small constant exponent")
    return where(apply("lt", exponent, 0), 0, apply("lshift", 1, exponent))


def _floor(x: Node) -> Node:
    return apply("floor", x) if x.dtype == FLOAT else x


def _trunc(x: Node) -> Node:
    return where(x < 0, -_floor(-x), _floor(x))


def _round(x: Node) -> Node:
    """A tie goes to the even number."""
    if x.dtype != FLOAT:
        return x
    low = _floor(x)
    is_odd = apply("ne", _floor(low * 0.5) * 2, low)
    return low + where(apply("eq", x - low, 0.5), is_odd, x - low > 0.5)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """Unlike `minimum`, it gives `x` the whole gradient at a bound."""
    is_float = common_dtype(x, *(bound for bound in (min, max) if bound is not None)) == FLOAT
    if min is not None:
        x = where(x < min, min, x) if is_float else apply("maximum", x, min)
    if max is not None:
        x = where(x > max, max, x) if is_float else apply("minimum", x, max)
    return x


def _exp(x: Node) -> Node:
    return apply("exp2", x * _LOG2_E)


def _log1p(x: Node) -> Node:
    return where(apply("abs", x) < 1e-3, x * (1 - x * (0.5 - x * (1 / 3 - x / 4))), _log(x + 1))


def _log(x: Node) -> Node:
    return apply("log", x)


def _sigmoid(x: Node) -> Node:
    """No exponential here overflows, which would make the derivative NaN."""
    small = _exp(where(x < 0, x, -x))
    return where(x < 0, small, 1.0) / (small + 1)


def _softplus(x: Node, beta: Any = 1.0, threshold: Any = 20.0) -> Node:
    is_linear = x * beta > threshold
    return where(is_linear, x, _log1p(_exp(where(is_linear, 0.0, x * beta))) / beta)


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        curve = apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = apply("erf", x * math.sqrt(0.5))
    return x * 0.5 * (curve + 1)


def _log2(x: Node) -> Node:
    """It is often rounded down to a bucket's number, so a power of two must give a whole one."""
    close = _log(x) * _LOG2_E
    whole = apply("floor", close + 0.5)
    is_power = apply("abs", apply("exp2", whole) - x) < x * 2.0**-22
    return where(is_power, close + apply("detach", whole - close), close)


def _not(x: Node) -> Node:
    return apply("xor", x, True if x.dtype == BOOL else -1)


def _logical(op: str) -> Callable[..., Node]:
    return lambda a, b: apply(op, cast(a, BOOL), cast(b, BOOL))


_AS_THEY_ARE = "neg abs exp2 log sqrt tanh sin cos erf fmod eq ne lt le and or xor lshift rshift"
FUNCTIONS: dict[str, Callable[..., Node]] = {op: partial(apply, op) for op in _AS_THEY_ARE.split()}
FUNCTIONS |= {
    "add": _add,
    "sub": _sub,
    "mul": _or_logical("mul", "and"),
    "minimum": _or_logical("minimum", "and"),
    "maximum": _or_logical("maximum", "or"),
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _pow,
    "gt": lambda a, b: apply("lt", b, a),
    "ge": lambda a, b: apply("le", b, a),
    "bitwise_not": _not,
    "logical_not": lambda x: _not(cast(x, BOOL)),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor")},
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda x, mask, value: where(mask, cast(value, x.dtype), x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "round": _round,
    "sign": lambda x: cast((x > 0) - (x < 0), x.dtype),
    "square": lambda x: x * x,
    "reciprocal": lambda x: apply("div", 1, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    "exp": _exp,
    "log2": _log2,
    "log10": lambda x: _log(x) / math.log(10),
    "log1p": _log1p,
    "lerp": lambda start, end, weight: start + apply("sub", end, start) * weight,
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isfinite": lambda x: apply("abs", x) < math.inf,
    "sigmoid": _sigmoid,
    "log_sigmoid": lambda x: -_softplus(-x),
    "softplus": _softplus,
    "relu": lambda x, inplace=False: where(apply("le", x, 0), 0, x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "silu": lambda x, inplace=False: x * _sigmoid(x),
    "gelu": _gelu,
    "detach": lambda x: apply("detach", x) if x.dtype == FLOAT else x,
    "clone": lambda x: x,
}

_OTHER_NAMES = {
    "div": "truediv true_divide divide",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "sub": "subtract",
    "mul": "multiply",
    "neg": "negative",
    "abs": "absolute",
    "clamp": "clip",
    "clone": "pos contiguous",
    "bitwise_not": "invert",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    **{op: f"bitwise_{op}" for op in ("and", "or", "xor")},
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
}
FUNCTIONS |= {x: FUNCTIONS[name] for name, others in _OTHER_NAMES.items() for x in others.split()}
