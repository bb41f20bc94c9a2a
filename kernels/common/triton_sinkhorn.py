"""Sinkhorn's iteration on small square matrices, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.runtime.triton_host import launch, padded


def sinkhorn(x: Tensor, iterations: int, eps: float) -> Tensor:
    """Each iteration divides the rows of `[..., n, n]` by `eps` + their sums, then the columns."""
    x, size = x.contiguous(), x.shape[-1]
    out, config = torch.empty_like(x), {"SIZE": size, "SIDE": padded(size, 1), "num_warps": 1}
    launch(_sinkhorn, [x.numel() // size**2], [config], x.device, x, out, iterations, eps)
    return out


@triton.jit(do_not_specialize=["iterations"])
def _sinkhorn(
    x: tl.tensor,
    out: tl.tensor,
    iterations: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    places = (tl.program_id(0) * SIZE + rows) * SIZE + columns
    inside = (rows < SIZE) & (columns < SIZE)
    matrix = tl.load(x + places, inside, 0.0)
    for _ in range(iterations):
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 1)[:, None] + eps), 0.0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 0)[None, :] + eps), 0.0)
    tl.store(out + places, matrix, inside)
