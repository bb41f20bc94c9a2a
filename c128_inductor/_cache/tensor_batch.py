"""The batch protocol, answered from a `TensorCache`. The results have every derivative."""

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.options import AttentionOptions, PoolOptions, SelectOptions
from c128_inductor._cache.tensors import INDEXER, Held, take
from c128_inductor._ops.attention import attention_forward
from c128_inductor._ops.indexer import topk
from c128_inductor.kernels.common.table import Sequences, entry_bound, owners, table_of


class NextTokens(Batch):
    """B rows of T. Each begins with the `counts` tokens that follow its sequence's `earlier`."""

    def __init__(self, earlier: Tensor, counts: Tensor, columns: int) -> None:
        self.offsets = torch.arange(counts.shape[0] + 1, device=counts.device) * columns
        self.rows, self.lengths, self.columns = counts.shape[0] * columns, counts, columns
        starts = self.offsets[:-1]
        self.sequences = Sequences(starts, counts, earlier, starts, torch.zeros_like(starts))

    def _table(self, ratio: int | None = None) -> Tensor:
        return table_of(self.sequences)

    def _entry_positions(self, ratio: int) -> Tensor:
        """Each sequence has room for as many new entries."""
        numbers = torch.arange(entry_bound(self.columns, ratio), device=self.offsets.device)
        return (self.sequences.position[:, None] // ratio + numbers).flatten() * ratio


class KeepingBatch(Batch):
    """A whole batch for one layer, which gathers in `kept` what later steps will need.

    Args:
        ends: `[B]`, the row after the last token of each sequence that is kept.
        columns: no sequence is longer.
        spare: how many tokens it must be possible to roll back.
    """

    def __init__(self, batch: Batch, ends: Tensor, columns: int, spare: int) -> None:
        self.offsets, self.rows, self.lengths = batch.offsets, batch.rows, batch.lengths
        self._batch, self._ends, self._columns, self._spare = batch, ends, columns, spare
        self.kept: Held = {}
        self._prefix = ""

    def _table(self, ratio: int | None = None) -> Tensor:
        return self._batch._table(ratio)

    def _entry_positions(self, ratio: int) -> Tensor:
        return self._batch._entry_positions(ratio)

    def _for_indexer(self) -> Batch:
        batch = self._like()
        batch.kept, batch._prefix = self.kept, INDEXER
        return batch

    def _like(self) -> "KeepingBatch":
        return KeepingBatch(self._batch, self._ends, self._columns, self._spare)

    def _pool(self, kv: Tensor, score: Tensor, options: PoolOptions, entry_rows: int) -> Tensor:
        places = self._last_rows(self._ends, options.ratio * (1 + options.overlap))
        self._keep("groups", torch.cat([kv[places], score[places]], dim=2))
        return super()._pool(kv, score, options, entry_rows)

    def _attend(
        self, q: Tensor, kv: Tensor, entries: Tensor | None, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        self._keep("window", kv[self._last_rows(self._ends, options.window)])
        if entries is not None:
            self._keep_entries(entries, options.ratio)
        return super()._attend(q, kv, entries, options)

    def _select(self, q: Tensor, keys: Tensor, weights: Tensor, options: SelectOptions) -> Tensor:
        self._keep_entries(keys, options.ratio)
        return super()._select(q, keys, weights, options)

    def _keep(self, name: str, x: Tensor) -> None:
        """The indexer's choice has no gradient. A compiled region can let out no alias."""
        self.kept[self._prefix + name] = x.detach().clone() if self._prefix else x

    def _keep_entries(self, entries: Tensor, ratio: int) -> None:
        first = owners(self._table(ratio), "query_row", self._ends - 1).entry_row
        places = first[:, None] + self._entry_numbers(ratio)
        self._keep("entries", entries[places.clamp(max=entries.shape[0] - 1)])

    def _entry_numbers(self, ratio: int) -> Tensor:
        return torch.arange(entry_bound(self._columns, ratio), device=self._ends.device)

    def _last_rows(self, ends: Tensor, span: int) -> Tensor:
        """Those that a token which reads `span` rows may need, after any rollback."""
        count = min(span + self._spare, self._columns)
        return (ends[:, None] + torch.arange(-count, 0, device=ends.device)).clamp(min=0)


class ContinuingBatch(KeepingBatch):
    """Tokens that follow those which one layer `held`."""

    _batch: NextTokens

    def __init__(self, batch: NextTokens, held: Held, columns: int, spare: int) -> None:
        super().__init__(batch, batch.sequences.length, columns, spare)
        self._held = held

    def _like(self) -> KeepingBatch:
        return ContinuingBatch(self._batch, self._held, self._columns, self._spare)

    def _pool(self, kv: Tensor, score: Tensor, options: PoolOptions, entry_rows: int) -> Tensor:
        """Each sequence is pooled as a whole one, from the first group that its entries read."""
        sequences, ratio, overlap = self._batch.sequences, options.ratio, int(options.overlap)
        rows, starts = self._joined("groups", torch.cat([kv, score], dim=1), ratio * (1 + overlap))
        again = (sequences.position // ratio).clamp(max=overlap)
        earlier = again * ratio + sequences.position % ratio
        offsets = torch.cat([starts - earlier, starts.new_full((1,), rows.shape[0])])
        whole = Batch(offsets, rows.shape[0], ratios=[ratio], lengths=earlier + sequences.length)
        kv, score = rows.chunk(2, dim=1)
        entries = whole._pool(kv, score, options, entry_bound(whole.rows, ratio))

        first = Sequences(*whole._table(ratio).unbind(1)).entry_row[: starts.shape[0]] + again
        numbers = torch.arange(entry_bound(self._batch.columns, ratio), device=rows.device)
        return entries[(first[:, None] + numbers).flatten().clamp(max=entries.shape[0] - 1)]

    def _attend(
        self, q: Tensor, kv: Tensor, entries: Tensor | None, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        keys, key_rows = self._joined("window", kv, options.window)
        sequences = self._batch.sequences._replace(key_row=key_rows)
        if entries is not None:
            entries, entry_rows = self._all_entries(entries, options.ratio)
            sequences = sequences._replace(entry_row=entry_rows)
        return attention_forward(options, q=q, kv=keys, entries=entries, table=table_of(sequences))

    def _select(self, q: Tensor, keys: Tensor, weights: Tensor, options: SelectOptions) -> Tensor:
        keys, entry_rows = self._all_entries(keys, options.ratio)
        table = table_of(self._batch.sequences._replace(entry_row=entry_rows))
        return topk(options, q=q, keys=keys.detach(), weights=weights, table=table, pages=None)

    def _joined(self, name: str, new: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """Each sequence's held rows and then its `new` ones, and where the new ones begin."""
        joined, held = self._after_held(name, new)
        rows, starts = joined.flatten(0, 1), _row_starts(joined) + held
        ends = starts + self._batch.sequences.length
        self._keep(name, rows[self._last_rows(ends, span)])
        return rows, starts

    def _all_entries(self, new: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
        """The packed entries, and where each sequence's begin."""
        joined, held = self._after_held("entries", new)
        numbers, known = self._entry_numbers(ratio), self._batch.sequences.position // ratio
        places = numbers.where(numbers < known[:, None], numbers + held - known[:, None])
        self._keep("entries", entries := take(joined, places))
        return entries.flatten(0, 1), _row_starts(entries)

    def _after_held(self, name: str, new: Tensor) -> tuple[Tensor, int]:
        held = self._held[self._prefix + name].to(new.device, new.dtype)
        return torch.cat([held, new.unflatten(0, (held.shape[0], -1))], dim=1), held.shape[1]


def _row_starts(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], device=x.device) * x.shape[1]
