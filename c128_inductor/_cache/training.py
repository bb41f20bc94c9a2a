"""A cached batch whose new tokens have gradients. What the cache held before is a constant."""

import torch
from torch import Tensor

from c128_inductor._batch.options import AttentionOptions
from c128_inductor._cache.batch import CachedBatch
from c128_inductor._cache.plan import RatioPlan
from c128_inductor._ops.attention import attention_forward
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.compressor.paged import torch as paged_torch
from c128_inductor.kernels.compressor.paged.inputs import PrefillInputs


class TrainingBatch(CachedBatch):
    """Its step must give every sequence to the training kernel."""

    _has_gradients = True

    def _pool_piece(self, inputs: PrefillInputs) -> Tensor:
        """The formula runs first, since the kernel overwrites rows that it reads."""
        formula = paged_torch.entries_of(paged_torch.prefill_records(inputs)[0], inputs)
        return _with_gradient_of(formula, super()._pool_piece(inputs))

    def _store_and_attend(
        self,
        q: Tensor,
        kv: Tensor,
        entries: Tensor | None,
        plan: RatioPlan,
        options: AttentionOptions,
    ) -> tuple[Tensor, Tensor]:
        step, memory = self._step, self._memory
        assert step._mixed is not None and plan.long is not None
        if entries is not None:
            self._write_entries(plan, entries)
        new = _with_gradient_of(kv, pages.as_stored(memory.window, kv.detach()))
        keys, listed = self._copy_out(new, plan.long, step._mixed)
        pages.write(memory.window, step._key_rows, kv.detach())
        if entries is not None and listed is not None:
            rows, size = pages.rows_of(plan.long.pages), len(memory.entries) * pages.PAGE_ROWS
            source = rows.new_full([size], -1)
            source[plan.entry_rows] = torch.arange(entries.shape[0], device=rows.device)
            is_new = (source[rows] >= 0) & (rows > 0)  # spare entries all go to row 0
            listed = _with_gradient_of(entries[source[rows]].where(is_new[:, None], 0), listed)
        return attention_forward(options, q=q, kv=keys, entries=listed, table=plan.long.table)


def _with_gradient_of(source: Tensor, value: Tensor) -> Tensor:
    return value + (source - source.detach()).to(value.dtype)
