"""Compressed attention in plain PyTorch."""

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed.inputs import Backward, Inputs
from c128_inductor.kernels.attention.shared.torch_attention import Attention, Block
from c128_inductor.kernels.common.formulas import add_rows, sum_rows


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return _attention(inputs).formula()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    _attention(inputs).forward(out, lse)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    """Recomputes the softmax, which is more exact than reading the rounded `out` and `lse`."""
    attention = _attention(inputs)
    key_sum = torch.zeros_like(attention.keys)
    entry_sum = torch.zeros_like(attention.entries)
    sink_terms = key_sum.new_empty(tensors.lse.shape)
    with torch.autocast(inputs.q.device.type, enabled=False):
        for rows in attention.blocks():
            block = Block(attention, rows)
            tensors.grad_q[rows], of_gathered, of_entries, sink_terms[rows] = block.gradients(
                tensors.grad_out[rows], None if tensors.grad_lse is None else tensors.grad_lse[rows]
            )
            add_rows(key_sum, block.key_rows, of_gathered)
            entry_sum[block.entry_span] += of_entries
    if inputs.indices is not None:
        entry_sum = key_sum[len(inputs.kv) :]
    grads = tensors.grad_kv, tensors.grad_entries, tensors.grad_sink
    for grad, total in zip(grads, (key_sum, entry_sum, sum_rows(sink_terms)), strict=True):
        if grad is not None:
            grad.copy_(total[: grad.shape[0]])


def _attention(inputs: Inputs) -> Attention:
    return Attention(inputs.q, inputs.kv, inputs.entries, inputs.table, inputs)
