"""Ordinary attention on the kernels of `flash`: one set of keys, with values of their own."""

from typing import Any

from torch import Tensor

from c128_inductor.kernels.attention.shared.flash import tiles
from c128_inductor.kernels.attention.shared.flash.inputs import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.launch import Attention
from c128_inductor.kernels.common.triton_table import QUERY_ROW


def declines(q: Tensor, *inputs: object) -> str | None:
    return tiles.declines(q, values=True)


def forward(*inputs: Any, out: Tensor, lse: Tensor) -> None:
    _describe(*inputs).forward(out, lse)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    *inputs: Any,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_sink: Tensor | None,
) -> None:
    _describe(*inputs).backward(grad_out, grad_lse, out, lse, grad_q, grad_sink, [[grad_k, grad_v]])


def _describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> Attention:
    storage = Rows(Heads.of(k), Heads.of(v))
    keys = Keys.of(storage, kv_table, QUERY_ROW, window=window, causal=causal)
    return Attention(q, Queries.of(q, table, sink, scale, groups=k.shape[1]), keys)
