"""Ordinary attention on the kernels of `flash`: one set of keys, with values of their own."""

from torch import Tensor

from c128_inductor.kernels.attention.jagged.inputs import Backward, Inputs
from c128_inductor.kernels.attention.mods.captured import Captured, differentiate
from c128_inductor.kernels.attention.shared.flash import configs
from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.launch import Attention
from c128_inductor.kernels.common.triton_table import QUERY_ROW


def declines(inputs: Inputs) -> str | None:
    return configs.declines(inputs.q, values=inputs.v)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    _describe(inputs, Captured.of(inputs.captured)).forward(out, lse)


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    def run(captured: Captured) -> None:
        _describe(inputs, captured).backward(tensors, [[tensors.grad_k, tensors.grad_v]])

    differentiate(run, inputs.captured, inputs.needs_grad_captured, tensors.grad_captured)


def _describe(inputs: Inputs, captured: Captured) -> Attention:
    groups, storage = inputs.k.shape[1], Rows(Heads.of(inputs.k), Heads.of(inputs.v))
    queries = Queries.of(inputs.q, inputs.table, inputs.sink, inputs, groups=groups)
    if inputs.mods is not None:
        queries = queries._replace(logits=queries.logits.with_mods(inputs.mods, captured))
    keys = Keys.of(storage, inputs.kv_table, QUERY_ROW, window=inputs.window, causal=inputs.causal)
    return Attention(inputs.q, queries, keys)
