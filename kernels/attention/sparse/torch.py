"""Sparse attention in plain PyTorch: compressed attention's listed entries, with no window."""

from torch import Tensor

from c128_inductor.kernels.attention.shared.torch_attention import Attention
from c128_inductor.kernels.attention.sparse.inputs import Backward, Inputs
from c128_inductor.kernels.common.table import Sequences, Tokens, table_of
from c128_inductor.kernels.common.visible import Visible


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return _attention(inputs).formula()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    _attention(inputs).forward(out, lse)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    _attention(inputs).backward(tensors, None, tensors.grad_kv)


def visible_keys(inputs: Inputs) -> Visible:
    """A token may list any key of its sequence."""
    queries, keys = (Sequences(*x.unbind(1)) for x in (inputs.table, inputs.kv_table))
    # The two spare columns carry each sequence's keys to its tokens.
    table = table_of(queries._replace(key_row=keys.query_row, entry_row=keys.length))
    tokens = Tokens.of(table, inputs.q.shape[0])
    return Visible(tokens.sequence.key_row, tokens.sequence.entry_row.where(tokens.live, 0))


def _attention(inputs: Inputs) -> Attention:
    q, kv, visible = inputs.q, inputs.kv, visible_keys(inputs)
    return Attention(q, kv[:0], kv, inputs.table, inputs.options(), visible, inputs.value_dim)
