"""Decode attention in plain PyTorch: it reads the pages, and then attends as a whole batch does."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from c128_inductor.kernels.attention.decode.inputs import Inputs
from c128_inductor.kernels.attention.shared.torch_attention import Attention
from c128_inductor.kernels.common import pages as storage
from c128_inductor.kernels.common.table import Sequences, Tokens, table_of


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    return _unpaged(inputs).formula()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.zero_()
    for rows, part in _parts(inputs):
        _unpaged(part).forward(out[rows], lse[rows])


def _unpaged(inputs: Inputs) -> Attention:
    """The same call on plain tensors. Each token becomes a sequence, with a copy of its window."""
    q, window = inputs.q, inputs.window
    tokens, channels = Tokens.of(inputs.table, q.shape[0]), q.shape[2]
    positions = tokens.position + torch.arange(1 - window, 1, device=q.device)
    key_rows = tokens.sequence.key_row + positions % inputs.ring
    kv = storage.read(inputs.window_pool, key_rows.flatten(), channels, q.dtype)
    entries = None
    if inputs.entry_pool is not None and inputs.pages is not None:
        entries = storage.read(inputs.entry_pool, storage.rows_of(inputs.pages), channels, q.dtype)

    rows = torch.arange(q.shape[0], device=q.device)
    sequences = Sequences(
        query_row=rows,
        length=tokens.live.squeeze(1),
        position=tokens.position.squeeze(1),
        key_row=(rows + 1) * window - 1,
        entry_row=tokens.sequence.entry_row.squeeze(1),
    )
    return Attention(q, kv, entries, table_of(sequences), inputs)


def _parts(inputs: Inputs) -> Iterator[tuple[slice, Inputs]]:
    """Rows of q, each with its inputs. A product's shape sets the order of its sums, so
    deterministic algorithms take a sequence at a time, at the cost of reading the table."""
    if not torch.are_deterministic_algorithms_enabled():
        yield slice(None), inputs
        return
    for query_row, length, position, key_row, entry_row in inputs.table.tolist():
        if not length:
            continue
        rows = slice(query_row, query_row + length)
        end = entry_row + (position + length) // inputs.ratio
        listed = slice(entry_row // storage.PAGE_ROWS, -(-end // storage.PAGE_ROWS))
        pages = None if inputs.pages is None else inputs.pages[listed]
        table = inputs.table.new_tensor([[0, length, position, key_row, 0]])
        yield rows, replace(inputs.for_rows(rows), q=inputs.q[rows], table=table, pages=pages)
