"""A packed batch, and the protocol that every kind of batch answers.

There are three kinds. A `Batch` holds whole sequences, a `Slice` one rank's rows of them, and a
`CachedBatch` the new tokens of sequences in a cache. The functions and the layer never ask which
they have. They check and pack their arguments, and then use these members:

    _pool, _attend, _select     compress, attend and pick entries, given a record of options
    _all_keys                   the keys of ordinary or sparse attention, for whole sequences
    _for_indexer                the batch to give to a sparse layer's indexer
    _store_index_keys           keep the indexer's keys when no selection is made from them
    _stores_keys                whether that is needed at all
    _may_close_groups           false if the host knows that `_pool` makes no entry
    _every_entry                what `_select` would pick, if the host knows that to be all
    _has_gradients              whether results stay attached to autograd's graph
    _table, _locate,            where the tokens and the entries lie
    _entry_positions, _entry_offsets

`_functional/binding.py` refuses the few pairs of a function and a kind that are not served.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.options import AttentionOptions, PoolOptions, SelectOptions
from c128_inductor._checks import (
    INDICES,
    MAX_ROWS,
    check_int,
    check_int32,
    check_offsets,
    check_shape,
    check_tensor,
)
from c128_inductor._compat import as_text, fail, is_dynamic, mark_any_rows
from c128_inductor._old_names import add_safe_global
from c128_inductor._ops.attention import attention_forward
from c128_inductor._ops.compressor import compress_forward
from c128_inductor._ops.indexer import topk
from c128_inductor._ops.planning import plan
from c128_inductor.kernels.common.table import Sequences, entry_bound, owners

DEFAULT_RATIO = 128


class Batch:
    """A packed batch, checked and planned once. Give it to every layer in place of `offsets`.

    Args:
        offsets: `[B + 1]`, int32 or int64: the row at which each sequence starts, then the end.
        rows: how many rows the batch's tensors have, padding included.
        ratios: the compression ratios to plan for. Any other is planned again by each call.
        lengths: `[B]`, for sequences that end before the next one starts.

    A batch never changes, which keeps it safe under checkpointing and CUDA graphs. Make a new one
    after writing to `offsets`.
    """

    _name = "offsets"  # what error messages call the offsets
    _has_gradients = True
    _stores_keys = False

    def __init__(
        self,
        offsets: Tensor,
        rows: int,
        *,
        ratios: Sequence[int] = (DEFAULT_RATIO,),
        lengths: Tensor | None = None,
    ) -> None:
        check_offsets(self._name, offsets)
        if lengths is not None:
            check_tensor("lengths", lengths, INDICES, offsets.device)
            check_shape("lengths", lengths, [offsets.shape[0] - 1])
        check_int("rows", rows, 0)
        if not is_dynamic(rows) and rows > MAX_ROWS:
            fail(ValueError, f"rows must be at most {MAX_ROWS}, got {rows}")
        if not isinstance(ratios, Iterable):
            got = as_text(ratios) if isinstance(ratios, int) else type(ratios).__name__
            fail(TypeError, f"ratios must be a list of ints, got {got}")
        self.offsets, self.rows, self.lengths = offsets, rows, lengths
        self._tables = {ratio: self._plan(ratio) for ratio in ratios}

    def _table(self, ratio: int | None = None) -> Tensor:
        """The table for `ratio`. A caller that reads no entries passes None, and gets any table."""
        for planned, table in self._tables.items():
            if ratio is None or ratio == planned:
                return table
        return self._plan(DEFAULT_RATIO if ratio is None else ratio)

    def _plan(self, ratio: int) -> Tensor:
        check_int32("ratio", ratio, 1)
        offsets, lengths = self.offsets, self.lengths
        if is_dynamic(offsets.shape[0]):
            # Tracing takes a dynamic size to be at least 2, so add two empty sequences.
            offsets = torch.cat([offsets, offsets[-1].expand(2)])
            lengths = None if lengths is None else F.pad(lengths, (0, 2))
        return plan(offsets=offsets, lengths=lengths, rows=self.rows, ratio=ratio, name=self._name)

    def _locate(self) -> tuple[Tensor, Tensor]:
        """Each row's position in its sequence (0 for padding), and whether it holds a token."""
        rows = torch.arange(self.rows, device=self.offsets.device)
        sequence = owners(self._table(), "query_row", rows)
        index = rows - sequence.query_row
        is_token = index < sequence.length
        return (sequence.position + index).where(is_token, 0), is_token

    def _entry_positions(self, ratio: int) -> Tensor:
        """The position of the first token of each entry's group."""
        rows = torch.arange(entry_bound(self.rows, ratio), device=self.offsets.device)
        return (rows - owners(self._table(ratio), "entry_row", rows).entry_row) * ratio

    def _entry_offsets(self, ratio: int) -> Tensor:
        sequences = Sequences(*self._table(ratio).unbind(1))
        counts = (sequences.position % ratio + sequences.length) // ratio
        counts = F.pad(counts, (1, 0)).narrow(
            0, 0, self.offsets.shape[0]
        )  # drop the added sequences
        return counts.cumsum(0, dtype=self.offsets.dtype)

    def _pool(self, kv: Tensor, score: Tensor, options: PoolOptions, entry_rows: int) -> Tensor:
        """The entries. `entry_rows` is the row count that the form of a whole batch asks for."""
        table = self._table(options.ratio)
        return compress_forward(options, kv=kv, score=score, table=table, rows=entry_rows)

    def _attend(
        self, q: Tensor, kv: Tensor, entries: Tensor | None, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Compressed attention's output and log-sum-exp."""
        table = self._table(None if entries is None else options.ratio)
        return attention_forward(options, q=q, kv=kv, entries=entries, table=table)

    def _select(self, q: Tensor, keys: Tensor, weights: Tensor, options: SelectOptions) -> Tensor:
        """The numbers of the entries that the indexer scores highest."""
        table = self._table(options.ratio)
        return topk(options, q=q, keys=keys, weights=weights, table=table, pages=None)

    def _all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The keys and values of the whole sequences, and their table."""
        return k, v, self._table()

    def _may_close_groups(self) -> bool:
        return True

    def _every_entry(self, ratio: int, k: int) -> Tensor | None:
        """Each token's visible entries as `_select` lists them, or None if over `k` may be."""
        return None

    def _for_indexer(self) -> "Batch":
        return self

    def _store_index_keys(self, keys: Tensor, ratio: int) -> None:
        """Only a cached batch has later steps that need them."""


class NamedBatch(Batch):
    """A batch whose errors name the argument that its offsets came from."""

    def __init__(
        self,
        name: str,
        offsets: Tensor,
        rows: int,
        ratios: Sequence[int],
        lengths: Tensor | None = None,
    ) -> None:
        self._name = name
        super().__init__(offsets, rows, ratios=ratios, lengths=lengths)


add_safe_global(Batch)


def mark_ragged(values: Tensor, offsets: Tensor) -> None:
    """Have `torch.compile` make one graph for every count of rows and of sequences, even 1.

    Call it on each batch, outside the compiled function, for each per-token input `[N, ...]`.
    The model must not branch on either count.
    """
    if torch.compiler.is_compiling():
        fail(RuntimeError, "mark_ragged must be called outside the compiled function")
    if not isinstance(values, Tensor):
        fail(TypeError, f"values must be a tensor, got {type(values).__name__}")
    check_shape("values", values, ["N"] + ["*"] * (values.dim() - 1), " of packed rows")
    check_tensor("offsets", offsets, INDICES, values.device)
    check_shape("offsets", offsets, ["B + 1"])
    mark_any_rows(values)
    mark_any_rows(offsets)
