"""What the launchers of the kernels that are built on `hopper/` share."""

import torch
import torch.nn.functional as F

from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common.layout import dense_floats, dense_int32
from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.runtime import nvcc


def defines(dtype: torch.dtype, channels: int, listed: bool = False) -> dict[str, nvcc.Define]:
    return sm90.defines(dtype, channels) | {"C128_LISTED": listed}


def record_of(options: Options) -> sm90.Record:
    """What `Params` reads, in the layouts that it needs."""
    indices = options.indices
    if indices is not None:  # the kernels need at least one column
        indices = dense_int32(indices if indices.shape[1] else F.pad(indices, (0, 1), value=-1))
    return sm90.logit_options(options) | {
        "sink": dense_floats(options.sink),
        "ratio": options.ratio,
        "window": options.window,
        "indices": indices,
    }
