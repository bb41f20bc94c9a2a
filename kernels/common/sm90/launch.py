"""The Python side of the headers beside this file."""

from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense_floats
from c128_inductor.kernels.runtime import nvcc

DTYPES = (torch.bfloat16, torch.float16)
CHANNELS = (128, 256, 512)  # of an attention head

# These mirror `fragment.cuh`: the rows of a tile, and the channels of a chunk.
TILE_ROWS = 64
CHUNK = 64

# A launcher's arguments by name, which C++ reads as a `Record`.
Record = dict[str, Any]


def declines(q: Tensor) -> str | None:
    """Why no kernel that is built on these headers can serve `q`, whatever its shape."""
    return None if q.dtype in DTYPES else f"it takes bfloat16 and float16, not {q.dtype}"


def declines_heads(
    q: Tensor, cos: Tensor | None, scale: float, channels: tuple[int, ...] = CHANNELS
) -> str | None:
    """The same for a kernel that computes attention's logits."""
    if q.shape[2] not in channels:
        sizes = f"{', '.join(map(str, channels[:-1]))} or {channels[-1]}"
        return f"it takes heads of {sizes} channels, not {q.shape[2]}"
    if cos is not None and 2 * cos.shape[1] > CHUNK:
        return f"it takes at most {CHUNK} rotary channels, not {2 * cos.shape[1]}"
    return declines_scale(scale) or declines(q)


def declines_scale(scale: float) -> str | None:
    return None if scale > 0 else f"it takes a positive scale, not {scale}"


def defines(dtype: torch.dtype, channels: int) -> dict[str, nvcc.Define]:
    return {"C128_ELEMENT": dtype, "C128_CHANNELS": channels}


def logit_options(inputs: Any) -> Record:
    """The scale, and what `rope.cuh` reads."""
    return {
        "cos": dense_floats(inputs.cos),
        "sin": dense_floats(inputs.sin),
        "scale": inputs.scale,
        "q_norm_eps": inputs.q_norm_eps,
    }


def scatter_sums(total: Tensor, *, ordered: bool) -> Record:
    """What `scatter_add.cuh` needs to add rows to `total`, with the same bits on every run if
    `ordered`."""
    if not ordered:
        return {"total": total, "exact": None, "peaks": None}
    exact = torch.zeros_like(total, dtype=torch.float64)
    return {"total": total, "exact": exact, "peaks": total.new_zeros(len(total))}


def copy_scattered(total: Tensor, gradient: Tensor) -> None:
    """Copy what `scatter_add.cuh` has added up, and put its channels back in order."""
    gradient.view(-1, 2, 4, 2).copy_(total.view(-1, 4, 2, 2).transpose(1, 2))
