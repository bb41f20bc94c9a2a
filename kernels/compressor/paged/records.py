"""The plans' bytes, which are SGLang's. A plan is uint8, with a little-endian record in each row.

    decode     seq_len u32, write_loc i32, read_page_0 i32, read_page_1 i32
    compress   seq_len u32, ragged_id u16, buffer_len u16, read_page_0 i32, read_page_1 i32
    write      ragged_id u32, write_loc i32

A decode record is skipped if its `write_loc` is negative, and the others if their first four bytes
are all ones. An entry pools a *span* of rows: its group, after the one before if they overlap.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from c128_inductor._compat import as_text, fail

MAX_TOKENS = 1 << 16  # ragged_id has 16 bits
GROUP_BYTES, WRITE_BYTES = 16, 8  # of a decode or compress record, and of a write record

_SKIPPED = -1


class Groups(NamedTuple):
    """What to pool, a record for each row of the output."""

    exists: Tensor
    seq_len: Tensor  # at the group's end
    ragged_id: Tensor  # the input row that ends it
    buffer_len: Tensor  # how many of the span's first rows are in the buffer
    read_page_0: Tensor  # of the group before
    read_page_1: Tensor


class Writes(NamedTuple):
    """Which input rows to store, and where."""

    exists: Tensor
    ragged_id: Tensor
    write_loc: Tensor


def span_of(ratio: int, overlap: bool) -> int:
    return 2 * ratio if overlap else ratio


def check_ratio(ratio: int, overlap: bool) -> None:
    """A record's `buffer_len` counts a span's rows in 16 bits."""
    if span_of(ratio, overlap) > MAX_TOKENS:
        most = MAX_TOKENS // span_of(1, overlap)
        fail(ValueError, f"ratio must be at most {most}, got {as_text(ratio)}")


def pack_prefill(groups: Groups, writes: Writes) -> tuple[Tensor, Tensor]:
    exists, seq_len, ragged_id, buffer_len, *pages = groups
    return _pack(exists, seq_len, ragged_id + buffer_len * MAX_TOKENS, *pages), _pack(*writes)


def unpack_prefill(plan_c: Tensor, plan_w: Tensor) -> tuple[Groups, Writes]:
    seq_len, halves, *pages = _words(plan_c)
    last_row, buffer_len = halves % MAX_TOKENS, halves // MAX_TOKENS % MAX_TOKENS
    ragged_id, write_loc = _words(plan_w)
    return (
        Groups(seq_len != _SKIPPED, _unsigned(seq_len), last_row, buffer_len, *pages),
        Writes(ragged_id != _SKIPPED, _unsigned(ragged_id), write_loc),
    )


def pack_decode(
    exists: Tensor, seq_len: Tensor, write_loc: Tensor, read_page_0: Tensor, read_page_1: Tensor
) -> Tensor:
    return _pack(exists, seq_len, write_loc, read_page_0, read_page_1)


def unpack_decode(plan_d: Tensor, ratio: int, span: int) -> tuple[Groups, Writes]:
    """A decode record is a write, and then perhaps a group that lies wholly in the buffer."""
    seq_len, write_loc, *pages = _words(plan_d)
    rows, exists = torch.arange(plan_d.shape[0], device=plan_d.device), write_loc >= 0
    closes = exists & (write_loc % ratio == ratio - 1)
    return (
        Groups(closes, _unsigned(seq_len), rows, torch.full_like(rows, span), *pages),
        Writes(exists, rows, write_loc),
    )


def _pack(exists: Tensor, *words: Tensor) -> Tensor:
    return torch.stack(words, dim=1).where(exists.unsqueeze(1), _SKIPPED).int().view(torch.uint8)


def _words(plan: Tensor) -> tuple[Tensor, ...]:
    """A plan's columns of 32-bit words. The copy aligns the bytes for the view."""
    return plan.clone(memory_format=torch.contiguous_format).view(torch.int32).long().unbind(1)


def _unsigned(word: Tensor) -> Tensor:
    return word % (1 << 32)
