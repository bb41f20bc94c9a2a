"""Gives a GPU kernel the memory layout that it reads, copying only what lacks it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes, for vector loads and the TMA


def aligned_rows(matrix: Tensor) -> Tensor:
    """A matrix whose rows are each dense and aligned, and may lie apart."""
    row_stride, channel_stride = matrix.stride()
    apart = row_stride >= matrix.shape[1] and row_stride * matrix.itemsize % _ALIGNMENT == 0
    return _copy_unless(channel_stride == 1 and apart, matrix)


def dense(x: Tensor) -> Tensor:
    """A tensor that is contiguous and aligned."""
    return _copy_unless(x.is_contiguous(), x)


def dense_floats(x: Tensor | None) -> Tensor | None:
    """An optional tensor as dense fp32."""
    return None if x is None else dense(x.float())


def dense_int32(indices: Tensor) -> Tensor:
    """Indices as contiguous int32. One that is out of range stays out of range."""
    if indices.dtype != torch.int32:
        indices = indices.clamp(-1, 2**31 - 1).int()
    return indices.contiguous()


def regular_rows(x: Tensor) -> Tensor:
    """A tensor that is dense, or whose aligned rows lie multiples of 16 elements apart.

    Triton then compiles one kernel for all strides, so they do not change the order of its sums.
    """
    *strides, channel_stride = x.stride()
    apart = channel_stride == 1 and not any(n % 16 for n in (*strides, x.shape[-1]))
    return _copy_unless(apart or x.is_contiguous(), x)


@contextlib.contextmanager
def updated(x: Tensor) -> Iterator[Tensor]:
    """`regular_rows(x)` for a kernel to write to. A copy is copied back."""
    yield (rows := regular_rows(x))
    if rows is not x:
        x.copy_(rows)


def _copy_unless(strides_fit: bool, x: Tensor) -> Tensor:
    if strides_fit and x.data_ptr() % _ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)
