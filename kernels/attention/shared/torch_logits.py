"""Where the `torch` backends make a logit, and its derivative."""

from torch import Tensor

from c128_inductor.kernels.attention.shared.options import LogitOptions


def logits_of(dots: Tensor, options: LogitOptions) -> Tensor:
    return dots * options.scale


def grad_dots_of(grad_logits: Tensor, dots: Tensor, options: LogitOptions) -> Tensor:
    return grad_logits * options.scale
