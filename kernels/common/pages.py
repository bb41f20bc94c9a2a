"""How a cache stores keys: in a pool of pages, 64 rows to a page.

A pool is `[pages, 64, D]` in a floating dtype, or `[pages, bytes]` of uint8 in FlashMLA's FP8
format. There a page is 64 data rows, then 64 scale rows, then padding to a whole data row.

    data row    D - 64 channels as e4m3, then the last 64, which are rotary, as bf16
    scale row   a byte for each 64 e4m3 channels: the exponent of their scale, biased by 127;
                then a byte of padding

Row 0 belongs to no sequence. Padding is sent there, as zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import widen
from c128_inductor.kernels.common.fp8 import FP8, power_of_two, scale_exponents

PAGE_ROWS = 64
SCALED_CHANNELS = 64  # share one scale; the last this many channels are kept in bf16


def empty(pages: int, channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype != FP8:
        return torch.zeros(pages, PAGE_ROWS, channels, dtype=dtype, device=device)
    data, scales = row_bytes(channels)
    page_bytes = -(-PAGE_ROWS * (data + scales) // data) * data
    return torch.zeros(pages, page_bytes, dtype=torch.uint8, device=device)


def row_bytes(channels: int) -> tuple[int, int]:
    """The sizes of a data row and of a scale row."""
    return channels + SCALED_CHANNELS, channels // SCALED_CHANNELS


def rows_of(pages: Tensor) -> Tensor:
    """The rows of a list of pages, in order."""
    return (pages[..., None] * PAGE_ROWS + torch.arange(PAGE_ROWS, device=pages.device)).flatten()


def read(pool: Tensor, rows: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    return _decode(pool[_index(pool, rows, channels)], channels).to(dtype)


def write(pool: Tensor, rows: Tensor, keys: Tensor) -> None:
    stored = _encode(keys, pool.dtype).where(rows[..., None] > 0, 0)
    pool.index_put_(_index(pool, rows, keys.shape[1]), stored)


def as_stored(pool: Tensor, keys: Tensor) -> Tensor:
    """What `read` would give after a `write`."""
    return _decode(_encode(keys, pool.dtype), keys.shape[1]).to(keys.dtype)


def _index(pool: Tensor, rows: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    page, row = rows // PAGE_ROWS, rows % PAGE_ROWS
    if pool.dtype != torch.uint8:
        return page, row
    data, scales = row_bytes(channels)
    byte, row = torch.arange(data + scales, device=rows.device), row[..., None]
    in_scales = PAGE_ROWS * data + row * scales + (byte - data)
    return page[..., None], torch.where(byte < data, row * data + byte, in_scales)


def _encode(keys: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != torch.uint8:
        return keys.to(dtype)
    scaled = keys[:, :-SCALED_CHANNELS].float().unflatten(1, (-1, SCALED_CHANNELS))
    exponents = scale_exponents(scaled)
    data = (scaled / power_of_two(exponents)[..., None]).to(FP8).view(torch.uint8).flatten(1)
    words = keys[:, -SCALED_CHANNELS:].bfloat16().view(torch.int16)
    rotary = torch.stack([words & 255, (words >> 8) & 255], dim=2).flatten(1)
    return torch.cat([data, rotary.byte(), F.pad(exponents, (0, 1)).byte()], dim=1)


def _decode(stored: Tensor, channels: int) -> Tensor:
    if stored.dtype != torch.uint8:
        return stored
    sizes = [channels - SCALED_CHANNELS, 2 * SCALED_CHANNELS, row_bytes(channels)[1] - 1, 1]
    data, rotary, exponents, _ = stored.split(sizes, dim=1)
    scaled = widen(data.view(FP8)).unflatten(1, (-1, SCALED_CHANNELS))
    scaled = (scaled * power_of_two(exponents.int())[..., None]).flatten(1)
    low, high = rotary.int().unflatten(1, (-1, 2)).unbind(2)
    return torch.cat([scaled, ((high << 24) | (low << 16)).view(torch.float32)], dim=1)
