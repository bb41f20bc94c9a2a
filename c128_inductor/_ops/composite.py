"""The public functions as ops, such as `torch.ops.c128.compress`.

They are composite, so they take every form of a batch, and get their fake implementations and
gradients from the inner ops that they call. Their schemas change only by trailing arguments
with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c128_inductor._functional.compressed import compress, compressed_attention
from c128_inductor._functional.indexer import index_topk, indexer_loss
from c128_inductor._functional.jagged import attend

_library = torch.library.Library("c128", "FRAGMENT")

_library.define(
    "compress(Tensor kv, Tensor score, Tensor ape, Tensor? offsets=None, "
    "ScalarType? out_dtype=None, bool overlap=False) -> Tensor"
)
_library.define(
    "compressed_attention(Tensor q, Tensor kv, Tensor? entries=None, Tensor? offsets=None, "
    "int? ratio=None, int window=128, Tensor? sink=None, float? scale=None, "
    "float? q_norm_eps=None, Tensor? cos=None, Tensor? sin=None, Tensor? indices=None) "
    "-> (Tensor out, Tensor lse)"
)
_library.define(
    "index_topk(Tensor index_q, Tensor index_keys, Tensor weights, int k, int ratio, "
    "Tensor? offsets=None) -> Tensor"
)
_library.define(
    "indexer_loss(Tensor index_q, Tensor index_keys, Tensor weights, Tensor indices, Tensor q, "
    "Tensor entries, Tensor lse, int ratio, Tensor? offsets=None, float? scale=None, "
    "float? q_norm_eps=None, Tensor? cos=None, Tensor? sin=None) -> Tensor"
)
_library.define(
    "jagged_attention(Tensor q, Tensor k, Tensor v, Tensor? offsets=None, Tensor? kv_offsets=None, "
    "bool causal=False, int? window=None, Tensor? sink=None, float? scale=None) "
    "-> (Tensor out, Tensor lse)"
)


def _compress(
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    offsets: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    overlap: bool = False,
) -> Tensor:
    return compress(kv, score, ape, offsets=offsets, overlap=overlap, out_dtype=out_dtype)


def _compressed_attention(
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None = None,
    offsets: Tensor | None = None,
    ratio: int | None = None,
    window: int = 128,
    sink: Tensor | None = None,
    scale: float | None = None,
    q_norm_eps: float | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return compressed_attention(
        q,
        kv,
        entries,
        offsets=offsets,
        ratio=ratio,
        window=window,
        sink=sink,
        scale=scale,
        q_norm_eps=q_norm_eps,
        rope=_rope(cos, sin),
        indices=indices,
        return_lse=True,
    )


def _index_topk(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    k: int,
    ratio: int,
    offsets: Tensor | None = None,
) -> Tensor:
    return index_topk(index_q, index_keys, weights, k, ratio=ratio, offsets=offsets)


def _indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    indices: Tensor,
    q: Tensor,
    entries: Tensor,
    lse: Tensor,
    ratio: int,
    offsets: Tensor | None = None,
    scale: float | None = None,
    q_norm_eps: float | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    tensors = index_q, index_keys, weights, indices, q, entries, lse
    rope = _rope(cos, sin)
    return indexer_loss(
        *tensors, ratio=ratio, offsets=offsets, scale=scale, q_norm_eps=q_norm_eps, rope=rope
    )


def _rope(cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if (cos is None) != (sin is None):
        raise ValueError("cos and sin must be given together, got one of them")
    return None if cos is None or sin is None else (cos, sin)


COMPOSITES: dict[Any, Callable[..., Any]] = {
    torch.ops.c128.compress.default: _compress,
    torch.ops.c128.compressed_attention.default: _compressed_attention,
    torch.ops.c128.index_topk.default: _index_topk,
    torch.ops.c128.indexer_loss.default: _indexer_loss,
    torch.ops.c128.jagged_attention.default: attend,
}
for _op, _function in COMPOSITES.items():
    _library.impl(_op, _function, "CompositeImplicitAutograd")
