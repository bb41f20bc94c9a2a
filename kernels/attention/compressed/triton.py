"""Compressed attention on the kernels of `flash`: a window of tokens, and the entries."""

from typing import Any

from torch import Tensor

from c128_inductor.kernels.attention.shared.flash import tiles
from c128_inductor.kernels.attention.shared.flash.inputs import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.launch import Attention
from c128_inductor.kernels.common.table import require_entry_rows
from c128_inductor.kernels.common.triton_table import ENTRY_ROW, KEY_ROW


def declines(q: Tensor, *inputs: object) -> str | None:
    return tiles.declines(q, values=False)


def forward(
    q: Tensor, kv: Tensor, entries: Tensor | None, table: Tensor, *options: Any, **results: Tensor
) -> None:
    if entries is not None:
        _, _, _, ratio, *_ = options
        require_entry_rows(table, ratio, len(entries))
    describe(q, _rows(kv), _rows(entries), table, *options).forward(**results)


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None,
    *options: Any,
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_entries: Tensor | None,
    grad_sink: Tensor | None,
) -> None:
    attention = describe(q, _rows(kv), _rows(entries), *options)
    grads_of_keys = [[grad_kv]]
    if grad_entries is not None:
        grads_of_keys.append([grad_entries])
    attention.backward(grad_out, grad_lse, out, lse, grad_q, grad_sink, grads_of_keys)


def describe(
    q: Tensor,
    tokens: Any,
    entries: Any | None,
    table: Tensor,
    sink: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    ratio: int,
    window: int,
    scale: float,
    q_norm_eps: float | None,
    indices: Tensor | None,
) -> Attention:
    """`tokens` and `entries` are the storage of the two sets of keys."""
    queries = Queries.of(q, table, sink, scale, cos=cos, sin=sin, norm_eps=q_norm_eps)
    key_sets = [Keys.of(tokens, table, KEY_ROW, reach=window - 1, window=window)]
    if entries is not None:
        key_sets.append(Keys.of(entries, table, ENTRY_ROW, ratio=ratio, indices=indices))
    return Attention(q, queries, *key_sets)


def _rows(keys: Tensor | None) -> Rows | None:
    return None if keys is None else Rows(Heads.of(keys))
