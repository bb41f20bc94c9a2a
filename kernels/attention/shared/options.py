"""The options that several attention ops share."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class LogitOptions:
    """How the dot product of a query and a key becomes a logit.

    The `torch` backends apply these in `torch_logits.py`, the Triton kernels in `flash/logits.py`,
    and the TileLang kernels in `jagged/hopper/logits.py`.
    """

    scale: float


@dataclass(frozen=True, kw_only=True)
class Options(LogitOptions):
    """Of compressed and decode attention, for N tokens, H heads and P rotary channels."""

    sink: Tensor | None  # [H], any floating dtype
    cos: Tensor | None  # [N, P / 2], any floating dtype; with `sin`, not always of unit norm (YaRN)
    sin: Tensor | None  # [N, P / 2]; None exactly if `cos` is
    ratio: int  # positive, and unused without entries
    window: int
    q_norm_eps: float | None
    indices: Tensor | None  # [N, K], int32 or int64; None for every visible entry

    def for_rows(self, rows: Tensor | slice) -> Self:
        """The same options for some of the tokens."""
        cos, sin, indices = (
            x if x is None else x[rows] for x in (self.cos, self.sin, self.indices)
        )
        return replace(self, cos=cos, sin=sin, indices=indices)
