"""An all-gather over the ranks of a mesh, which has a gradient and compiles."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from c128_inductor._compat import fail, gather_rows, sum_and_scatter_rows


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, DeviceMesh):
        fail(TypeError, f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        fail(ValueError, f"mesh must have one dimension, as mesh[name] has, got {mesh.ndim}")


def gather(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Concatenate every rank's `[n, ...]`. The backward sums the gradients of all the ranks."""
    return _Gather.apply(x, mesh.size(), mesh.get_group().group_name)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: int, group: str) -> Tensor:
        ctx.peers = ranks, group
        return gather_rows(x.contiguous(), ranks, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return sum_and_scatter_rows(grad.contiguous(), *ctx.peers), None, None
