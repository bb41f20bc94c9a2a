"""Quicker forms of the layer's projections, norms and angles, for a step of few tokens.

They change a result's last bits, so deterministic algorithms turn them off.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from c128_inductor._compat import (
    is_dynamic,
    is_eager,
    is_exporting,
    is_transformed,
    runs_only_forward,
)

_DEVICES = ("cuda",)
_DTYPES = (torch.bfloat16, torch.float16)
_MOST_POSITIONS = 1024  # for more, fp64 would be slow on most GPUs


def project(module: Any, x: Tensor) -> Tensor:
    """`module(x)`. For one token, a bare `nn.Linear` becomes a sum of products.

    cuBLAS takes two kernels for each small matrix, and Inductor fuses the sums with each other.
    """
    if is_small_step(x, 1) and _is_bare_linear(module, x):
        return sum_of_products(x, module.weight)
    return module(x)


def sum_of_products(x: Tensor, matrix: Tensor) -> Tensor:
    """`[..., A]` times `[..., B, A]` gives `[..., B]`."""
    return (x.float().unsqueeze(-2) * matrix.float()).sum(-1).to(x.dtype)


def within_a_turn(angles: Tensor) -> Tensor:
    """The same angles to 1e-7. A GPU's cosine of a large one adds 2 µs to each kernel with RoPE."""
    if not is_small_step(angles, _MOST_POSITIONS):
        return angles
    wide = angles.double()
    return (wide - (wide * (1 / math.tau)).round() * math.tau).to(angles.dtype)


def can_fuse_norm(module: Any, x: Tensor) -> bool:
    """Whether `F.rms_norm` may stand in for this norm."""
    return is_eager_step(x) and not module.training and runs_only_forward(module)


def is_eager_step(x: Tensor) -> bool:
    """Whether `x` is `[B, 1, ...]` of an eager decode step, in which fewer launches may do."""
    if not is_eager() or torch.is_grad_enabled() or torch.are_deterministic_algorithms_enabled():
        return False
    if type(x) is not Tensor or x.dtype not in _DTYPES or x.shape[1] != 1 or is_transformed():
        return False
    return x.device.type in _DEVICES and not torch.is_autocast_enabled(x.device.type)


def is_small_step(x: Tensor, most_rows: int) -> bool:
    """Whether `x` has at most so many rows, in a decode step that is being compiled."""
    if not torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or is_exporting():
        return False
    if x.device.type not in _DEVICES or torch.are_deterministic_algorithms_enabled():
        return False
    if type(x) is not Tensor or is_transformed() or any(is_dynamic(size) for size in x.shape[:-1]):
        return False
    return 0 < math.prod(x.shape[:-1]) <= most_rows


def _is_bare_linear(module: Any, x: Tensor) -> bool:
    """Any other module is called, so that its hooks and adapters work."""
    if type(module) is not nn.Linear or module.bias is not None or not runs_only_forward(module):
        return False
    return is_plain(module.weight, x) and module.weight.shape[1] == x.shape[-1]


def is_plain(weight: Any, x: Tensor) -> bool:
    """Whether it is an ordinary parameter of the 16-bit dtype of `x`, outside autocast."""
    if type(weight) is not nn.Parameter or torch.is_autocast_enabled(x.device.type):
        return False
    return weight.dtype == x.dtype and x.dtype in _DTYPES
