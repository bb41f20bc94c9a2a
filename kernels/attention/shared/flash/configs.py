"""The configs of the attention kernels, by head size and by the GPU's shared memory.

Hopper's config for `attend` at 512 channels is the fastest of seven on an H200. The others were
chosen from the compiler's reports: with the next larger tile, a kernel usually spills registers
inside its loop, exceeds the shared memory, or has its warps repeat each other's products.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from c128_inductor.kernels.runtime import triton_host
from c128_inductor.kernels.runtime.device import DeviceProperties, properties_of
from c128_inductor.kernels.runtime.triton_host import Config, padded


class _Candidate(NamedTuple):
    width: int  # the most channels that it serves
    kib: int  # the shared memory that the GPU must have
    rows: int
    keys: int
    warps: int
    stages: int


_A100, _HOPPER = 160, 220  # KiB of shared memory. Consumer GPUs have 99.

# For 16-bit dtypes, best first.
_CANDIDATES = {
    "attend": [
        _Candidate(64, 0, 128, 64, 4, 3),
        _Candidate(128, _HOPPER, 128, 128, 8, 3),
        _Candidate(128, _A100, 128, 64, 8, 3),
        _Candidate(128, 0, 128, 64, 8, 2),
        _Candidate(256, _HOPPER, 128, 64, 8, 2),
        _Candidate(256, _A100, 64, 32, 8, 3),
        _Candidate(256, 0, 64, 32, 8, 2),
        _Candidate(512, _HOPPER, 64, 64, 8, 2),
        _Candidate(512, _A100, 32, 64, 8, 3),
        _Candidate(512, 0, 32, 32, 8, 3),
    ],
    "attend_fp8": [_Candidate(512, 0, 32, 32, 8, 2)],  # holds both the FP8 and the decoded keys
    "grad_queries": [
        _Candidate(64, 0, 128, 64, 8, 3),
        _Candidate(128, _A100, 128, 64, 8, 3),
        _Candidate(128, 0, 128, 32, 8, 2),
        _Candidate(256, _HOPPER, 128, 32, 8, 2),
        _Candidate(256, _A100, 32, 64, 8, 2),
        _Candidate(512, _A100, 32, 64, 8, 2),
        _Candidate(512, 0, 16, 32, 4, 2),
    ],
    "grad_keys": [
        _Candidate(64, 0, 32, 128, 8, 3),
        _Candidate(128, _HOPPER, 32, 128, 8, 3),
        _Candidate(128, 0, 64, 64, 8, 2),
        _Candidate(256, 0, 64, 16, 8, 2),
        _Candidate(512, 0, 32, 16, 8, 2),
    ],
}
_SMALLEST = _Candidate(1024, 0, 16, 16, 8, 2)
# Products of fp32 do not run on the tensor cores, and hold a whole row of an operand in registers.
_FP32_CANDIDATES = [_Candidate(64, 0, 32, 32, 8, 2), _Candidate(512, 0, 16, 16, 8, 1)]


def declines(q: Tensor, *, values: Tensor | None, tail: int = 0) -> str | None:
    """The backward holds 16 rows each of the queries, their gradient, the keys and any values.
    These limits keep that within 99 KB."""
    most = (2048 if values is None else 1024) // q.itemsize
    for x in q, values:
        if x is not None and q.dtype in triton_host.DTYPES and x.shape[2] > most:
            return f"it takes heads of at most {most} channels in {q.dtype}, not {x.shape[2]}"
    if tail and q.dtype in triton_host.DTYPES and padded(q.shape[2] - tail) + padded(tail) > most:
        return (
            f"it takes at most {most} channels in {q.dtype} once the value's and the rest are each "
            f"padded to a power of two, not {q.shape[2] - tail} and {tail}"
        )
    return triton_host.declines_dtype(q)


def configs_for(kind: str, q: Tensor, width: int) -> list[Config]:
    """Best first. The later ones are fallbacks for when the first does not fit."""
    return _configs(kind, q.dtype, width, properties_of(q.device))


@functools.cache
def _configs(kind: str, dtype: torch.dtype, width: int, gpu: DeviceProperties) -> list[Config]:
    candidates = _FP32_CANDIDATES if dtype == torch.float32 else [*_CANDIDATES[kind], _SMALLEST]
    return [
        {"ROWS": x.rows, "KEYS": x.keys, "num_warps": x.warps, "num_stages": x.stages}
        for x in candidates
        if width <= x.width and x.kib * 1024 <= gpu.shared_memory
    ]
