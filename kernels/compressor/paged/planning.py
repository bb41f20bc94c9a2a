"""Builds plans, in ATen code with no loop and no wait for the device. The caller checks the
arguments.

seq_lens      [B]   each sequence's length, with its new tokens
extend_lens   [B]   how many are new: its rows of the input
slots         [B]   its ring, or -1 for padding

Position p of the sequence in slot s lives in row `s * ring_size + p % ring_size` of the buffer.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.compressor.paged import records
from c128_inductor.kernels.compressor.paged.records import Groups, Writes


def prefill(
    seq_lens: Tensor,
    extend_lens: Tensor,
    slots: Tensor,
    *,
    num_tokens: int,
    ratio: int,
    ring_size: int,
    overlap: bool,
    pad: int,
) -> tuple[Tensor, Tensor]:
    """`plan_c` and `plan_w`. A sequence writes what its next entry needs, and at least the new ones
    among its last `pad` positions, where `pad` is at most `ring_size`."""
    span, sequences = records.span_of(ratio, overlap), slots.shape[0]
    ends, slots = seq_lens.long(), slots.long()
    starts = torch.where(slots < 0, ends, ends - extend_lens)  # padding has no new tokens
    row_offsets = extend_lens.cumsum(0) - ends  # from a position to its input row
    closed = ends // ratio

    exists, group, slot, row_offset, start = _enumerate(
        starts // ratio, closed, num_tokens // ratio + sequences, slots, row_offsets, starts
    )
    last = group * ratio + (ratio - 1)
    buffer_len = (start + (span - 1) - last).clamp(min=0)
    pages = _pages(slot, last, ratio, ring_size)
    groups = Groups(exists, last + 1, last + row_offset, buffer_len, *pages)

    first_written = torch.minimum((closed + 1) * ratio - span, ends - pad).maximum(starts)
    max_writes = min(num_tokens, sequences * max(span - 1, pad))
    exists, position, slot, row_offset = _enumerate(
        first_written, ends, max_writes, slots, row_offsets
    )
    writes = Writes(exists, position + row_offset, _location(slot, position, ring_size))
    return records.pack_prefill(groups, writes)


def decode(seq_lens: Tensor, slots: Tensor, *, ratio: int, ring_size: int) -> Tensor:
    """`plan_d`."""
    seq_lens, slots = seq_lens.long(), slots.long()
    last = seq_lens - 1
    write_loc, pages = _location(slots, last, ring_size), _pages(slots, last, ratio, ring_size)
    return records.pack_decode(slots >= 0, seq_lens, write_loc, *pages)


def _enumerate(starts: Tensor, stops: Tensor, rows: int, *columns: Tensor) -> tuple[Tensor, ...]:
    """Lists each sequence's `range(start, stop)` in turn, in `rows` rows.

    For each row: whether it is used, its number, and its sequence's value in each of `columns`.
    """
    bounds, row = (stops - starts).cumsum(0), torch.arange(rows, device=starts.device)
    owner = torch.searchsorted(bounds, row, right=True)
    table = F.pad(torch.stack([stops - bounds, *columns], dim=1), (0, 0, 0, 1))  # for spare rows
    to_number, *values = table.index_select(0, owner).unbind(1)
    return owner < starts.shape[0], row + to_number, *values


def _location(slot: Tensor, position: Tensor, ring_size: int) -> Tensor:
    return slot * ring_size + position % ring_size


def _pages(slot: Tensor, last: Tensor, ratio: int, ring_size: int) -> list[Tensor]:
    """Of the group before the one that holds position `last`, and of that one."""
    return [_location(slot, p, ring_size) // ratio for p in ((last - ratio).clamp(min=0), last)]
