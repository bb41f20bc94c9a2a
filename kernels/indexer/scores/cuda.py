"""The scores of listed entries on Hopper, `hopper.cu`. A library is built for each dtype and head
size."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed import cuda as attention
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.runtime import nvcc

if TYPE_CHECKING:
    import tvm_ffi

SOURCE = Path(__file__).with_name("hopper.cu")
CHANNELS = (64, 128)
HEADS = 64  # of one product


def declines(q: Tensor, *inputs: object) -> str | None:
    _, heads, channels = q.shape
    if q.dtype not in attention.DTYPES:
        return f"it takes bfloat16 and float16, not {q.dtype}"
    if channels not in CHANNELS or not 0 < heads <= HEADS:
        return f"it takes 1 to {HEADS} heads of 64 or 128 channels, not {heads} of {channels}"
    if torch.cuda.get_device_capability(q.device) != (9, 0):
        return f"it needs a Hopper GPU, not {torch.cuda.get_device_name(q.device)}"
    return nvcc.why_unavailable()


def forward(q: Tensor, *inputs: Any, scores: Tensor) -> None:
    if scores.numel():
        library(SOURCE, q).forward(*_as_read(q, *inputs), scores)


def backward(
    grad_scores: Tensor,
    q: Tensor,
    *inputs: Any,
    grad_q: Tensor,
    grad_keys: Tensor,
    grad_weights: Tensor,
) -> None:
    key_sums = q.new_zeros(grad_keys.shape, dtype=torch.float32)
    weight_sums = q.new_empty(grad_weights.shape, dtype=torch.float32)
    exact = peaks = None
    if torch.are_deterministic_algorithms_enabled():
        exact, peaks = key_sums.double(), key_sums.new_zeros(len(key_sums))
    if len(q):
        results = grad_q, weight_sums, key_sums, exact, peaks
        library(SOURCE, q).backward(dense(grad_scores.float()), *_as_read(q, *inputs), *results)
    grad_keys.copy_(key_sums)
    grad_weights.copy_(weight_sums)


def library(source: Path, q: Tensor) -> tvm_ffi.Module:
    """Of any of the indexer's ops."""
    return nvcc.load(source, q.device, **attention.defines(q.dtype, q.shape[2]))


def as_lists(indices: Tensor) -> Tensor:
    """Contiguous int32."""
    fitting = indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int()
    return fitting.contiguous()


def _as_read(
    q: Tensor, keys: Tensor, weights: Tensor, indices: Tensor, table: Tensor, ratio: int
) -> tuple[object, ...]:
    return dense(q), dense(keys), dense(weights.float()), as_lists(indices), table, ratio
