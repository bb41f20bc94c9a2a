"""Compressed attention in plain PyTorch."""

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed.inputs import Inputs
from c128_inductor.kernels.attention.shared.torch_attention import Attention, Block
from c128_inductor.kernels.common.formulas import add_rows, sum_rows


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return _attention(inputs).formula()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    _attention(inputs).forward(out, lse)


def backward(
    inputs: Inputs,
    *,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_entries: Tensor | None,
    grad_sink: Tensor | None,
) -> None:
    """Recomputes the softmax, which is more exact than reading the rounded `out` and `lse`."""
    attention = _attention(inputs)
    key_sum = torch.zeros_like(attention.keys)
    entry_sum = torch.zeros_like(attention.entries)
    sink_terms = key_sum.new_empty(lse.shape)
    with torch.autocast(inputs.q.device.type, enabled=False):
        for rows in attention.blocks():
            block = Block(attention, rows)
            grad_q[rows], of_gathered, of_entries, sink_terms[rows] = block.gradients(
                grad_out[rows], None if grad_lse is None else grad_lse[rows]
            )
            add_rows(key_sum, block.key_rows, of_gathered)
            entry_sum[block.entry_span] += of_entries
    if inputs.indices is not None:
        entry_sum = key_sum[len(inputs.kv) :]
    sink_sum = sum_rows(sink_terms)
    for grad, total in (grad_kv, key_sum), (grad_entries, entry_sum), (grad_sink, sink_sum):
        if grad is not None:
            grad.copy_(total[: grad.shape[0]])


def _attention(inputs: Inputs) -> Attention:
    return Attention(inputs.q, inputs.kv, inputs.entries, inputs.table, inputs)
