"""Compressed attention in plain PyTorch."""

from torch import Tensor

from c128_inductor.kernels.attention.compressed.inputs import Backward, Inputs
from c128_inductor.kernels.attention.shared.torch_attention import Attention


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return _attention(inputs).formula()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    _attention(inputs).forward(out, lse)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    _attention(inputs).backward(tensors, tensors.grad_kv, tensors.grad_entries)


def _attention(inputs: Inputs) -> Attention:
    return Attention(inputs.q, inputs.kv, inputs.entries, inputs.table, inputs)
