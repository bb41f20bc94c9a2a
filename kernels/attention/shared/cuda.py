"""What the launchers of the kernels that are built on `hopper/` share."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common.layout import dense_floats, dense_int32
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.device import why_not_hopper

DTYPES = (torch.bfloat16, torch.float16)
CHANNELS = (128, 256, 512)

# These mirror the kernels: the rows of a tile, and the channels that may be rotary.
TILE_ROWS = 64
CHUNK = 64


def declines_heads(q: Tensor, cos: Tensor | None, scale: float) -> str | None:
    if q.dtype not in DTYPES:
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if q.shape[2] not in CHANNELS:
        return f"it takes heads of 128, 256 or 512 channels, not {q.shape[2]}"
    if cos is not None and 2 * cos.shape[1] > CHUNK:
        return f"it takes at most {CHUNK} rotary channels, not {2 * cos.shape[1]}"
    if scale <= 0:
        return f"it takes a positive scale, not {scale}"
    return why_not_hopper(q.device) or nvcc.why_unavailable()


def defines(dtype: torch.dtype, channels: int, listed: bool = False) -> dict[str, nvcc.Define]:
    return {"C128_ELEMENT": dtype, "C128_CHANNELS": channels, "C128_LISTED": listed}


class NativeOptions(NamedTuple):
    """`Options` in the layouts that the kernels read, and in the order of the C++ parameters."""

    sink: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    ratio: int
    window: int
    scale: float
    q_norm_eps: float | None
    indices: Tensor | None

    @classmethod
    def of(cls, options: Options) -> Self:
        indices = options.indices
        if indices is not None:  # the kernels need at least one column
            indices = dense_int32(indices if indices.shape[1] else F.pad(indices, (0, 1), value=-1))
        return cls(
            sink=dense_floats(options.sink),
            cos=dense_floats(options.cos),
            sin=dense_floats(options.sin),
            ratio=options.ratio,
            window=options.window,
            scale=options.scale,
            q_norm_eps=options.q_norm_eps,
            indices=indices,
        )
