"""The schemas of the public functions as ops, such as `torch.ops.c128.compress`.

The functions register themselves as the implementations. The ops are composite, so they take every
form of a batch, and get their fake implementations and gradients from the inner ops that they call.
"""

from collections.abc import Callable
from typing import Any

import torch

from c128_inductor._ops.registry import by_name, defaults_of

COMPOSITES: dict[Any, Callable[..., Any]] = {}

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
    "Tensor? offsets=None, bool fp8=False, Tensor? candidates=None, int block_size=8) -> Tensor"
)
_library.define(
    "index_blocks(Tensor index_q, Tensor index_keys, Tensor weights, int blocks, int ratio, "
    "int block_size=8, Tensor? offsets=None, bool fp8=False) -> Tensor"
)
_library.define(
    "indexer_loss(Tensor index_q, Tensor index_keys, Tensor weights, Tensor? indices, Tensor q, "
    "Tensor entries, Tensor lse, int ratio, Tensor? offsets=None, float? scale=None, "
    "float? q_norm_eps=None, Tensor? cos=None, Tensor? sin=None) -> Tensor"
)
_library.define(
    "jagged_attention(Tensor q, Tensor k, Tensor v, Tensor? offsets=None, Tensor? kv_offsets=None, "
    "bool causal=False, int? window=None, Tensor? sink=None, float? scale=None) "
    "-> (Tensor out, Tensor lse)"
)
_library.define(
    "sparse_attention(Tensor q, Tensor kv, Tensor indices, Tensor? offsets=None, "
    "Tensor? kv_offsets=None, int? value_dim=None, Tensor? sink=None, float? scale=None) "
    "-> (Tensor out, Tensor lse)"
)


def implement(name: str, function: Callable[..., Any]) -> None:
    """Have the op `name` call `function`, with all the arguments of its schema by name."""
    overload = getattr(torch.ops.c128, name).default
    defaults = defaults_of(overload)
    COMPOSITES[overload] = lambda *args, **kwargs: function(**by_name(defaults, args) | kwargs)
    _library.impl(overload, COMPOSITES[overload], "CompositeImplicitAutograd")
