"""One layer's memory in a cache."""

from typing import Any

import torch
from torch import Tensor, nn

from c128_inductor._cache.allocator import PageAllocator
from c128_inductor._cache.plan import RingSizes
from c128_inductor._compat import as_text, fail
from c128_inductor._config import AttentionConfig
from c128_inductor._old_names import rename_attributes
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.indexer.shared import key_pages


class LayerCache(nn.Module):
    """`cache[layer]`, for the `cache` argument of the functions.

    Attributes:
        window: the pool of the sequences' last keys; None for an indexer.
        entries: the pool of their entries; None for a sliding layer.
        groups: the compressor's `kv_buffer`; None for a sliding layer.
        indexer: the memory of a sparse layer's indexer; None for other layers.
    """

    window: Any
    entries: Any
    groups: Any
    indexer: Any
    _origin: object  # identifies the cache that it belongs to
    _last_step = 0  # the number of the last step whose keys an eager call stored here

    def __init__(
        self,
        config: AttentionConfig,
        like: Tensor,
        dtype: torch.dtype,
        index_dtype: torch.dtype | None,
    ) -> None:
        """The pools are empty until `_allocate`. `like` has the layer's device and dtype.

        An indexer's own memory has no `index_dtype`.
        """
        super().__init__()
        is_indexer = index_dtype is None
        self._channels = config.index_head_dim if is_indexer else config.head_dim
        self._ratio, self._overlap = config._ratio, config._is_sparse
        pool, groups = pages.empty(0, self._channels, dtype, like.device), None
        if is_indexer and dtype == pages.FP8:
            pool = pool.new_empty(0, key_pages.page_bytes(self._channels))
        if self._ratio is not None:
            groups = like.new_empty(0, self._ratio, self._channels * (4 if self._overlap else 2))
        self.register_buffer("window", None if is_indexer else pool)
        self.register_buffer("entries", None if groups is None else pool.clone())
        self.register_buffer("groups", groups)
        self.indexer = None
        if config._is_sparse and index_dtype is not None:
            self.indexer = LayerCache(config, like, index_dtype, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_attributes(LayerCache, state))

    @torch.inference_mode(False)  # so that any mode can write to the pools
    def _allocate(self, allocator: PageAllocator, rings: RingSizes) -> None:
        """Grow the pools to hold every page that the allocator may hand out."""
        self._window, self._ring, self._sizes = rings.window, rings.key_rows, rings.sizes(allocator)
        counts = {"window": 1 + allocator.max_sequences * rings.key_rows // pages.PAGE_ROWS}
        if (ratio := self._ratio) is not None:
            counts["entries"] = allocator.pools[ratio].size
            counts["groups"] = allocator.max_sequences * rings.group_rows(ratio) // ratio
        for name, old in list(self.named_buffers(recurse=False)):
            new = old.new_zeros(counts[name], *old.shape[1:])
            new[: len(old)] = old
            setattr(self, name, new)

    def _write_entries(self, rows: Tensor, entries: Tensor) -> None:
        has_index_format = self.window is None and self.entries.dtype == torch.uint8
        (key_pages if has_index_format else pages).write(self.entries, rows, entries)

    def _check_attention(self, ratio: int | None, channels: int, window: int) -> None:
        if self.window is None:
            fail(ValueError, "cache must be a layer's, got an indexer's")
        self._check(ratio=ratio, channels=channels)
        if window > self._window:
            fail(
                ValueError,
                f"window must be at most the cache's {self._window}, got {as_text(window)}",
            )

    def _check(self, **given: Any) -> None:
        """Check that a call's settings are those that this memory was made for."""
        own = {"ratio": self._ratio, "channels": self._channels, "overlap": self._overlap}
        for name, value in given.items():
            if value != own[name]:
                got = "None" if value is None else as_text(value)
                fail(ValueError, f"this cache was made for {name}={own[name]}, got {got}")
