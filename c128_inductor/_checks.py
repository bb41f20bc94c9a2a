"""Checks of arguments. They read metadata alone, so they also run under `torch.compile`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

from c128_inductor._compat import as_text, expect_true, fail, has_dual_level

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_ROWS = 2**31 - 1  # the table is int32

# An expected dimension: an int is the size that it must have, and a name allows any size.
Dim = int | str


def check_tensor(
    name: str,
    x: object,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    if not isinstance(x, Tensor):
        fail(TypeError, f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        expected = " or ".join([str(dtype) for dtype in dtypes])
        fail(TypeError, f"{name} must have dtype {expected}, got {x.dtype}")
    if device is not None and x.device != device:
        fail(ValueError, f"{name} must be on {device} with the other inputs, got {x.device}")


def check_shape(name: str, x: Tensor, dims: Sequence[Dim], hint: str = "") -> None:
    """Check that `x` is an ordinary tensor, not a nested one, and has the shape `dims`."""
    if x.is_nested:
        fail(TypeError, f"{name} must be an ordinary tensor{hint}, got a NestedTensor")
    check_sizes(name, x.shape, dims, hint)


def check_sizes(name: str, shape: Sequence[Dim], dims: Sequence[Dim], hint: str = "") -> None:
    fits, is_eager = len(shape) == len(dims), not is_dynamo_compiling()
    for size, dim in zip(shape, dims, strict=False):
        if fits and not isinstance(dim, str):
            is_equal = size == dim
            fits = (is_eager and is_equal is True) or expect_true(is_equal)
    if not fits:
        fail(ValueError, f"{name} must have shape {show(dims)}{hint}, got {show(shape)}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        fail(TypeError, f"{name} must be a bool, got {type(value).__name__}")


def check_int(name: str, value: object, least: int) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool):
        fail(TypeError, f"{name} must be an int, got {type(value).__name__}")
    if not expect_true(value >= least):
        fail(ValueError, f"{name} must be at least {least}, got {as_text(value)}")


def check_int32(name: str, value: object, least: int) -> None:
    """Check an int that reaches a kernel, which holds it in 32 bits."""
    check_int(name, value, least)
    if not expect_true(value <= MAX_ROWS):  # type: ignore[operator]
        fail(ValueError, f"{name} must be at most {MAX_ROWS}, got {as_text(value)}")


def check_offsets(name: str, offsets: Tensor) -> None:
    check_tensor(name, offsets, INDICES)
    check_shape(name, offsets, ["B + 1"])
    if not expect_true(offsets.shape[0] > 0):
        fail(ValueError, f"{name} must hold at least its leading 0, got an empty tensor")


def check_float(name: str, value: object, least: float = -math.inf) -> None:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        fail(TypeError, f"{name} must be a float, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        fail(ValueError, f"{name} must be finite, got {as_text(value)}")
    if value < least:
        fail(ValueError, f"{name} must be at least {least}, got {as_text(value)}")


def check_no_tangent(**tensors: Tensor | None) -> None:
    """Refuse a forward-mode tangent by the argument's public name, in the innermost transform."""
    for name, x in tensors.items() if has_dual_level() else ():
        if x is not None and unpack_dual(x).tangent is not None:
            fail(NotImplementedError, f"{name} has a tangent, and this call has no forward-mode AD")


def check_sink(sink: Tensor | None, heads: int, device: torch.device) -> None:
    if sink is not None:
        check_tensor("sink", sink, FLOATS, device)
        check_shape("sink", sink, [heads])


def check_rotary_width(pairs: int, channels: int) -> None:
    if 2 * pairs > channels:
        fail(
            ValueError,
            f"cos and sin must have at most {as_text(channels // 2)} columns, one for each pair "
            f"of the {as_text(channels)} channels, got {as_text(pairs)}",
        )


def show(dims: Sequence[Dim]) -> str:
    return f"[{as_text(*dims)}]"
