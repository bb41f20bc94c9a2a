"""Where the kernels make a logit, and its derivative. Logits are in base 2, ready for `exp2`."""

from typing import Any, NamedTuple, Self

import triton
import triton.language as tl

from c128_inductor.kernels.attention.mods.captured import Captured
from c128_inductor.kernels.attention.mods.triton import add_term, arguments_of, function_of
from c128_inductor.kernels.attention.shared.options import LogitOptions

LOG2_E = tl.constexpr(1.4426950408889634)

_RESULTS = tl.constexpr(4)  # that a function of `mods/triton.py` returns before its terms


class Logits(NamedTuple):
    """`LogitOptions` and any mods, as a kernel's argument."""

    scale: float
    arguments: tuple[Any, ...] | None = None
    MODS: tl.constexpr = tl.constexpr(None)
    SUMMATION: tl.constexpr = tl.constexpr(None)
    HAS_MODS: tl.constexpr = tl.constexpr(False)

    @classmethod
    def of(cls, options: LogitOptions) -> Self:
        return cls(options.scale)

    def with_mods(self, mods: str, captured: Captured) -> Self:
        constants = function_of(mods, captured.layouts()), captured.summation, True
        return type(self)(self.scale, arguments_of(captured), *map(tl.constexpr, constants))


class Pairs(NamedTuple):
    """What the mods are told about a block of dot products. Each field broadcasts to the block."""

    b: tl.tensor
    h: tl.tensor
    q_idx: tl.tensor
    kv_idx: tl.tensor


@triton.jit
def logits_of(dots: tl.tensor, options: Logits) -> tl.tensor:
    """Without mods. The derivative by `scale * dots` is 1, and the scale is left to the caller."""
    return dots * (options.scale * LOG2_E)


@triton.jit
def modded_logits(dots: tl.tensor, pairs: Pairs, options: Logits) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and dropout's factors."""
    results = _evaluate(dots, 0.0, pairs, options)
    logits, _ = tl.broadcast(results[0], dots)
    return logits, results[1]


@triton.jit
def modded_gradients(
    dots: tl.tensor,
    log2_sum: tl.tensor,
    grad_weights: tl.tensor,
    delta: tl.tensor,
    pairs: Pairs,
    options: Logits,
    OF_CAPTURED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights after dropout, and the gradient of `scale * dots`, which are -inf where hidden.

    With OF_CAPTURED, it also adds to the gradients of the learned tensors.
    """
    results = _evaluate(dots, log2_sum, pairs, options)
    keep, weights, sloped = results[1], results[2], results[3]
    factor = keep * grad_weights - delta
    if OF_CAPTURED:
        for term in tl.static_range(_RESULTS, len(results)):
            add_term(results[term], factor, options.SUMMATION)
    return weights * keep, sloped * factor


@triton.jit
def _evaluate(dots: tl.tensor, log2_sum: tl.tensor, pairs: Pairs, options: Logits) -> tl.tuple:
    b, h = pairs.b.to(tl.int32), pairs.h.to(tl.int32)
    q_idx, kv_idx = pairs.q_idx.to(tl.int32), pairs.kv_idx.to(tl.int32)
    return options.MODS(dots, log2_sum, options.scale, b, h, q_idx, kv_idx, options.arguments)
