"""The inputs of compressed attention."""

from dataclasses import dataclass

from torch import Tensor

from c128_inductor.kernels.attention.shared.backward import Tensors
from c128_inductor.kernels.attention.shared.options import Options


@dataclass(frozen=True, kw_only=True)
class Inputs(Options):
    """The results are `out`, like q, and `lse`, [N, H] in fp32 (fp64 for fp64) and 0 in padding."""

    q: Tensor  # [N, H, D]
    kv: Tensor  # [M, D] in q's dtype, addressed by the table's `key_row`
    entries: Tensor | None  # [E, D] in q's dtype, addressed by the table's `entry_row`
    table: Tensor  # [B, 5], see `common.table`


@dataclass(frozen=True, kw_only=True)
class Backward(Tensors):
    grad_kv: Tensor
    grad_entries: Tensor | None
