"""A `c128.Cache` inside transformers' `DynamicCache`, with a slot for each row of the batch."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from c128_inductor._cache.model import Cache
from c128_inductor._compat import fail
from c128_inductor.hf._attention import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout

MAX_ROLLBACK = 32  # assisted generation drafts up to 20 tokens by default


class PagedCacheLayer(DynamicLayer):
    """The only layer of such a `DynamicCache`. It holds the memory of all the model's layers."""

    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self.cache, self.columns, self.ends_in_padding = cache, 0, False

    def plan(self, layout: TokenLayout) -> ForwardBatch:
        is_token, lengths = (
            layout.is_token(),
            list(self.cache.lengths.values()) or [0] * layout.rows,
        )
        if len(lengths) != layout.rows:
            raise ValueError(f"the cache holds {len(lengths)} rows, and the batch {layout.rows}")
        counts = is_token.sum(1)
        earlier = torch.full_like(counts, self.columns)
        if layout.mask is not None:
            earlier = layout.mask.ne(0).sum(1) - counts
        starts, earlier, new = torch.stack([layout.starts().sum(1), earlier, counts]).tolist()
        if max(starts) > 1:
            raise ValueError("packed documents cannot go into a cache: pass use_cache=False")
        if earlier != lengths:
            raise ValueError(
                f"attention_mask must mark the {lengths} tokens that the cache holds, got {earlier}"
            )
        self._make_room(layout.rows, self.columns + layout.columns)
        is_dense = sum(new) == is_token.numel()
        batch = self.cache.extend(range(layout.rows), new, pad_to=sum(new) if is_dense else None)
        self.columns += layout.columns
        self.ends_in_padding = not is_dense and not is_token[:, -1].all()
        return ForwardBatch(
            batch, self.cache, None if is_dense else is_token.flatten().nonzero()[:, 0]
        )

    def get_seq_length(self) -> int:
        return self.columns

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError("this cache was filled by a patched model, and serves only that")

    def reset(self) -> None:
        self.cache.free(list(self.cache.lengths))
        self.columns = 0

    def crop(self, tokens_to_remove: int) -> None:
        """A negative argument is the count to drop. Older transformers pass the length to keep."""
        count = int(tokens_to_remove)
        count = -count if count <= 0 else max(self.columns - count, 0)
        if count and self.ends_in_padding:
            raise ValueError("a cache whose rows end in padding cannot be cropped")
        lengths = self.cache.lengths
        try:
            self.cache.rollback(list(lengths), [min(count, length) for length in lengths.values()])
        except ValueError as error:
            raise ValueError(
                f"a patched model's cache can be cropped to {MAX_ROLLBACK} tokens under the most "
                f"that it has held, and dropping {count} goes further"
            ) from error
        self.columns -= min(count, self.columns)

    def batch_select_indices(self, indices: Tensor) -> None:
        rows = len(self.cache.lengths)
        sources = torch.arange(rows)[torch.as_tensor(indices).cpu()].tolist()
        self._make_room(max(rows, len(sources)), self.columns)
        self.cache.fork(sources[rows:], range(rows, len(sources)))
        self.cache.reorder(sources[:rows])
        self.cache.free(range(len(sources), rows))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.cache.lengths)).repeat_interleave(repeats))

    def _make_room(self, rows: int, columns: int) -> None:
        """Grow in powers of two, since each new size of the cache compiles a new graph."""
        self.cache._grow(rows, rows * max(4096, 1 << (columns - 1).bit_length()))


class UnfilledCacheLayer(DynamicLayer):
    """Marks the cache of a call that stored no keys, so that no later call takes it for empty."""


def unfilled_cache() -> DynamicCache:
    cache = DynamicCache()
    cache.layers, cache.layer_class_to_replicate = [UnfilledCacheLayer()], None
    return cache


def paged_layer_of(cache: Any, model: nn.Module, device: torch.device) -> PagedCacheLayer:
    """Our layer in `cache`. An empty cache gets one in place, as its owner may pass it again."""
    if type(cache) is not DynamicCache or cache.offloading:
        kind = "an offloaded one" if type(cache) is DynamicCache else type(cache).__name__
        fail(
            ValueError,
            "a patched model keeps its own pages in a plain DynamicCache, and takes no other "
            f"cache_implementation, got {kind}",
        )
    first = next(iter(cache.layers), None)
    if isinstance(first, UnfilledCacheLayer) or torch.is_grad_enabled():
        fail(
            ValueError,
            "a patched model fills and reads a cache only under torch.no_grad(), and not for "
            "packed documents; a compiled one must be given a DynamicCache from its first call on",
        )
    if isinstance(first, PagedCacheLayer):
        return first
    if cache.get_seq_length():
        fail(ValueError, "the cache must be empty or filled by the patched model, not by another")
    layer = PagedCacheLayer(Cache(model, 1, 1, MAX_ROLLBACK))
    for memory in layer.cache.layers:
        if next(memory.buffers()).is_meta:  # an offloaded layer, which runs where the inputs are
            memory.to_empty(device=device)
    cache.layers, cache.layer_class_to_replicate = [layer], None
    return layer
