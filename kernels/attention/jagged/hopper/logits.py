"""Where the kernels make a logit, and its derivative. Importing this does not import TileLang.

A logit is `scale * score(dot)`. The kernels mask the scores and take their maximum before they
scale them, which lets the scale and the subtraction in front of `exp2` be one FMA.
"""

from dataclasses import dataclass
from typing import Any, Self

from c128_inductor.kernels.attention.shared.options import LogitOptions


@dataclass(frozen=True)
class Logits:
    """The `LogitOptions` that are compiled into a kernel. The scale is an argument instead."""

    @classmethod
    def of(cls, options: LogitOptions) -> Self:
        return cls()

    def score(self, dot: Any, scale: Any) -> Any:
        return dot

    def slope(self, dot: Any, scale: Any) -> Any:
        """The derivative of `score`."""
        return 1.0
