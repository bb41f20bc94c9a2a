"""Where the kernels make a logit, and its derivative. Logits are in base 2, ready for `exp2`."""

from typing import NamedTuple, Self

import triton
import triton.language as tl

from c128_inductor.kernels.attention.shared.options import LogitOptions

LOG2_E = tl.constexpr(1.4426950408889634)


class Logits(NamedTuple):
    """`LogitOptions` as a kernel's argument."""

    scale: float

    @classmethod
    def of(cls, options: LogitOptions) -> Self:
        return cls(options.scale)


@triton.jit
def logits_of(dots: tl.tensor, options: Logits) -> tl.tensor:
    return dots * (options.scale * LOG2_E)


@triton.jit
def grad_scores_of(grad_logits: tl.tensor, dots: tl.tensor, options: Logits) -> tl.tensor:
    """The gradient of `scale * dots`, from that of the logits in base e.

    The scale is left to the caller, which can often apply it once, after its loop.
    """
    return grad_logits
