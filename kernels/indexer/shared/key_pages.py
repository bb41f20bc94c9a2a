"""How a cache stores the indexer's keys in FP8.

The pool is `[pages, 64 * (D + 4)]` of uint8. A page is 64 rows of D channels as e4m3, and then
the fp32 scale of each row. As in `common.pages`, padding is sent to row 0 as zeros.
"""

import torch
from torch import Tensor

from c128_inductor.kernels.common import fp8
from c128_inductor.kernels.common.pages import PAGE_ROWS

_SCALE_BYTES = 4


def page_bytes(channels: int) -> int:
    return PAGE_ROWS * (channels + _SCALE_BYTES)


def write(pool: Tensor, rows: Tensor, keys: Tensor) -> None:
    channels = keys.shape[1]
    data, scales = fp8.quantize(keys)
    shifts = 8 * torch.arange(_SCALE_BYTES, device=keys.device, dtype=torch.int32)
    scale_bytes = (scales.view(torch.int32).unsqueeze(1) >> shifts) & 255
    stored = torch.cat([data.view(torch.uint8), scale_bytes.byte()], dim=1)

    rows = rows.unsqueeze(1)
    row, byte = rows % PAGE_ROWS, torch.arange(channels + _SCALE_BYTES, device=keys.device)
    in_scales = PAGE_ROWS * channels + row * _SCALE_BYTES + (byte - channels)
    places = torch.where(byte < channels, row * channels + byte, in_scales)
    pool.index_put_((rows // PAGE_ROWS, places), stored.where(rows > 0, 0))


def read(pool: Tensor, pages: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """All the rows of a list of pages."""
    data, scales = pool[pages].split([PAGE_ROWS * channels, PAGE_ROWS * _SCALE_BYTES], dim=1)
    data = data.view(fp8.FP8).unflatten(1, (PAGE_ROWS, channels))
    return fp8.dequantize(data, scales.contiguous().view(torch.float32), dtype).flatten(0, 1)
