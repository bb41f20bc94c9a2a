"""Compressed attention on the kernels of `flash`: a window of tokens, and the entries."""

from torch import Tensor

from c128_inductor.kernels.attention.compressed.inputs import Backward, Inputs
from c128_inductor.kernels.attention.shared.flash import configs
from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Rows
from c128_inductor.kernels.attention.shared.flash.launch import Attention
from c128_inductor.kernels.common.table import require_entry_rows


def declines(inputs: Inputs) -> str | None:
    return configs.declines(inputs.q, values=None)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    if inputs.entries is not None:
        require_entry_rows(inputs.table, inputs.ratio, inputs.entries.shape[0])
    _describe(inputs).forward(out, lse)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    grads_of_keys = [[tensors.grad_kv]]
    if tensors.grad_entries is not None:
        grads_of_keys.append([tensors.grad_entries])
    _describe(inputs).backward(tensors, grads_of_keys)


def _describe(inputs: Inputs) -> Attention:
    tokens = Rows(Heads.of(inputs.kv))
    entries = None if inputs.entries is None else Rows(Heads.of(inputs.entries))
    return Attention.compressed(inputs.q, tokens, entries, inputs.table, inputs)
