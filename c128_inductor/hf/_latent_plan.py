"""Plans each call of a patched DeepSeek-V3.2 or GLM-5 once, for all its layers.

These models keep transformers' own `DynamicCache`, so cropping and reordering it work as ever. A
layer's `keys` there are its latents with their rotary channels, and its `values` are index keys.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from c128_inductor._batch.batch import Batch
from c128_inductor._compat import fail
from c128_inductor.hf import _forward as wrappers
from c128_inductor.hf._indexer import with_losses
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._positions import warn_of_jumps
from c128_inductor.hf._sequences import TokenLayout
from c128_inductor.kernels.common.table import Sequences, table_of

_PACKED = "packed documents cannot continue a cache, nor be continued: give each a row of its own"


class LastTokens(Batch):
    """The last tokens of the sequences of `keys`, whose rows are the entries at ratio 1."""

    def __init__(self, queries: Batch, keys: Batch) -> None:
        super().__init__(queries.offsets, queries.rows, ratios=[], lengths=queries.lengths)
        own, whole = (Sequences(*x._table(1).unbind(1)) for x in (queries, keys))
        own = own._replace(position=whole.length - own.length, entry_row=whole.query_row)
        self._tables = {1: table_of(own)}


class LatentPlan(NamedTuple):
    queries: ForwardBatch  # of the call's `[B, T]` tokens
    keys: ForwardBatch  # of those and any cached ones before them
    has_documents: Tensor  # whether some row holds several sequences

    def all_keys(self, kv: Tensor, index_keys: Tensor, cache: Any, layer: int) -> list[Tensor]:
        """Store the new tokens' keys `[B, T, D]` in any cache, and pack those of all the tokens."""
        if cache is not None:
            cache.c128_has_documents = self.has_documents
            kv, index_keys = (
                x[:, 0] for x in cache.update(kv[:, None], index_keys[:, None], layer)
            )
        return [self.keys.pack(kv), self.keys.pack(index_keys)]


def body_forward(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers is given no mask, and the layers get the plan."""
    if "c128_trains_indexer" not in vars(body):  # unpatched, but another wrapper still calls this
        return inner(*args, **kwargs)
    arguments = dict(zip(wrappers.PARAMETERS, args, strict=False)) | kwargs
    wrappers.check_options(body, arguments)
    cache = wrappers.cache_of(arguments)
    past = _cached_columns(cache, arguments)
    layout = TokenLayout(arguments, past)
    has_documents = (layout.starts().sum(1) > 1).any()
    if past:
        earlier = cache.c128_has_documents.to(layout.device)
        torch.ops.c128.require(~(has_documents | earlier), _PACKED)
        queries, keys = _continued(layout, past)
    else:
        warn_of_jumps(body, layout)
        batch, order = layout.batch([1])
        has_padding = layout.mask is not None or layout.bounds is not None
        queries = keys = ForwardBatch(batch, None, order, has_padding)
    batch = LastTokens(queries.batch, keys.batch)
    queries = ForwardBatch(batch, None, queries.rows, queries.has_padding).located()
    plan = LatentPlan(queries, keys, has_documents)
    masks = dict.fromkeys(body.config.layer_types)
    return inner(**arguments | {"attention_mask": masks, "c128_plan": plan})


def head_forward(inner: Callable[..., Any], body: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds the indexers' loss."""
    arguments = dict(zip(wrappers.HEAD_PARAMETERS, args, strict=False)) | kwargs
    if (losses := wrappers.losses_for(body, arguments)) is None:
        return inner(*args, **kwargs)
    return with_losses(inner(*args, **kwargs, c128_losses=losses), losses, body, arguments)


def _cached_columns(cache: Any, arguments: dict[str, Any]) -> int:
    if cache is None:
        return 0
    if not isinstance(cache, DynamicCache):
        got = type(cache).__name__
        fail(ValueError, f"a patched DeepSeek-V3.2 or GLM-5 takes only a DynamicCache, got {got}")
    past = cache.get_seq_length()
    if past and not hasattr(cache, "c128_has_documents"):
        fail(ValueError, "the cache must be empty or filled by a patched model, which this was not")
    if past and arguments.get("c128_losses") is not None:
        fail(ValueError, "with train_indexer, a call that continues a cache takes no labels")
    return past


def _continued(layout: TokenLayout, past: int) -> list[ForwardBatch]:
    """The new tokens and all the tokens. Each row is a sequence, and all the padding goes last."""
    if layout.bounds is not None:
        fail(ValueError, "cu_seq_lens_q must be None in a call that continues a cache")
    is_key = F.pad(layout.is_token(), (past, 0), value=True)
    if layout.mask is not None:
        is_key = layout.mask.to(layout.device) != 0
    plans = []
    for is_token in is_key[:, past:], is_key:
        batch = Batch(F.pad(is_token.sum(1).cumsum(0), (1, 0)), is_token.numel(), ratios=[1])
        order = None if layout.mask is None else (~is_token).flatten().byte().argsort(stable=True)
        plans.append(ForwardBatch(batch, None, order, layout.mask is not None))
    return plans
