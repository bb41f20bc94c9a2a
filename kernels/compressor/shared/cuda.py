"""What the CUDA launchers of both compressors share."""

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def declines_dtypes(*tensors: Tensor) -> str | None:
    for x in tensors:
        if x.dtype not in DTYPES:
            return f"it takes float32, bfloat16 and float16, not {x.dtype}"
    return None
