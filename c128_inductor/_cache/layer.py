"""One layer's memory in a cache, and what the functions do with it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from c128_inductor._cache.allocator import PageAllocator
from c128_inductor._cache.plan import MixedRows, PagedSequences, RatioPlan, RingSizes, Step, StepId
from c128_inductor._checks import check_shape
from c128_inductor._compat import as_text, fail
from c128_inductor._config import AttentionConfig
from c128_inductor._functional.paged import compress_prefill
from c128_inductor._old_names import rename_attributes
from c128_inductor._ops.attention import attention_forward, decode
from c128_inductor._ops.indexer import topk
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS


class LayerCache(nn.Module):
    """`cache[layer]`, for the `cache` argument of the functions.

    Attributes:
        window: the pool of the sequences' last keys; None for an indexer.
        entries: the pool of their entries; None for a sliding layer.
        groups: the compressor's `kv_buffer`, likewise.
        indexer: the same for a sparse layer's indexer, or None.
    """

    window: Any
    entries: Any
    groups: Any
    _origin: object  # its cache's
    _last_step = 0  # the number of the last batch whose keys it stored in an eager call

    def __init__(
        self, config: AttentionConfig, like: Tensor, dtype: torch.dtype, is_indexer: bool = False
    ) -> None:
        """With no pages, until `_allocate`. `like` has the layer's device and dtype."""
        super().__init__()
        self._channels = config.index_head_dim if is_indexer else config.head_dim
        self._ratio, self._overlap = config._ratio, config._is_sparse
        pool, groups = pages.empty(0, self._channels, dtype, like.device), None
        if self._ratio is not None:
            groups = like.new_empty(0, self._ratio, self._channels * (4 if self._overlap else 2))
        self.register_buffer("window", None if is_indexer else pool)
        self.register_buffer("entries", None if groups is None else pool.clone())
        self.register_buffer("groups", groups)
        has_indexer = config._is_sparse and not is_indexer
        self.indexer = LayerCache(config, like, like.dtype, True) if has_indexer else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_attributes(LayerCache, state))

    @torch.inference_mode(False)  # so that any mode can write to the pools
    def _allocate(self, allocator: PageAllocator, rings: RingSizes) -> None:
        """Add the pages that the allocator may hand out."""
        self._window, self._ring, self._sizes = rings.window, rings.key_rows, rings.sizes(allocator)
        counts = {"window": 1 + allocator.max_sequences * rings.key_rows // pages.PAGE_ROWS}
        if (ratio := self._ratio) is not None:
            counts["entries"] = allocator.pools[ratio].size
            counts["groups"] = allocator.max_sequences * rings.group_rows(ratio) // ratio
        for name, old in list(self.named_buffers(recurse=False)):
            new = old.new_zeros(counts[name], *old.shape[1:])
            new[: len(old)] = old
            setattr(self, name, new)

    def _compress(
        self,
        step: Any,
        kv: Tensor,
        score: Tensor,
        ape: Tensor,
        overlap: bool,
        out_dtype: torch.dtype,
    ) -> Tensor:
        self._check(ratio=ape.shape[0], channels=kv.shape[1] // (1 + overlap), overlap=overlap)
        rows, plans = torch.cat([kv, score], dim=1).detach(), step._ratio_plan(self._ratio).plans
        pieces = rows.split(MAX_TOKENS) if len(plans) > 1 else [rows]
        options: dict[str, Any] = {"overlap": overlap, "out_dtype": out_dtype}
        entries = [
            compress_prefill(self.groups, piece, ape.detach(), plan_c, plan_w, **options)
            for piece, (plan_c, plan_w) in zip(pieces, plans, strict=True)
        ]
        return torch.cat(entries) if len(entries) > 1 else entries[0]

    def _select(
        self, step: Any, q: Tensor, keys: Tensor, weights: Tensor, ratio: int, k: int
    ) -> Tensor:
        if self.window is not None:
            fail(ValueError, "cache must be an indexer's: pass cache[layer].indexer")
        self._check(ratio=ratio, channels=q.shape[2])
        whole = self._store_entries(step, "index_keys", keys).whole
        return topk(
            q=q,
            keys=self.entries,
            weights=weights,
            table=whole.table,
            pages=whole.pages,
            ratio=ratio,
            k=k,
        )

    def _attend(
        self, step: Any, q: Tensor, kv: Tensor, entries: Tensor | None, options: Options
    ) -> tuple[Tensor, Tensor]:
        if self.window is None:
            fail(ValueError, "cache must be a layer's, got an indexer's")
        self._check(ratio=None if entries is None else options.ratio, channels=q.shape[2])
        if options.window > self._window:
            fail(
                ValueError,
                f"window must be at most the cache's {self._window}, got {as_text(options.window)}",
            )
        if step_id := _id_of(step):
            self._last_step = step_id.number or self._last_step
        q, kv = q.detach(), kv.detach()
        if options.sink is not None:
            options = replace(options, sink=options.sink.detach())
        plan = (
            step._ratio_plan(None)
            if entries is None
            else self._store_entries(step, "entries", entries)
        )
        if step._mixed is None or plan.short is None or plan.long is None:
            pages.write(self.window, step._key_rows, kv)
            return self._decode(q, plan.whole, options)

        out, lse = self._prefill(q, kv, plan.long, step._mixed, options)
        pages.write(self.window, step._key_rows, kv)  # over the keys that `_prefill` read
        rows = step._mixed.short_rows
        short_out, short_lse = self._decode(q[rows], plan.short, options.for_rows(rows))
        # Each kernel gives zeros for the other's rows, and for the spare ones.
        return out.index_add_(0, rows, short_out), lse.index_add_(0, rows, short_lse)

    def _decode(self, q: Tensor, part: PagedSequences, options: Options) -> tuple[Tensor, Tensor]:
        listed = None if self.entries is None else part.pages
        return decode(
            options,
            q=q,
            window_pool=self.window,
            entry_pool=self.entries,
            table=part.table,
            pages=listed,
            ring=self._ring,
        )

    def _prefill(
        self, q: Tensor, kv: Tensor, part: PagedSequences, mixed: MixedRows, options: Options
    ) -> tuple[Tensor, Tensor]:
        earlier = pages.read(self.window, mixed.earlier_rows, self._channels, q.dtype)
        kv = torch.cat([earlier, pages.as_stored(self.window, kv)])[mixed.order]
        entries = None
        if self.entries is not None:
            entries = pages.read(self.entries, pages.rows_of(part.pages), self._channels, q.dtype)
        return attention_forward(options, q=q, kv=kv, entries=entries, table=part.table)

    def _store_entries(self, step: Any, name: str, entries: Tensor) -> RatioPlan:
        plan = step._ratio_plan(self._ratio)
        hint = ", as compress returns them for this batch"
        check_shape(name, entries, [plan.entry_rows.shape[0], self._channels], hint)
        pages.write(self.entries, plan.entry_rows, entries.detach())
        return plan

    def _check(self, **given: Any) -> None:
        own = {"ratio": self._ratio, "channels": self._channels, "overlap": self._overlap}
        for name, value in given.items():
            if value != own[name]:
                got = "None" if value is None else as_text(value)
                fail(ValueError, f"this cache was made for {name}={own[name]}, got {got}")


def check_cache(batch: object, cache: object) -> None:
    """A cache and its batch come together or not at all."""
    if cache is None:
        if isinstance(batch, Step):
            fail(ValueError, "cache must be given with a batch from Cache.extend, got None")
    elif not isinstance(cache, LayerCache):
        fail(TypeError, f"cache must be one layer's, cache[layer], got {type(cache).__name__}")
    elif not isinstance(batch, Step):
        fail(TypeError, "offsets must be the batch that Cache.extend returned, beside a cache")
    elif batch._sizes != cache._sizes:
        fail(ValueError, "offsets must be a batch of this cache, got one of a cache of other sizes")
    elif step_id := _id_of(batch):
        if step_id.origin is not cache._origin:
            raise ValueError("offsets must be a batch of this cache, got one of another")
        if step_id.number is not None and step_id.number <= cache._last_step:
            raise ValueError(
                "this layer has had this batch, or a later one: call Cache.extend for each step, "
                "and use a layer once in a model"
            )


def _id_of(step: Step) -> StepId | None:
    """Compiled code skips the checks of the id, whose number would force a recompile every step."""
    return None if torch.compiler.is_compiling() else step._id
