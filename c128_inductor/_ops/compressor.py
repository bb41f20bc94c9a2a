"""The inner ops of the compressor, for training and for serving."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from c128_inductor._ops.registry import kernel_op
from c128_inductor.kernels.common.table import Sequences, is_readable
from c128_inductor.kernels.compressor.compress import torch as compress_torch
from c128_inductor.kernels.compressor.compress.inputs import Inputs as CompressInputs
from c128_inductor.kernels.compressor.paged import torch as paged_torch
from c128_inductor.kernels.compressor.paged.inputs import DecodeInputs, PrefillInputs

# `out` is an argument, since a result could not keep the rows that no record fills.
_PAGED = (
    "(Tensor(a!) kv_buffer, Tensor kv_input, Tensor ape, {plans}, Tensor(b!) out, bool overlap, "
    "bool zero_rest, str? backend=None) -> ()"
)


def _weighted_sums(inputs: CompressInputs) -> int:
    """The FLOPs of pooling. An entry takes a multiply-add for each element of `ape`."""
    ratio = inputs.ape.shape[0]
    entries = inputs.kv.shape[0] // ratio
    if is_readable(inputs.table):
        sequences = Sequences(*inputs.table.long().unbind(1))
        entries = int(((sequences.position % ratio + sequences.length) // ratio).sum())
    return 2 * entries * inputs.ape.numel()


@kernel_op(
    "compress_forward",
    CompressInputs,
    "(Tensor kv, Tensor score, Tensor ape, Tensor table, SymInt rows, str out_dtype, "
    "bool overlap, str? backend=None) -> Tensor entries",
)
def compress_forward(inputs: CompressInputs, *, rows: int) -> Tensor:
    """The dtype goes by name, since AOTInductor in torch 2.11 hands an op the wrong ScalarType."""
    channels = inputs.kv.shape[1] // (1 + inputs.overlap)
    return inputs.kv.new_empty(rows, channels, dtype=inputs.entries_dtype)


compress_forward.decomposition(compress_torch.formula)
compress_forward.flops(_weighted_sums)
compress_backward = compress_forward.gradient(
    "(Tensor grad_entries, Tensor kv, Tensor score, Tensor ape, Tensor table, bool overlap, "
    "str? backend=None, str? out_dtype=None) "
    "-> (Tensor grad_kv, Tensor grad_score, Tensor grad_ape)",
    flops=lambda inputs: 3 * _weighted_sums(inputs),  # the entries again, and two gradients
)


@kernel_op("paged_prefill", PrefillInputs, _PAGED.format(plans="Tensor plan_c, Tensor plan_w"))
def paged_prefill(inputs: PrefillInputs) -> None:
    """It has no results."""


paged_prefill.decomposition(paged_torch.prefill)
paged_prefill.flops(lambda inputs: _paged_sums(inputs, paged_torch.prefill_records))


@kernel_op("paged_decode", DecodeInputs, _PAGED.format(plans="Tensor plan_d"))
def paged_decode(inputs: DecodeInputs) -> None:
    """It has no results."""


paged_decode.decomposition(paged_torch.decode)
paged_decode.flops(lambda inputs: _paged_sums(inputs, paged_torch.decode_records))


def _paged_sums(inputs: PrefillInputs | DecodeInputs, unpack: Callable[..., Any]) -> int:
    entries = inputs.out.shape[0]
    if is_readable(inputs.out):
        groups, _ = unpack(inputs)
        entries = int(groups.exists.sum())
    return 2 * entries * inputs.ape.numel()
