"""Decode attention in plain PyTorch: it reads the pages, and leaves the rest to attention.

window_pool, entry_pool   see `kernels.pages`; they already hold the new tokens' keys and entries
pages     int32: the page of `entry_pool` that holds each 64 entry rows; None without that pool
ring      the rows of a sequence in `window_pool`: position p is at `key_row + p % ring`

All else is as for attention. The table's `key_row` and `entry_row` may come in any order.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from c128_inductor.kernels.attention.compressed import torch as attention
from c128_inductor.kernels.common import pages as storage
from c128_inductor.kernels.common.table import Sequences, owners, table_of


def declines(q: Tensor, *inputs: object) -> str | None:
    return None


def unpaged(
    q: Tensor,
    window_pool: Tensor,
    entry_pool: Tensor | None,
    table: Tensor,
    pages: Tensor | None,
    ring: int,
    window: int,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The kv, entries and table of a batch in which each token is a sequence, behind its window."""
    rows, channels = torch.arange(q.shape[0], device=q.device), q.shape[2]
    sequence = owners(table, "query_row", rows)
    index = rows - sequence.query_row
    live = index < sequence.length
    position = (sequence.position + index).where(live, 0)

    positions = position[..., None] + torch.arange(1 - window, 1, device=q.device)
    key_rows = sequence.key_row[..., None] + positions % ring
    kv = storage.read(window_pool, key_rows.flatten(), channels, q.dtype)
    entries = None
    if entry_pool is not None and pages is not None:
        entries = storage.read(entry_pool, storage.rows_of(pages), channels, q.dtype)
    tokens = Sequences(rows, live.long(), position, (rows + 1) * window - 1, sequence.entry_row)
    return kv, entries, table_of(tokens)


def forward(
    q: Tensor,
    window_pool: Tensor,
    entry_pool: Tensor | None,
    table: Tensor,
    pages: Tensor | None,
    ring: int,
    sink: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    ratio: int,
    window: int,
    scale: float,
    q_norm_eps: float | None,
    indices: Tensor | None,
    *,
    out: Tensor,
    lse: Tensor,
) -> None:
    out.zero_()
    lse.zero_()
    for rows, part, listed in _calls(table, pages, ratio):
        kv, entries, tokens = unpaged(q[rows], window_pool, entry_pool, part, listed, ring, window)
        cos_, sin_, indices_ = (None if x is None else x[rows] for x in (cos, sin, indices))
        options = sink, cos_, sin_, ratio, window, scale, q_norm_eps, indices_
        attention.forward(q[rows], kv, entries, tokens, *options, out=out[rows], lse=lse[rows])


def _calls(
    table: Tensor, pages: Tensor | None, ratio: int
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Rows of q, with their table and pages. A product's shape sets the order of its sums, so
    deterministic algorithms take a sequence at a time, at the cost of reading the table."""
    if not torch.are_deterministic_algorithms_enabled():
        yield slice(None), table, pages
        return
    for query_row, length, position, key_row, entry_row in table.tolist():
        first, end = entry_row, entry_row + (position + length) // ratio
        listed = slice(first // storage.PAGE_ROWS, -(-end // storage.PAGE_ROWS))
        alone = table.new_tensor([[0, length, position, key_row, 0]])
        if length:
            yield (
                slice(query_row, query_row + length),
                alone,
                None if pages is None else pages[listed],
            )
