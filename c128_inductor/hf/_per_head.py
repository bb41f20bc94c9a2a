"""A product with a matrix for each head, whose result and gradient have the heads side by side.

`einsum` leaves the heads outermost. Eager code would then copy tensors as large as `q` to give
attention its layout, and copy them again to append the rotary channels.
"""

from typing import Any

import torch
from torch import Tensor

from c128_inductor._compat import is_eager, is_transformed


def per_head(x: Tensor, matrices: Tensor, tail: Tensor | None = None) -> Tensor:
    """`x` `[N, H, A]` times `matrices` `[H, A, B]`, followed by `tail` `[N, H, C]`."""
    tail = x[..., :0].detach() if tail is None else tail
    is_plain = is_eager() and not is_transformed()
    if is_plain and x.dtype == matrices.dtype and not torch.is_autocast_enabled(x.device.type):
        return _PerHead.apply(x, matrices, tail.to(x.dtype))  # type: ignore[no-any-return]
    product = torch.einsum("nha,hab->nhb", x, matrices)
    return torch.cat([product, tail.to(product.dtype)], dim=2)


class _PerHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, tail: Tensor) -> Tensor:
        needs_x, needs_matrices, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_matrices else None, matrices if needs_x else None)
        ctx.width = width = matrices.shape[2]
        out = x.new_empty(*x.shape[:2], width + tail.shape[2])
        torch.bmm(x.transpose(0, 1), matrices, out=out[..., :width].transpose(0, 1))
        out[..., width:] = tail
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        (x, matrices), of_product = ctx.saved_tensors, grad[..., : ctx.width]
        return (
            None if matrices is None else per_head(of_product, matrices.mT),
            None if x is None else x.permute(1, 2, 0) @ of_product.transpose(0, 1),
            grad[..., ctx.width :],
        )
