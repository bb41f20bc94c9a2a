"""The inner ops of the compressor, for training and for serving."""

import torch
from torch import Tensor

from c128_inductor._ops.registry import kernel_op
from c128_inductor.kernels.compressor.compress import torch as compress_torch
from c128_inductor.kernels.compressor.compress.inputs import Inputs as CompressInputs
from c128_inductor.kernels.compressor.paged import torch as paged_torch
from c128_inductor.kernels.compressor.paged.inputs import DecodeInputs, PrefillInputs

# `out` is an argument, since a result could not keep the rows that no record fills.
_PAGED = (
    "(Tensor(a!) kv_buffer, Tensor kv_input, Tensor ape, {plans}, Tensor(b!) out, bool overlap, "
    "bool zero_rest, str? backend=None) -> ()"
)


@kernel_op(
    "compress_forward",
    CompressInputs,
    "(Tensor kv, Tensor score, Tensor ape, Tensor table, SymInt rows, str out_dtype, "
    "bool overlap, str? backend=None) -> Tensor entries",
)
def compress_forward(inputs: CompressInputs, *, rows: int, out_dtype: str) -> Tensor:
    """The dtype goes by name, since AOTInductor in torch 2.11 hands an op the wrong ScalarType."""
    channels = inputs.kv.shape[1] // (1 + inputs.overlap)
    return inputs.kv.new_empty(rows, channels, dtype=getattr(torch, out_dtype))


compress_forward.decomposition(compress_torch.formula)
compress_backward = compress_forward.gradient(
    "(Tensor grad_entries, Tensor kv, Tensor score, Tensor ape, Tensor table, bool overlap, "
    "str? backend=None) -> (Tensor grad_kv, Tensor grad_score, Tensor grad_ape)"
)


@kernel_op("paged_prefill", PrefillInputs, _PAGED.format(plans="Tensor plan_c, Tensor plan_w"))
def paged_prefill(inputs: PrefillInputs) -> None:
    """It has no results."""


paged_prefill.decomposition(paged_torch.prefill)


@kernel_op("paged_decode", DecodeInputs, _PAGED.format(plans="Tensor plan_d"))
def paged_decode(inputs: DecodeInputs) -> None:
    """It has no results."""


paged_decode.decomposition(paged_torch.decode)
