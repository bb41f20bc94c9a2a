"""The rounding that models are served with, as elementwise ATen code that Inductor fuses."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.forms import Jagged
from c128_inductor._checks import FLOATS, check_int, check_tensor
from c128_inductor._compat import fail
from c128_inductor.kernels.common.fp8 import LARGEST, power_of_two, scale_exponents

Format = Literal["fp8", "mxfp4", "nvfp4"]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def fake_quantize(x: Tensor, format: Format, block_size: int) -> Tensor:
    """Round each `block_size` channels with one scale, to the nearest value and ties to even.

    Args:
        x: `[..., D]`, dense or jagged. A last block that is shorter has its own scale.
        format: "fp8" has e4m3 values, and the other two e2m1. The scale of "nvfp4" is an e4m3, and
            the others' a power of two.

    Returns:
        A tensor like `x`, whose gradient passes straight through. A block that is not finite
        becomes NaN.
    """
    check_tensor("x", x, FLOATS)
    if not isinstance(format, str):
        fail(TypeError, f"format must be a str, got {type(format).__name__}")
    if format not in _ROUNDINGS:
        fail(ValueError, f"format must be one of {', '.join(_ROUNDINGS)}, got '{format}'")
    check_int("block_size", block_size, 1)
    if x.dim() < 1 + 2 * x.is_nested:
        fail(ValueError, "x must have a last dimension of channels, and has none")
    if x.is_nested:
        form = Jagged("x", x)
        values = form.pack("x", x, *["*"] * (x.dim() - 2))
        return form.unpack(fake_quantize(values, format, block_size))

    channels = x.shape[-1]
    padded = F.pad(x.detach().float(), (0, -channels % block_size))
    blocks = padded.unflatten(-1, (padded.shape[-1] // block_size, block_size))
    rounded = _ROUNDINGS[format](blocks).where(blocks.isfinite().all(-1, keepdim=True), torch.nan)
    # Subtracting zero adds the gradient and changes no bit, even of -0.
    return rounded.flatten(-2)[..., :channels].to(x.dtype) - (x.detach() - x)


def _fp8(blocks: Tensor) -> Tensor:
    scales = power_of_two(scale_exponents(blocks)).unsqueeze(-1)
    return _to_e4m3(blocks / scales) * scales


def _mxfp4(blocks: Tensor) -> Tensor:
    exponents = scale_exponents(blocks, largest=_E2M1[-1], least=_E2M1[-1] * 2.0**-126)
    return _to_e2m1(blocks, power_of_two(exponents).unsqueeze(-1))


def _nvfp4(blocks: Tensor) -> Tensor:
    # In fp32 a compiler may multiply by the reciprocal, which rounds differently.
    scales = (blocks.abs().amax(-1, keepdim=True).double() / _E2M1[-1]).float()
    return _to_e2m1(blocks, _to_e4m3(scales.clamp(2.0**-9, LARGEST)))


def _to_e4m3(x: Tensor) -> Tensor:
    """In fp32, since Triton has no e4m3 before Ada."""
    step = power_of_two((x.abs().view(torch.int32) >> 23).clamp(min=127 - 6) - 3)
    return (x / step).round() * step


def _to_e2m1(x: Tensor, scales: Tensor) -> Tensor:
    """It compares with exact products, since a GPU's division could move a tie."""
    size, rounded = x.abs(), torch.zeros_like(x)
    for number, (low, high) in enumerate(pairwise(_E2M1)):
        middle = (low + high) / 2 * scales
        rounded = torch.where(size >= middle if number % 2 else size > middle, high, rounded)
    return (rounded * scales).copysign(x)


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {"fp8": _fp8, "mxfp4": _mxfp4, "nvfp4": _nvfp4}
