"""The inputs of the indexer's target."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.options import LogitOptions


@dataclass(frozen=True, kw_only=True)
class Attended(LogitOptions):
    """All are as attention took or returned them."""

    q: Tensor
    entries: Tensor
    lse: Tensor
    table: Tensor
    cos: Tensor | None
    sin: Tensor | None
    ratio: int
    q_norm_eps: float | None


@dataclass(frozen=True, kw_only=True)
class Inputs(Attended):
    """The result is `target`, [N, K] in fp32 (fp64 for fp64), and -inf where the index is not that
    of a visible entry."""

    indices: Tensor
