"""The inputs of jagged attention."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.options import LogitOptions


@dataclass(frozen=True, kw_only=True)
class Inputs(LogitOptions):
    """The results are `out`, like q, and `lse`, [N, H] in fp32 (fp64 for fp64) and 0 in padding.

    With `causal`, a query sees the keys of its sequence whose position is at most its own, and less
    than `window` before it. A position may be negative. Without `causal` it sees them all. A query
    that sees no key has an `out` of zero, and its sink or -inf as its `lse`.
    """

    q: Tensor  # [N, H, D]
    k: Tensor  # [M, G, D] in q's dtype; G divides H, and head h reads `h // (H / G)`
    v: Tensor  # like k
    table: Tensor  # [B, 5], of the queries; only `query_row`, `length` and `position` are read
    kv_table: Tensor  # the same, of the keys
    sink: Tensor | None  # [H], any floating dtype
    causal: bool
    window: int | None
