"""A cached batch with gradients, for its new tokens and for those of earlier such batches."""

from dataclasses import replace

import torch
from torch import Tensor

from c128_inductor._batch.options import AttentionOptions
from c128_inductor._cache.batch import CachedBatch
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.plan import RatioPlan, Step
from c128_inductor._ops.attention import attention_forward
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.compressor.paged import torch as paged_torch
from c128_inductor.kernels.compressor.paged.inputs import PrefillInputs

_SPARE = -1  # the row of a shadow that is never read


class Shadows:
    """For each pool of a layer, a tensor with the same rows that carries their autograd graph.

    A step writes to a shadow what it writes to the pool, but out of place. It reads values from the
    pool, and sends their gradients to the shadow. A row that was never written is a constant.

    Attributes:
        pools: the shadows, by the name of their pool. Each has one more row than that.
        has_step: whether a step has written all its tokens.
    """

    def __init__(self, memory: Memory) -> None:
        shapes = {"window": (len(memory.window) * pages.PAGE_ROWS, memory._channels)}
        if memory.entries is not None:
            shapes["entries"] = len(memory.entries) * pages.PAGE_ROWS, memory._channels
            shapes["groups"] = memory.groups.flatten(0, 1).shape
        zero = torch.zeros((), device=memory.window.device)
        self.pools = {name: zero.expand(rows + 1, width) for name, (rows, width) in shapes.items()}
        self.has_step = False

    def write(self, name: str, rows: Tensor, values: Tensor) -> None:
        self.pools[name] = self.pools[name].to(values.dtype).index_put((rows,), values)


class TrainingBatch(CachedBatch):
    """Its step must give every sequence to the training kernel.

    Without `shadows`, all that the cache held before is a constant.
    """

    _has_gradients = True

    def __init__(self, step: Step, memory: Memory, shadows: Shadows | None = None) -> None:
        super().__init__(step, memory)
        self._shadows = Shadows(memory) if shadows is None else shadows

    def _pool_piece(self, inputs: PrefillInputs) -> Tensor:
        """The formula runs first, since the kernel overwrites rows that it reads."""
        groups, writes = paged_torch.prefill_records(inputs)
        shadow = self._shadows.pools["groups"][:_SPARE].view_as(inputs.kv_buffer)
        written = inputs.kv_input[writes.ragged_id * writes.exists]
        self._shadows.write("groups", writes.write_loc.where(writes.exists, _SPARE), written)
        if not self._may_close_groups():  # the formula's graph is large, even for spare rows
            return super()._pool_piece(inputs)
        buffer = _with_gradient_of(shadow, inputs.kv_buffer)
        formula = paged_torch.entries_of(groups, replace(inputs, kv_buffer=buffer))
        return _with_gradient_of(formula, super()._pool_piece(inputs))

    def _store_and_attend(
        self,
        q: Tensor,
        kv: Tensor,
        entries: Tensor | None,
        plan: RatioPlan,
        options: AttentionOptions,
    ) -> tuple[Tensor, Tensor]:
        step, window, shadows = self._step, self._memory.window, self._shadows
        assert step._mixed is not None and plan.long is not None
        if entries is not None:
            self._write_entries(plan, entries)
            shadows.write("entries", plan.entry_rows.where(plan.entry_rows > 0, _SPARE), entries)
        keys, listed = self._copy_out(pages.as_stored(window, kv.detach()), plan.long, step._mixed)
        earlier = shadows.pools["window"][step._mixed.earlier_rows].to(kv.dtype)
        keys = _with_gradient_of(torch.cat([earlier, kv])[step._mixed.order], keys)
        if listed is not None:
            rows = pages.rows_of(plan.long.pages)
            listed = _with_gradient_of(shadows.pools["entries"][rows], listed)
        self._write_keys(kv.detach())
        shadows.write("window", step._key_rows, kv)
        shadows.has_step = True
        return attention_forward(options, q=q, kv=keys, entries=listed, table=plan.long.table)


def _with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    return value + (source - source.detach()).to(value.dtype)
