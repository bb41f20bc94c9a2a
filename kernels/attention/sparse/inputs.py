"""The inputs of sparse attention."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.backward import Tensors
from c128_inductor.kernels.attention.shared.options import LogitOptions, Options


@dataclass(frozen=True, kw_only=True)
class Inputs(LogitOptions):
    """The results are `out`, [N, H, value_dim], and `lse`, [N, H] in fp32 (fp64 for fp64).

    A query that sees no key has an `out` of zero, and its sink or -inf as its `lse`. Padding has
    zeros.
    """

    q: Tensor  # [N, H, D]
    kv: Tensor  # [M, D] in q's dtype
    indices: Tensor  # [N, K], int32 or int64; a number that no key of the sequence has is none
    table: Tensor  # [B, 5], of the queries; only `query_row` and `length` matter
    kv_table: Tensor  # the same, of the keys, whose `position` is 0
    sink: Tensor | None  # [H], any floating dtype
    value_dim: int  # a key's value is so many of its first channels

    def options(self) -> Options:
        """Those with which compressed attention would see the keys as its listed entries."""
        return Options(
            scale=self.scale,
            sink=self.sink,
            cos=None,
            sin=None,
            ratio=1,
            window=0,
            q_norm_eps=None,
            indices=self.indices,
        )


@dataclass(frozen=True, kw_only=True)
class Backward(Tensors):
    grad_kv: Tensor
