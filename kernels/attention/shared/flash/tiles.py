"""The tiles of the attention kernels, by head size and by the card's shared memory.

Hopper's for `attend` at 512 channels is the fastest of seven on an H200. The rest come from the
compiler's reports: the next larger tile mostly spills registers inside its loop, exceeds the shared
memory, or has its warps repeat each other's products.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from c128_inductor.kernels.runtime import triton_host
from c128_inductor.kernels.runtime.device import DeviceProperties, properties_of
from c128_inductor.kernels.runtime.triton_host import Tile, padded


class _Option(NamedTuple):
    width: int  # the most channels
    kib: int  # the least shared memory
    rows: int
    keys: int
    warps: int
    stages: int


_A100, _HOPPER = 160, 220  # and the consumer cards have 99

# For 16-bit dtypes, best first.
_OPTIONS = {
    "attend": [
        _Option(64, 0, 128, 64, 4, 3),
        _Option(128, _HOPPER, 128, 128, 8, 3),
        _Option(128, _A100, 128, 64, 8, 3),
        _Option(128, 0, 128, 64, 8, 2),
        _Option(256, _HOPPER, 128, 64, 8, 2),
        _Option(256, _A100, 64, 32, 8, 3),
        _Option(256, 0, 64, 32, 8, 2),
        _Option(512, _HOPPER, 64, 64, 8, 2),
        _Option(512, _A100, 32, 64, 8, 3),
        _Option(512, 0, 32, 32, 8, 3),
    ],
    "attend_fp8": [_Option(512, 0, 32, 32, 8, 2)],  # the keys take room before and after decoding
    "grad_queries": [
        _Option(64, 0, 128, 64, 8, 3),
        _Option(128, _A100, 128, 64, 8, 3),
        _Option(128, 0, 128, 32, 8, 2),
        _Option(256, _HOPPER, 128, 32, 8, 2),
        _Option(256, _A100, 32, 64, 8, 2),
        _Option(512, _A100, 32, 64, 8, 2),
        _Option(512, 0, 16, 32, 4, 2),
    ],
    "grad_keys": [
        _Option(64, 0, 32, 128, 8, 3),
        _Option(128, _HOPPER, 32, 128, 8, 3),
        _Option(128, 0, 64, 64, 8, 2),
        _Option(256, 0, 64, 16, 8, 2),
        _Option(512, 0, 32, 16, 8, 2),
    ],
}
_SMALLEST = _Option(1024, 0, 16, 16, 8, 2)
# Products of fp32 do not run on the tensor cores, and hold a whole row of an operand in registers.
_FP32_OPTIONS = [_Option(64, 0, 32, 32, 8, 2), _Option(512, 0, 16, 16, 8, 1)]


def declines(q: Tensor, *, values: bool) -> str | None:
    """The backward holds 16 rows each of the queries, their gradient, the keys and any values.
    These limits keep that within 99 KB."""
    most = (1024 if values else 2048) // q.itemsize
    if q.dtype in triton_host.DTYPES and q.shape[2] > most:
        return f"it takes heads of at most {most} channels in {q.dtype}, not {q.shape[2]}"
    return triton_host.declines_dtype(q)


def tiles_for(kernel: str, q: Tensor) -> list[Tile]:
    """Best first. Those after the first serve where it proves too large."""
    return _tiles(kernel, q.dtype, padded(q.shape[2]), properties_of(q.device))


@functools.cache
def _tiles(kernel: str, dtype: torch.dtype, width: int, card: DeviceProperties) -> list[Tile]:
    options = _FP32_OPTIONS if dtype == torch.float32 else [*_OPTIONS[kernel], _SMALLEST]
    return [
        {"ROWS": x.rows, "KEYS": x.keys, "num_warps": x.warps, "num_stages": x.stages}
        for x in options
        if width <= x.width and x.kib * 1024 <= card.shared_memory
    ]
