"""`torch.ops.c128.compress` and `compressed_attention`: the public functions as ops.

They are composite, so they take every form of a batch, and get their fake implementations and
gradients from the inner ops that they call. Their schemas change only by trailing arguments
with defaults.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from c128_inductor._functions import compress, compressed_attention

_library = torch.library.Library("c128", "FRAGMENT")

_library.define(
    "compress(Tensor kv, Tensor score, Tensor ape, Tensor? offsets=None, "
    "ScalarType? out_dtype=None) -> Tensor"
)
_library.define(
    "compressed_attention(Tensor q, Tensor kv, Tensor? entries=None, Tensor? offsets=None, "
    "int? ratio=None, int window=128, Tensor? sink=None, float? scale=None, "
    "float? q_norm_eps=None, Tensor? cos=None, Tensor? sin=None) -> (Tensor out, Tensor lse)"
)


def _compress(
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    offsets: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return compress(kv, score, ape, offsets=offsets, out_dtype=out_dtype)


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
) -> tuple[Tensor, Tensor]:
    if (cos is None) != (sin is None):
        raise ValueError("cos and sin must be given together, got one of them")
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
        rope=None if cos is None or sin is None else (cos, sin),
        return_lse=True,
    )


COMPOSITES: dict[Any, Callable[..., Any]] = {
    torch.ops.c128.compress.default: _compress,
    torch.ops.c128.compressed_attention.default: _compressed_attention,
}
for _op, _function in COMPOSITES.items():
    _library.impl(_op, _function, "CompositeImplicitAutograd")
