"""The batch protocol, answered from a cache."""

from dataclasses import replace

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.options import AttentionOptions, PoolOptions, SelectOptions
from c128_inductor._cache.layer import LayerCache
from c128_inductor._cache.plan import MixedRows, PagedSequences, RatioPlan, Step, StepId
from c128_inductor._checks import FLOATS, check_shape, check_tensor
from c128_inductor._compat import fail
from c128_inductor._ops.attention import attention_forward, decode
from c128_inductor._ops.compressor import paged_prefill
from c128_inductor._ops.indexer import topk
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS


class CachedBatch(Batch):
    """A step bound to one layer's memory. It is given the new keys and entries, and stores them."""

    lengths = None
    _has_gradients = False
    _stores_keys = True

    def __init__(self, step: Step, memory: LayerCache) -> None:
        _check_step(step, memory)
        self._step, self._memory = step, memory
        self.offsets, self.rows = step.offsets, step.rows

    def _table(self, ratio: int | None = None) -> Tensor:
        return self._step._table(ratio)

    def _entry_positions(self, ratio: int) -> Tensor:
        return self._step._entry_positions(ratio)

    def _pool(self, kv: Tensor, score: Tensor, options: PoolOptions, entry_rows: int) -> Tensor:
        """The entries that the new tokens close. The step's plan decides the result's row count."""
        memory, overlap = self._memory, options.overlap
        channels = kv.shape[1] // (1 + overlap)
        memory._check(ratio=options.ratio, channels=channels, overlap=overlap)
        check_tensor("kv", kv, FLOATS, memory.groups.device)
        plans = self._step._ratio_plan(options.ratio).plans
        rows = torch.cat([kv, score], dim=1).detach()
        pieces = rows.split(MAX_TOKENS) if len(plans) > 1 else [rows]
        entries = []
        for piece, (plan_c, plan_w) in zip(pieces, plans, strict=True):
            out = kv.new_empty(plan_c.shape[0], channels, dtype=getattr(torch, options.out_dtype))
            paged_prefill(
                kv_buffer=memory.groups,
                kv_input=piece,
                ape=options.ape.detach(),
                plan_c=plan_c,
                plan_w=plan_w,
                out=out,
                overlap=overlap,
                zero_rest=True,
            )
            entries.append(out)
        return torch.cat(entries) if len(entries) > 1 else entries[0]

    def _attend(
        self, q: Tensor, kv: Tensor, entries: Tensor | None, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        step, memory = self._step, self._memory
        ratio = None if entries is None else options.ratio
        memory._check_attention(ratio, q.shape[2], options.window)
        if step_id := _id_of(step):
            memory._last_step = step_id.number or memory._last_step
        q, kv = q.detach(), kv.detach()
        if options.sink is not None:
            options = replace(options, sink=options.sink.detach())
        plan, mixed = step._ratio_plan(ratio), step._mixed
        if entries is not None:
            self._store_entries("entries", entries, plan)
        if mixed is None or plan.short is None or plan.long is None:
            pages.write(memory.window, step._key_rows, kv)
            return self._decode(q, plan.whole, options)

        out, lse = self._prefill(q, kv, plan.long, mixed, options)
        pages.write(memory.window, step._key_rows, kv)  # this overwrites keys that `_prefill` read
        rows = mixed.short_rows
        short_out, short_lse = self._decode(q[rows], plan.short, options.for_rows(rows))
        # Each kernel gives zeros for the other's rows, and for the spare ones.
        return out.index_add_(0, rows, short_out), lse.index_add_(0, rows, short_lse)

    def _select(self, q: Tensor, keys: Tensor, weights: Tensor, options: SelectOptions) -> Tensor:
        self._store_index_keys(keys, options.ratio)
        whole, pool = self._step._ratio_plan(options.ratio).whole, self._memory.entries
        if pool.dtype == torch.uint8:
            options = replace(options, fp8=True)
        return topk(options, q=q, keys=pool, weights=weights, table=whole.table, pages=whole.pages)

    def _for_indexer(self) -> Batch:
        indexer = self._memory.indexer
        if indexer is None:
            fail(ValueError, "cache must be a sparse layer's, got one that has no indexer")
        return CachedBatch(self._step, indexer)

    def _store_index_keys(self, keys: Tensor, ratio: int) -> None:
        if self._memory.window is not None:
            fail(ValueError, "cache must be an indexer's: pass cache[layer].indexer")
        self._memory._check(ratio=ratio, channels=keys.shape[1])
        self._store_entries("index_keys", keys, self._step._ratio_plan(ratio))

    def _store_entries(self, name: str, entries: Tensor, plan: RatioPlan) -> None:
        shape = [plan.entry_rows.shape[0], self._memory._channels]
        check_shape(name, entries, shape, ", as compress returns them for this batch")
        self._memory._write_entries(plan.entry_rows, entries.detach())

    def _decode(
        self, q: Tensor, sequences: PagedSequences, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Attention for short sequences, which reads the pages directly."""
        memory = self._memory
        return decode(
            options,
            q=q,
            window_pool=memory.window,
            entry_pool=memory.entries,
            table=sequences.table,
            pages=None if memory.entries is None else sequences.pages,
            ring=memory._ring,
        )

    def _prefill(
        self,
        q: Tensor,
        kv: Tensor,
        sequences: PagedSequences,
        mixed: MixedRows,
        options: AttentionOptions,
    ) -> tuple[Tensor, Tensor]:
        """Attention for long sequences, on copies of their cached keys and entries."""
        memory, channels = self._memory, self._memory._channels
        earlier = pages.read(memory.window, mixed.earlier_rows, channels, q.dtype)
        kv = torch.cat([earlier, pages.as_stored(memory.window, kv)])[mixed.order]
        entries = None
        if memory.entries is not None:
            entries = pages.read(memory.entries, pages.rows_of(sequences.pages), channels, q.dtype)
        return attention_forward(options, q=q, kv=kv, entries=entries, table=sequences.table)


def _check_step(step: Step, memory: LayerCache) -> None:
    """The step must have been planned by this layer's cache, and the layer must not have run it."""
    if step._sizes != memory._sizes:
        fail(ValueError, "offsets must be a batch of this cache, got one of a cache of other sizes")
    if step_id := _id_of(step):
        if step_id.origin is not memory._origin:
            raise ValueError("offsets must be a batch of this cache, got one of another")
        if step_id.number is not None and step_id.number <= memory._last_step:
            raise ValueError(
                "this layer has had this batch, or a later one: call Cache.extend for each step, "
                "and use a layer once in a model"
            )


def _id_of(step: Step) -> StepId | None:
    """Compiled code skips the checks of the id, whose number would force a recompile every step."""
    return None if torch.compiler.is_compiling() else step._id
