"""The indexer's target on Hopper, `hopper.cu`. A library is built for each dtype and head size."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed import cuda as attention
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.indexer.scores.cuda import HEADS, as_lists, library

SOURCE = Path(__file__).with_name("hopper.cu")


def declines(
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
) -> str | None:
    return attention.declines_heads(q, cos, scale)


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
    count = -(-q.shape[1] // HEADS)
    parts = target[None] if count == 1 else target.new_empty(count, *target.shape)
    if parts.numel():
        inputs = dense(q), dense(entries), dense(lse.float()), as_lists(indices), table
        angles = (x if x is None else dense(x.float()) for x in (cos, sin))
        library(SOURCE, q).forward(*inputs, *angles, ratio, scale, q_norm_eps, parts)
    if count != 1:
        torch.logsumexp(parts, 0, out=target)
