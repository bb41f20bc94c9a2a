"""The inputs of the indexer's loss over every visible entry."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.indexer.target.inputs import Attended


@dataclass(frozen=True, kw_only=True)
class Inputs(Attended):
    """The result is `loss`, [N] in fp32 (fp64 for fp64), and 0 for a token that sees no entry."""

    index_q: Tensor  # [N, H_i, D_i]
    index_keys: Tensor  # [E, D_i] in index_q's dtype
    weights: Tensor  # [N, H_i], any floating dtype
