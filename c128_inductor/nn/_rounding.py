"""The rounding that DeepSeek-V4 is served with, for `quantize_keys`."""

import torch
from torch import Tensor

from c128_inductor._functional.quantize import fake_quantize
from c128_inductor.kernels.common.formulas import widen
from c128_inductor.kernels.common.pages import SCALED_CHANNELS

_INDEX_BLOCK = 32


def rounded_keys(keys: Tensor, rotary_channels: int) -> Tensor:
    """Of keys or entries after RoPE. Their rotary channels stay as they are."""
    plain, rotary = keys.split([keys.shape[-1] - rotary_channels, rotary_channels], dim=-1)
    return torch.cat([fake_quantize(plain, "fp8", SCALED_CHANNELS), rotary], dim=-1)


def rounded_for_indexer(x: Tensor) -> Tensor:
    """Of the indexer's queries or keys. The rotation spreads outliers, and keeps dot products."""
    return fake_quantize(_hadamard(widen(x)).to(x.dtype), "mxfp4", _INDEX_BLOCK)


def _hadamard(x: Tensor) -> Tensor:
    """`x` times Sylvester's matrix, normalised. Unlike a matrix product, these sums give a row the
    same bits in any batch, so a cache and a whole batch round it alike."""
    channels, half = x.shape[-1], 1
    while half < channels:
        a, b = x.unflatten(-1, (channels // (2 * half), 2, half)).unbind(-2)
        x, half = torch.stack([a + b, a - b], dim=-2).flatten(-3), 2 * half
    return x * channels**-0.5
