"""What the Triton launchers share. Importing this does not import Triton.

A count that changes from batch to batch must be a kernel's own argument, named in
`do_not_specialize`. Triton compiles again when any other integer, or one in a tuple, becomes 1 or
a multiple of 16.
"""

import functools
import importlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.recording import RECORDER

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# The options of a launch whose `tl.device_assert`s must run. Without `debug`, Triton drops them.
ASSERTING = {"debug": True, "sanitize_overflow": False}

# A kernel's compile-time constants, with its `num_warps` and `num_stages`.
Config = Mapping[str, Any]


@functools.cache
def why_unavailable(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on this device, or None if they can."""
    if torch.version.hip:
        return "this PyTorch is built for ROCm"
    try:
        importlib.import_module("triton")
    except Exception as error:  # its native library raises all kinds
        return f"Triton failed to import: {type(error).__name__}: {error}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is no $CC, gcc or clang"
    if (capability := properties_of(device).capability) < (8, 0):
        return "it needs compute capability 8.0 or later, not {}.{}".format(*capability)
    return None


def declines_dtype(x: Tensor) -> str | None:
    return None if x.dtype in DTYPES else f"it takes bfloat16, float16 and float32, not {x.dtype}"


def padded(size: int, least: int = 16) -> int:
    """The side of a block that holds `size`: a power of two, and for `tl.dot` at least 16."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def launch(
    kernel: Any,
    grid: Sequence[int] | Callable[[Config], Sequence[int]],
    configs: Sequence[Config],
    device: torch.device,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Run `kernel` with the first of `configs` that fits the device's shared memory.

    Only the compiler knows how much a config takes, and that differs among architectures and
    versions. A config that does not fit costs one compile, which is cached. No timing is involved,
    so every process makes the same choice. Only the grid's first size may exceed 65,535.
    """
    if recorder := RECORDER.get():
        return recorder.launch(kernel, grid, configs, args, kwargs)
    from triton.runtime import OutOfResources

    with torch.cuda.device(device if device.type == "cuda" else -1):
        for config in configs:
            programs = tuple(grid(config) if callable(grid) else grid)
            try:
                if all(programs):
                    kernel[programs](*args, **kwargs, **config)
                return
            except OutOfResources:
                if config is configs[-1]:
                    raise
