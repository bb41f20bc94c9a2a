"""The inputs of jagged attention."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.backward import Tensors
from c128_inductor.kernels.attention.shared.options import LogitOptions


@dataclass(frozen=True, kw_only=True)
class Inputs(LogitOptions):
    """The results are `out`, [N, H, D_v], and `lse`, [N, H] in fp32 (fp64 for fp64).

    With `causal`, a query sees the keys of its sequence whose position is at most its own, and less
    than `window` before it. A position may be negative. Without `causal` it sees them all. A query
    that sees no key has an `out` of zero, and its sink or -inf as its `lse`. Padding has zeros.
    """

    q: Tensor  # [N, H, D]
    k: Tensor  # [M, G, D] in q's dtype; G divides H, and head h reads `h // (H / G)`
    v: Tensor  # [M, G, D_v]
    table: Tensor  # [B, 5], of the queries; only `query_row`, `length` and `position` are read
    kv_table: Tensor  # the same, of the keys
    sink: Tensor | None  # [H], any floating dtype
    causal: bool
    window: int | None
    mods: str | None = None  # a program of `mods/`, whose `q_idx` and `kv_idx` are positions
    captured: Sequence[Tensor] = ()  # what it reads
    needs_grad_captured: Sequence[bool] = ()  # for the backward, which has a gradient for each


@dataclass(frozen=True, kw_only=True)
class Backward(Tensors):
    grad_k: Tensor
    grad_v: Tensor
    grad_captured: Sequence[Tensor] = ()
