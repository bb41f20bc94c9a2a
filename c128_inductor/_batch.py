"""The plan of a packed batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from c128_inductor import _ops  # noqa: F401 (registers torch.ops.c128.plan)
from c128_inductor._checks import INDICES, MAX_ROWS, check_int, check_shape, check_tensor
from c128_inductor._compat import fail, holds
from c128_inductor.kernels import backends
from c128_inductor.kernels.table import owners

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
        if not holds(offsets.shape[0] > 0):
            fail(ValueError, "offsets must hold at least its leading 0, got an empty tensor")
        if lengths is not None:
            check_tensor("lengths", lengths, INDICES, offsets.device)
            check_shape("lengths", lengths, [offsets.shape[0] - 1])
        check_int("rows", rows, 0)
        if not torch.compiler.is_compiling() and rows > MAX_ROWS:
            fail(ValueError, f"rows must be at most {MAX_ROWS}, got {rows}")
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
        return torch.ops.c128.plan(
            self.offsets, self.lengths, self.rows, ratio, backends.forced_backend
        )

    def _locate(self) -> tuple[Tensor, Tensor]:
        """Each row's position in its sequence (0 for padding), and whether it holds a token."""
        rows = torch.arange(self.rows, device=self.offsets.device)
        sequence = owners(self._table(), "query_row", rows)
        index = rows - sequence.query_row
        live = index < sequence.length
        return (sequence.position + index).where(live, 0), live

    def _entry_positions(self, ratio: int, entry_rows: int) -> Tensor:
        """The position of the first token of each entry's group."""
        rows = torch.arange(entry_rows, device=self.offsets.device)
        return (rows - owners(self._table(ratio), "entry_row", rows).entry_row) * ratio
