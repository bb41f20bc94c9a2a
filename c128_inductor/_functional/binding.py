"""The one place that knows the kinds of batch: whole, sliced and cached.

It binds a step to a layer's memory, and refuses a kind of batch that a function does not serve.
Everything else speaks only the protocol of `Batch`.
"""

from typing import Literal

from torch import Tensor, nn

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.slice import Slice
from c128_inductor._cache.batch import CachedBatch
from c128_inductor._cache.eager import cached_batch
from c128_inductor._cache.layer import LayerCache
from c128_inductor._cache.model import Cache
from c128_inductor._cache.plan import Step
from c128_inductor._compat import fail

Use = Literal[
    "compress",
    "compressed_attention",
    "index_blocks",
    "index_topk",
    "indexer_loss",
    "jagged_attention",
    "jagged_attention with kv_offsets",
    "layer",
    "layer with its loss",
    "sequence_reduce",
    "sparse_attention",
    "sparse_attention with kv_offsets",
]

_CACHED = (Step, CachedBatch)
_NO_JAGGED_CACHE = "jagged_attention takes no batch of a cache, which does not keep its keys"
_NO_SPARSE_CACHE = "sparse_attention takes no batch of a cache, which keeps only a window of keys"

# The kinds of batch that each use does not serve, and why. It serves all the others.
_NOT_SERVED: dict[Use, list[tuple[tuple[type, ...], str]]] = {
    "index_blocks": [(_CACHED, "index_blocks takes no batch of a cache")],
    "indexer_loss": [
        (_CACHED, "the indexer's loss takes no batch of a cache, which has no gradients"),
    ],
    "layer with its loss": [
        (_CACHED, "return_indexer_loss must be False with a cache, which is for serving"),
    ],
    "jagged_attention": [(_CACHED, _NO_JAGGED_CACHE)],
    "jagged_attention with kv_offsets": [
        (_CACHED, _NO_JAGGED_CACHE),
        ((Slice,), "kv_offsets must be None with a Slice, which describes q, k and v alike"),
    ],
    "sequence_reduce": [
        (_CACHED, "sequence_reduce takes no batch of a cache, which holds only the new tokens"),
        ((Slice,), "sequence_reduce takes no Slice, which holds only this rank's tokens"),
    ],
    "sparse_attention": [(_CACHED, _NO_SPARSE_CACHE)],
    "sparse_attention with kv_offsets": [
        (_CACHED, _NO_SPARSE_CACHE),
        ((Slice,), "kv_offsets must be None with a Slice, which describes q and kv alike"),
    ],
}


def bind(
    use: Use,
    offsets: Tensor | Batch | None,
    cache: Cache | LayerCache | None = None,
    layer: nn.Module | None = None,
) -> Tensor | Batch | None:
    """The `offsets` to go on with: a cached batch if there is a `cache`, and else the given ones.

    `cache` is one layer's memory. It may be the whole model's cache if `layer` is given.
    """
    for kinds, reason in _NOT_SERVED.get(use, ()):
        if isinstance(offsets, kinds):
            fail(ValueError, reason)
    if cache is None:
        if isinstance(offsets, Step):
            fail(ValueError, "cache must be given with a batch from Cache.extend, got None")
        return offsets
    memory = cache[layer] if layer is not None and isinstance(cache, Cache) else cache
    if not isinstance(memory, LayerCache):
        fail(TypeError, f"cache must be one layer's, cache[layer], got {type(cache).__name__}")
    if not isinstance(offsets, Step):
        fail(TypeError, "offsets must be the batch that Cache.extend returned, beside a cache")
    return cached_batch(offsets, memory)
