"""A packed batch: its plan, and the mark that lets one graph serve all its sizes."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._checks import INDICES, MAX_ROWS, check_int, check_shape, check_tensor
from c128_inductor._compat import as_text, expect_true, fail, is_dynamic, is_traced, mark_any_rows
from c128_inductor._old_names import add_safe_global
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

    def __init__(
        self,
        offsets: Tensor,
        rows: int,
        *,
        ratios: Sequence[int] = (DEFAULT_RATIO,),
        lengths: Tensor | None = None,
    ) -> None:
        check_tensor("offsets", offsets, INDICES)
        check_shape("offsets", offsets, ["B + 1"])
        if not expect_true(offsets.shape[0] > 0):
            fail(ValueError, "offsets must hold at least its leading 0, got an empty tensor")
        if lengths is not None:
            check_tensor("lengths", lengths, INDICES, offsets.device)
            check_shape("lengths", lengths, [offsets.shape[0] - 1])
        check_int("rows", rows, 0)
        if not is_traced(rows) and rows > MAX_ROWS:
            fail(ValueError, f"rows must be at most {MAX_ROWS}, got {rows}")
        if isinstance(ratios, int):
            fail(TypeError, f"ratios must be a list of ints, got {as_text(ratios)}")
        self.offsets, self.rows, self.lengths = offsets, rows, lengths
        self._tables = {ratio: self._plan(ratio) for ratio in ratios}

    def _table(self, ratio: int | None = None) -> Tensor:
        """The table for `ratio`. A caller that reads no entries takes whichever there is."""
        for planned, table in self._tables.items():
            if ratio is None or ratio == planned:
                return table
        return self._plan(DEFAULT_RATIO if ratio is None else ratio)

    def _plan(self, ratio: int) -> Tensor:
        check_int("ratio", ratio, 1)
        offsets, lengths = self.offsets, self.lengths
        if is_dynamic(offsets.shape[0]):
            # Tracing would rule out a table of one row, so two empty sequences follow the last.
            offsets = torch.cat([offsets, offsets[-1].expand(2)])
            lengths = None if lengths is None else F.pad(lengths, (0, 2))
        return plan(offsets=offsets, lengths=lengths, rows=self.rows, ratio=ratio)

    def _locate(self) -> tuple[Tensor, Tensor]:
        """Each row's position in its sequence (0 for padding), and whether it holds a token."""
        rows = torch.arange(self.rows, device=self.offsets.device)
        sequence = owners(self._table(), "query_row", rows)
        index = rows - sequence.query_row
        live = index < sequence.length
        return (sequence.position + index).where(live, 0), live

    def _entry_positions(self, ratio: int) -> Tensor:
        """The position of the first token of each entry's group."""
        rows = torch.arange(entry_bound(self.rows, ratio), device=self.offsets.device)
        return (rows - owners(self._table(ratio), "entry_row", rows).entry_row) * ratio

    def _entry_offsets(self, ratio: int) -> Tensor:
        sequences = Sequences(*self._table(ratio).unbind(1))
        counts = (sequences.position % ratio + sequences.length) // ratio
        counts = F.pad(counts, (1, 0)).narrow(0, 0, self.offsets.shape[0])  # less any spare ones
        return counts.cumsum(0, dtype=self.offsets.dtype)

    def _keys(self, kv: Tensor, earlier: int, ratio: int | None) -> tuple[Tensor, Tensor]:
        """`kv` and its table, for a kernel that reads up to `earlier` rows before a token's own."""
        return kv, self._table(ratio)

    def _pool(
        self,
        pool: Callable[..., Tensor],
        kv: Tensor,
        score: Tensor,
        ratio: int,
        span: int,
        rows: int,
    ) -> Tensor:
        """The batch's entries, each of `span` tokens, by `pool(kv, score, table, rows)`."""
        return pool(kv, score, self._table(ratio), rows)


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
