"""The table: the one description of a batch that every kernel takes.

It is contiguous int32 `[B, 5]`, a row per sequence, and its three row columns never descend.

    query_row   the row of q that holds the sequence's first query token
    length      how many query tokens it has
    position    that token's position in its sequence
    key_row     the row of kv that holds that token's own key; the earlier keys that a kernel
                needs (the window, or the open group) lie just before it
    entry_row   the row of the sequence's entry 0

Rows that no sequence covers are padding: they may hold anything, and their results are zero.
Kernels trust the table about q and kv, which it was planned for. They check that `entries`,
whose row count is the caller's choice, has `entry_row + (position + length) // ratio` rows.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._compat import assert_async, has_plain_values, of_all_samples


class Sequences(NamedTuple):
    """The table's columns."""

    query_row: Tensor
    length: Tensor
    position: Tensor
    key_row: Tensor
    entry_row: Tensor


def table_of(sequences: Sequences) -> Tensor:
    return torch.stack([column.int() for column in sequences], dim=1)


def owners(table: Tensor, column: str, rows: Tensor) -> Sequences:
    """For each of `rows`, the last sequence whose `column` is at or before it, in int64.

    A row before the first sequence gets an empty sequence.
    """
    table = F.pad(table.long(), (0, 0, 1, 0))
    starts = table.select(1, Sequences._fields.index(column)).contiguous()
    return Sequences(*table[torch.searchsorted(starts, rows, right=True) - 1].unbind(1))


@dataclass
class Tokens:
    """Where each of N query rows lies. All are [N, 1]."""

    sequence: Sequences
    index: Tensor  # among its sequence's query tokens
    live: Tensor  # whether it is a token and not padding
    position: Tensor  # 0 for padding

    @classmethod
    def of(cls, table: Tensor, rows: int) -> Self:
        row = torch.arange(rows, device=table.device)
        sequence = Sequences(*[x.unsqueeze(1) for x in owners(table, "query_row", row)])
        index = row.unsqueeze(1) - sequence.query_row
        live = index < sequence.length
        return cls(sequence, index, live, (sequence.position + index).where(live, 0))


def is_readable(x: Tensor) -> bool:
    """Whether the host can read values without waiting for a device or breaking a trace."""
    return x.is_cpu and has_plain_values(x)


def entry_bound(rows: int, ratio: int) -> int:
    """Enough rows for any batch's entries. The 2 is there because tracing would specialise a size
    that can be 0 or 1."""
    return rows // ratio + 2


def require(condition: Tensor, message: str) -> None:
    """Raise ValueError on the CPU. On a GPU or in a trace, assert without reading the values."""
    if not is_readable(condition := of_all_samples(condition)):
        assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def require_entry_rows(table: Tensor, ratio: int, rows: int, name: str = "entries") -> None:
    sequences = Sequences(*table.unbind(1))
    ends = sequences.entry_row + (sequences.position + sequences.length) // ratio
    require(ends <= rows, f"{name} has {rows} rows, too few for this batch at ratio {ratio}")
