"""The batch protocol, answered from a cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.options import AttentionOptions, PoolOptions, SelectOptions
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.plan import MixedRows, PagedSequences, RatioPlan, Step, max_short_tokens
from c128_inductor._cache.progress import DAMAGED, advance, after, checked_on_device, runs_once
from c128_inductor._checks import FLOATS, check_no_tangent, check_shape, check_tensor
from c128_inductor._compat import fail, is_dynamic, is_exporting
from c128_inductor._ops.attention import attention_forward, decode
from c128_inductor._ops.compressor import paged_prefill
from c128_inductor._ops.indexer import topk
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.common.table import Sequences
from c128_inductor.kernels.compressor.paged.inputs import PrefillInputs
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS, pack_prefill, unpack_prefill


class CachedBatch(Batch):
    """A step bound to one layer's memory. It is given the new keys and entries, and stores them."""

    lengths = None
    _has_gradients = False
    _stores_keys = True

    def __init__(self, step: Step, memory: Memory) -> None:
        _check_step(step, memory)
        self._step, self._memory = step, memory
        self.offsets, self.rows = step.offsets, step.rows

    def _table(self, ratio: int | None = None) -> Tensor:
        return self._step._table(ratio)

    def _locate(self) -> tuple[Tensor, Tensor]:
        return self._step._locate()

    def _entry_positions(self, ratio: int) -> Tensor:
        return self._step._entry_positions(ratio)

    def _pool(self, kv: Tensor, score: Tensor, options: PoolOptions, entry_rows: int) -> Tensor:
        """The entries that the new tokens close. The step's plan decides the result's row count."""
        memory, overlap = self._memory, options.overlap
        channels = kv.shape[1] // (1 + overlap)
        memory._check(ratio=options.ratio, channels=channels, overlap=overlap)
        check_tensor("kv", kv, FLOATS, memory.groups.device)
        check_no_tangent(kv=kv, score=score, ape=options.ape)
        return self._counted("group_counts", self._compress, kv, score, options)

    def _compress(self, kv: Tensor, score: Tensor, options: PoolOptions) -> Tensor:
        memory, overlap, channels = self._memory, options.overlap, self._memory._channels
        plans = self._step._ratio_plan(options.ratio).plans
        if memory._has_wider_plan:
            plans = [_without_overlap(c, w, options.ratio) for c, w in plans]
        rows = torch.cat([kv, score], dim=1).detach()
        pieces = rows.split(MAX_TOKENS) if len(plans) > 1 else [rows]
        entries = []
        for piece, (plan_c, plan_w) in zip(pieces, plans, strict=True):
            out = kv.new_empty(plan_c.shape[0], channels, dtype=getattr(torch, options.out_dtype))
            inputs = PrefillInputs(
                kv_buffer=memory.groups,
                kv_input=piece,
                ape=options.ape.detach(),
                plan_c=plan_c,
                plan_w=plan_w,
                out=out,
                overlap=overlap,
                zero_rest=True,
            )
            paged_prefill(inputs)
            entries.append(out)
        return torch.cat(entries) if len(entries) > 1 else entries[0]

    def _attend(
        self, q: Tensor, kv: Tensor, entries: Tensor | None, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        step, memory = self._step, self._memory
        ratio = None if entries is None else options.ratio
        memory._check_attention(ratio, q.shape[2], options.window)
        check_no_tangent(q=q, kv=kv, entries=entries, sink=options.sink)
        q, kv, options = self._detached(q, kv, options)
        plan = step._ratio_plan(ratio)
        if entries is not None:
            self._check_entries("entries", entries, plan)
        inputs = kv, q, entries, plan, options
        return self._counted("key_counts", self._store_and_attend, *inputs)

    def _detached(
        self, q: Tensor, kv: Tensor, options: AttentionOptions
    ) -> tuple[Tensor, Tensor, AttentionOptions]:
        sink = None if options.sink is None else options.sink.detach()
        return q.detach(), kv.detach(), replace(options, sink=sink)

    def _store_and_attend(
        self,
        kv: Tensor,
        q: Tensor,
        entries: Tensor | None,
        plan: RatioPlan,
        options: AttentionOptions,
    ) -> tuple[Tensor, Tensor]:
        memory, mixed = self._memory, self._step._mixed
        if entries is not None:
            self._write_entries(plan, entries)
        if mixed is None or plan.short is None or plan.long is None:
            self._write_keys(kv)
            return self._decode(q, plan.whole, options)

        keys, listed = self._copy_out(pages.as_stored(memory.window, kv), plan.long, mixed)
        out, lse = attention_forward(options, q=q, kv=keys, entries=listed, table=plan.long.table)
        self._write_keys(kv)  # this overwrites keys that were copied out
        rows = mixed.short_rows
        short_out, short_lse = self._decode(q[rows], plan.short, options.for_rows(rows))
        # Each kernel gives zeros for the other's rows, and for the spare ones.
        return out.index_add_(0, rows, short_out), lse.index_add_(0, rows, short_lse)

    def _select(self, q: Tensor, keys: Tensor, weights: Tensor, options: SelectOptions) -> Tensor:
        self._store_index_keys(keys, options.ratio)
        whole, pool = self._step._ratio_plan(options.ratio).whole, self._memory.entries
        if pool.dtype == torch.uint8:
            options = replace(options, fp8=True)
        longest = max_short_tokens(self._memory._sizes[1]) if self._step._mixed is None else None
        batch = {"table": whole.table, "pages": whole.pages, "longest": longest}
        return topk(options, q=q, keys=pool, weights=weights, **batch)

    def _may_close_groups(self) -> bool:
        """Few decode steps close one, and eager code then skips all its work on the entries."""
        step_id, memory = self._step._id, self._memory
        if is_exporting() or step_id is None or not runs_once(memory.group_counts):
            return True
        return step_id.closes_group(memory._ratio)

    def _write_keys(self, kv: Tensor) -> None:
        pages.write(self._memory.window, self._step._key_rows, kv)

    def _write_entries(self, plan: RatioPlan, entries: Tensor) -> None:
        if self._may_close_groups():
            self._memory._write_entries(plan.entry_rows, entries.detach())

    def _for_indexer(self) -> Batch:
        indexer = self._memory.indexer
        if indexer is None:
            fail(ValueError, "cache must be a sparse layer's, got one that has no indexer")
        return self._bound_to(indexer)

    def _bound_to(self, memory: Memory) -> "CachedBatch":
        return CachedBatch(self._step, memory)

    def _store_index_keys(self, keys: Tensor, ratio: int) -> None:
        if self._memory.window is not None:
            fail(ValueError, "cache must be an indexer's: pass cache[layer].indexer")
        self._memory._check(ratio=ratio, channels=keys.shape[1])
        plan = self._step._ratio_plan(ratio)
        self._check_entries("index_keys", keys, plan)
        self._write_entries(plan, keys)

    def _check_entries(self, name: str, entries: Tensor, plan: RatioPlan) -> None:
        shape = [plan.entry_rows.shape[0], self._memory._channels]
        check_shape(name, entries, shape, ", as compress returns them for this batch")

    def _counted(self, name: str, write: Callable[..., Any], *inputs: Any) -> Any:
        """Call `write`, which gives its first input to the ring whose counts have this name."""
        memory, step_id = self._memory, self._step._id
        counts = getattr(memory, name)
        if is_exporting() or step_id is None or not runs_once(counts):
            return self._counted_on_device(name, write, *inputs)
        advance(counts, memory._host_counts[name], step_id)
        try:
            return write(*inputs)
        except BaseException:
            memory._damage((step_id.spans[0] - 1).tolist(), [name])
            raise

    def _counted_on_device(
        self, name: str, write: Callable[..., Any], new: Tensor, *inputs: Any
    ) -> Any:
        step, memory, ring = self._step, self._memory, self._memory._ring
        counts = getattr(memory, name)
        sequences = Sequences(*step._table().unbind(1))
        rows = ((sequences.key_row - pages.PAGE_ROWS + ring) // ring).long()
        rows = rows.where(sequences.length > 0, 0)
        unseen_rollback = memory._sizes[1] if is_exporting() else None
        spans = sequences.position, sequences.length
        advanced = checked_on_device(counts[rows], *spans, step._serial(), unseen_rollback)
        if not is_exporting():
            memory._origin.may_be_behind = True
        # The slots count as damaged while they are written. One token can safely be written again.
        if is_dynamic(step.rows) or step.rows > 1:
            counts.index_put_((rows,), after(new, torch.full_like(advanced, DAMAGED)))
            new = after(counts, new)
        results = write(new, *inputs)
        counts.index_put_((rows,), after(results[0] if name == "key_counts" else results, advanced))
        return results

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

    def _copy_out(
        self, new_keys: Tensor, sequences: PagedSequences, mixed: MixedRows
    ) -> tuple[Tensor, Tensor | None]:
        """The long sequences' keys and entries, as the training kernel takes them."""
        memory, channels, dtype = self._memory, self._memory._channels, new_keys.dtype
        earlier = pages.read(memory.window, mixed.earlier_rows, channels, dtype)
        keys = torch.cat([earlier, new_keys])[mixed.order]
        if memory.entries is None:
            return keys, None
        return keys, pages.read(memory.entries, pages.rows_of(sequences.pages), channels, dtype)


def _check_step(step: Step, memory: Memory) -> None:
    """The step must have been planned by this layer's cache, for its sequences as they are now."""
    if step._sizes != memory._sizes:
        fail(ValueError, "offsets must be a batch of this cache, got one of a cache of other sizes")
    if not is_exporting() and step._id is not None:
        step._id.check(memory._origin)


def _without_overlap(plan_c: Tensor, plan_w: Tensor, ratio: int) -> list[Tensor]:
    """The plans for spans that leave out the group before."""
    groups, writes = unpack_prefill(plan_c, plan_w)
    groups = groups._replace(buffer_len=(groups.buffer_len - ratio).clamp(min=0))
    return [pack_prefill(groups, writes)[0], plan_w]
