"""What the `torch` backends share."""

from collections.abc import Iterator

import torch
from torch import Tensor

# The size of a block's largest temporary. On the CPU it should stay in cache; on a GPU it should
# hide the launches of some fifty small kernels.
_CPU_BLOCK_ELEMENTS = 1 << 20
_GPU_BLOCK_ELEMENTS = 1 << 26


def block_elements(device: torch.device) -> int:
    return _CPU_BLOCK_ELEMENTS if device.type == "cpu" else _GPU_BLOCK_ELEMENTS


def blocks(rows: int, row_elements: int, device: torch.device) -> Iterator[slice]:
    """Cut `rows` into blocks, so that a temporary with `row_elements` in each row stays bounded."""
    step = max(1, block_elements(device) // max(1, row_elements))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def add_rows(total: Tensor, rows: Tensor, values: Tensor) -> None:
    """`total[rows] += values`, through the op that uses no atomics on this device."""
    rows, values = rows.flatten(), values.flatten(0, -2).to(total.dtype)
    if total.is_cpu:
        total.index_add_(0, rows, values)
    else:
        total.index_put_((rows,), values, accumulate=True)


def sum_rows(terms: Tensor) -> Tensor:
    """In fp64 on the CPU, where the additions would otherwise cause most of the sum's error."""
    return terms.sum(0, dtype=torch.float64 if terms.is_cpu else None)


def arithmetic_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    return x.to(arithmetic_dtype(x.dtype))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate adjacent pairs of the last `2 * cos.shape[-1]` channels."""
    pairs = cos.shape[-1]
    plain, rotary = x.split([x.shape[-1] - 2 * pairs, 2 * pairs], dim=-1)
    a, b = rotary.unflatten(-1, (pairs, 2)).unbind(-1)
    rotary = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1).flatten(-2)
    return torch.cat([plain, rotary], dim=-1)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()
