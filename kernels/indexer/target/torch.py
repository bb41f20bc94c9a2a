"""The indexer's target in plain PyTorch: the log of an entry's weights, summed over the heads.

q, entries, cos, sin, lse   as for attention
indices   [N, K]   int32 or int64
target    [N, K]   fp32, or fp64 for fp64; -inf where the index is not of a visible entry
"""

import torch
from torch import Tensor

from c128_inductor.kernels.common.formulas import rotate, widen
from c128_inductor.kernels.indexer.scores.torch import Listed, in_blocks, with_zero_row


def declines(q: Tensor, *inputs: object) -> str | None:
    return None


def formula(
    q: Tensor,
    lse: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    scale: float,
    q_norm_eps: float | None,
    listed: Listed,
) -> Tensor:
    block, q = listed.block, widen(q[listed.block])
    if q_norm_eps is not None:
        q = q * (q.square().mean(-1, keepdim=True) + q_norm_eps).rsqrt()
    if cos is not None and sin is not None:
        q = rotate(q, cos[block, None].to(q.dtype), sin[block, None].to(q.dtype))
    log_weights = listed.dots(q) * scale - lse[block, :, None]
    return log_weights.logsumexp(1).where(listed.seen, -torch.inf)


def forward(
    q: Tensor,
    entries: Tensor,
    lse: Tensor,
    indices: Tensor,
    table: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    ratio: int,
    scale: float,
    q_norm_eps: float | None,
    *,
    target: Tensor,
) -> None:
    entries = with_zero_row(entries, table, ratio, "entries")
    for listed in in_blocks(entries, indices, table, ratio, q.shape[1]):
        target[listed.block] = formula(q, lse, cos, sin, scale, q_norm_eps, listed)
