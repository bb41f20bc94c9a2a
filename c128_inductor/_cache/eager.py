"""Shortcuts for an eager step in which every row is the next token of its own sequence.

Such a step takes the time that the host needs to launch it. The host also knows every position, so
it leaves out the work that only padding, a completed group or a long context would need. The
results and the cache have the same bits as with a `CachedBatch`.
"""

from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from c128_inductor._batch.options import AttentionOptions, PoolOptions
from c128_inductor._cache.batch import CachedBatch
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.plan import Step
from c128_inductor._cache.progress import StepId, runs_once, to_device
from c128_inductor._compat import is_eager


def cached_batch(step: Step, memory: Memory) -> CachedBatch:
    """`step`, bound to one layer's memory."""
    return (EagerDecodes if _is_eager_decodes(step) else CachedBatch)(step, memory)


def locate(batch: Any) -> tuple[Tensor, Tensor]:
    """`batch._locate()`, also for a step that is not yet bound to a layer."""
    if isinstance(batch, Step) and _is_eager_decodes(batch):
        positions = batch._table()[: batch.rows, 2].long()
        return positions, torch.ones_like(positions, dtype=torch.bool)
    return batch._locate()


class EagerDecodes(CachedBatch):
    """It lasts for one call of a layer or a function, in which gradients are disabled."""

    def _locate(self) -> tuple[Tensor, Tensor]:
        return locate(self._step)

    def _may_close_groups(self) -> bool:
        return self._id.closes_group(self._memory._ratio)

    def _every_entry(self, ratio: int, k: int) -> Tensor | None:
        if (max(self._id.starts) + 1) // ratio > k:
            return None

        def listed() -> Tensor:
            numbers, ends = np.arange(k, dtype=np.int32), np.array(self._id.starts)[:, None] + 1
            indices = np.where(numbers < ends // ratio, numbers, np.int32(-1))
            return to_device(torch.from_numpy(indices), self.offsets.device)

        return self._shared(("entries", ratio, k), listed).clone()  # the caller may be given it

    def _bound_to(self, memory: Memory) -> CachedBatch:
        return EagerDecodes(self._step, memory)

    def _compress(self, kv: Tensor, score: Tensor, options: PoolOptions) -> Tensor:
        """If no group closes, the compressor only stores its inputs."""
        memory, groups = self._memory, self._memory.groups
        (plan_c, plan_w), *later = self._step._ratio_plan(memory._ratio).plans
        if later or self._may_close_groups() or not groups.is_contiguous():
            return super()._compress(kv, score, options)
        rows = self._shared(memory._ratio, lambda: plan_w.view(torch.int32)[:, 1].long())
        _write_rows(groups, rows, torch.cat([kv, score], dim=1))
        dtype = getattr(torch, options.out_dtype)
        return kv.new_zeros(plan_c.shape[0], memory._channels, dtype=dtype)

    def _write_keys(self, kv: Tensor) -> None:
        window = self._memory.window
        if window.is_floating_point() and window.is_contiguous():
            _write_rows(window, self._shared("keys", self._step._key_rows.long), kv)
        else:
            super()._write_keys(kv)

    def _detached(
        self, q: Tensor, kv: Tensor, options: AttentionOptions
    ) -> tuple[Tensor, Tensor, AttentionOptions]:
        return q, kv, options

    @property
    def _id(self) -> StepId:
        return cast(StepId, self._step._id)

    def _shared(self, name: Hashable, make: Callable[[], Tensor]) -> Tensor:
        return self._id.shared(name, self.offsets.device, make)


def _is_eager_decodes(step: Step) -> bool:
    if not is_eager() or torch.is_grad_enabled() or step._id is None or step._mixed is not None:
        return False
    return step._id.decodes == step.rows > 0 and runs_once(step.offsets)


def _write_rows(pool: Tensor, rows: Tensor, values: Tensor) -> None:
    pool.view(-1, pool.shape[-1]).index_copy_(0, rows, values.to(pool.dtype))
