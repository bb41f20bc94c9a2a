"""Lays a call's `[B, T]` queries and keys out as packed sequences, without moving any of them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.batch import DEFAULT_RATIO, Batch, NamedBatch


class Layout:
    """The sequences among the flattened rows. Padding at either end of a sequence is left out.

    Attributes:
        queries, keys: the batches. `keys` is None where it would equal `queries`.
        is_key: flat, and only if padding may lie inside a sequence, where a mod must hide it.
        documents: flat, and only if a sequence may hold several, which a mod must keep apart.
        chunks: flat, and only if a token sees just those of its document that have its number.
    """

    def __init__(
        self, queries: Batch, keys: Batch | None = None, is_key: Tensor | None = None
    ) -> None:
        self.queries, self.keys, self.is_key = queries, keys, is_key
        self.documents: Tensor | None = None
        self.chunks: Tensor | None = None


def row_bounds(rows: int, columns: int, device: torch.device) -> Tensor:
    """The offsets of a batch in which each row is a sequence."""
    return torch.arange(rows + 1, device=device) * columns


def document_bounds(starts: Tensor) -> Tensor:
    """The offsets of documents that begin at `starts` or with a row. It waits for their count."""
    numbers = document_numbers(starts)
    count = torch.ops.c128.read_size(numbers[-1])
    return torch.searchsorted(numbers, torch.arange(count + 1, device=starts.device) + 1)


def document_numbers(starts: Tensor) -> Tensor:
    """Each token's document, flat and counted from 1."""
    is_first = torch.arange(starts.shape[1], device=starts.device) == 0
    return (starts | is_first).flatten().cumsum(0)


def chunk_numbers(size: int, left_padding: Tensor, starts: Tensor) -> Tensor:
    """Each token's chunk, flat and counted from the first token of its document."""
    columns = torch.arange(starts.shape[1], device=starts.device)
    firsts = columns.where(starts | (columns == left_padding[:, None]), 0).cummax(1).values
    return ((columns - firsts) // size).flatten()


def starts_at(bounds: Tensor, columns: int) -> Tensor:
    """`[1, T]`: the tokens of one row at which these offsets lie."""
    starts = torch.zeros(columns + 1, dtype=torch.bool, device=bounds.device)
    return starts.index_fill(0, bounds.long().clamp(0, columns), True)[None, :-1]


def given_batch(bounds: Tensor, rows: int) -> Batch:
    return NamedBatch("cu_seq_lens_q", bounds, rows, [DEFAULT_RATIO])


def trimmed(bounds: Tensor, is_key: Tensor) -> tuple[Batch, Tensor]:
    """The sequences from their first key to their last, and whether any has padding in between."""
    counts = F.pad(is_key.flatten().cumsum(0), (1, 0))
    before, through = counts[bounds[:-1]], counts[bounds[1:]]
    is_empty = before == through
    first = bounds[:-1].where(is_empty, torch.searchsorted(counts, before + 1) - 1)
    lengths = (torch.searchsorted(counts, through) - first).masked_fill(is_empty, 0)
    batch = Batch(torch.cat([first, bounds[-1:]]), is_key.numel(), lengths=lengths)
    return batch, (lengths != through - before).any()


def queries_of(keys: Batch, key_columns: int, columns: int, shift: Any) -> Batch:
    """Each row's queries whose own keys, `shift` columns further on, lie among its `keys`."""
    rows, device = keys.offsets.shape[0] - 1, keys.offsets.device
    assert keys.lengths is not None
    start = (keys.offsets - row_bounds(rows, key_columns, device))[:-1] - shift
    first, last = start.clamp(0, columns), (start + keys.lengths).clamp(0, columns)
    offsets = row_bounds(rows, columns, device) + F.pad(first, (0, 1))
    return Batch(offsets, rows * columns, lengths=last - first)


def marked_starts(positions: Tensor | None, numbers: Tensor | None, is_token: Tensor) -> Tensor:
    """`[B, T]`: the tokens, other than a row's first, at which a document begins.

    That is where `positions` fall or are 0, or where `numbers` change, whatever padding holds.
    """
    columns = torch.arange(is_token.shape[1], device=is_token.device)
    latest = columns.where(is_token, -1).cummax(1).values
    previous = latest.roll(1, 1).where(columns > 0, -1)

    def before(marks: Tensor) -> Tensor:
        return marks.expand_as(is_token).gather(1, previous.clamp(min=0))

    starts = torch.zeros_like(is_token)
    if positions is not None:
        starts = starts | (positions < before(positions)) | (positions == 0)
    if numbers is not None:
        starts = starts | (numbers != before(numbers))
    return starts & is_token & (previous >= 0)
