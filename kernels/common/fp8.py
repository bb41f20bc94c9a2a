"""Rounding to e4m3, with one scale for each row. The scale is a power of two."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn

LARGEST = 448.0

_BITS = {LARGEST: 0x43E00000, 6.0: 0x40C00000}  # of the largest e4m3 and e2m1, as fp32


def scale_exponents(x: Tensor, largest: float = LARGEST, least: float = 1e-4) -> Tensor:
    """For each row of fp32 `x`: the exponent, biased by 127, of the least scale that brings it, and
    a magnitude of `least`, down to `largest`."""
    size = x.abs().amax(-1).clamp(min=least)
    # ceil(log2(size / largest)), in integers: a compiler may round that division differently.
    return ((size.view(torch.int32) - _BITS[largest] + (1 << 23) - 1) >> 23) + 127


def power_of_two(biased_exponents: Tensor) -> Tensor:
    return (biased_exponents << 23).view(torch.float32)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as e4m3, and its rows' fp32 scales. A row that is not finite has a scale of NaN."""
    x = x.float()
    scales = power_of_two(scale_exponents(x)).where(x.isfinite().all(-1), torch.nan)
    return (x / scales.unsqueeze(-1)).to(FP8), scales


def dequantize(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (data.float() * scales.unsqueeze(-1)).to(dtype)


def rounded(x: Tensor) -> Tensor:
    return dequantize(*quantize(x), x.dtype)
