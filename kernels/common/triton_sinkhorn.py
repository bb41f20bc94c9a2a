"""Sinkhorn's iteration on small square matrices, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.runtime.triton_host import launch, padded


def sinkhorn(x: Tensor, iterations: int, eps: float) -> Tensor:
    """Each iteration divides the rows of `[..., n, n]` by `eps` + their sums, then the columns."""
    x, size = x.contiguous(), int(x.shape[-1])
    out, grid = torch.empty_like(x), (x.numel() // size**2,)
    config = {"ITERATIONS": iterations, "EPS": eps, "SIZE": size, "SIDE": padded(size, 1)}
    if torch.compiler.is_compiling():  # Inductor takes the kernel into its graph
        _sinkhorn[grid](x, out, **config, num_warps=1)
    else:
        launch(_sinkhorn, grid, [config], x.device, x, out, num_warps=1)
    return out


@triton.jit
def _sinkhorn(
    x: tl.tensor,
    out: tl.tensor,
    ITERATIONS: tl.constexpr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    rows, columns = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
    places = (tl.program_id(0) * SIZE + rows) * SIZE + columns
    inside = (rows < SIZE) & (columns < SIZE)
    matrix = tl.load(x + places, inside, 0.0)
    for _ in range(ITERATIONS):
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 1)[:, None] + EPS), 0.0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 0)[None, :] + EPS), 0.0)
    tl.store(out + places, matrix, inside)
