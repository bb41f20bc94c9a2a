"""Sparse attention on the kernels of `flash`: one set of keys, which is listed and not causal."""

from torch import Tensor

from c128_inductor.kernels.attention.shared.flash import configs
from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.launch import Attention
from c128_inductor.kernels.attention.sparse.inputs import Backward, Inputs
from c128_inductor.kernels.common.triton_table import QUERY_ROW


def declines(inputs: Inputs) -> str | None:
    return configs.declines(inputs.q, values=None, tail=_tail(inputs))


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    _describe(inputs).forward(out, lse)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    _describe(inputs).backward(tensors, [[tensors.grad_kv]])


def _tail(inputs: Inputs) -> int:
    return inputs.q.shape[2] - inputs.value_dim


def _describe(inputs: Inputs) -> Attention:
    q, tail = inputs.q, _tail(inputs)
    queries = Queries.of(q, inputs.table, inputs.sink, inputs, tail=tail)
    storage = Rows(Heads.of(inputs.kv, tail))
    keys = Keys.of(storage, inputs.kv_table, QUERY_ROW, causal=False, indices=inputs.indices)
    return Attention(q, queries, keys, tail=tail)
