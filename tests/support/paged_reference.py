"""The paged compressor as `docs/reference/paged.md` states it, a record and a row at a time."""

from struct import Struct

import torch

DECODE, COMPRESS, WRITE = Struct("<Iiii"), Struct("<IHHii"), Struct("<Ii")
SKIPPED = 0xFFFFFFFF


def unpack(layout, plan):
    return list(layout.iter_unpack(plan.cpu().numpy().tobytes()))


def valid(layout, plan):
    return [record for record in unpack(layout, plan) if record[0] != SKIPPED]


def pack(layout, records, device="cpu"):
    rows = [list(layout.pack(*record)) for record in records]
    return torch.tensor(rows, dtype=torch.uint8, device=device).view(-1, layout.size)


def plan_prefill(sequences, ratio, ring_size, overlap):
    """The valid records, for a `(seq_len, extend_len, slot)` of each sequence."""
    span = ratio * (1 + overlap)
    pad = ring_size - span + 2 if ring_size > span else 0
    groups, writes, row = [], [], 0
    for length, new, slot in sequences:
        first_written = min(length // ratio * ratio - ratio * overlap, length - pad)
        for j, position in enumerate(range(length - new, length) if slot >= 0 else []):
            _, write_loc, *pages = decode_record(position + 1, slot, ratio, ring_size)
            if (position + 1) % ratio == 0:
                groups.append((position + 1, row + j, max(span - j - 1, 0), *pages))
            if position >= max(first_written, length - ring_size):
                writes.append((row + j, write_loc))
        row += new
    return groups, writes


def decode_record(length, slot, ratio, ring_size):
    earlier, own = (
        slot * ring_size + position % ring_size
        for position in (max(length - 1 - ratio, 0), length - 1)
    )
    return length, own, earlier // ratio, own // ratio


def prefill(kv_buffer, kv_input, ape, plan_c, plan_w, *, overlap, dtype):
    """Updates the buffer, and returns the entries as computed in `dtype`."""
    entries = kv_input.new_zeros(len(plan_c), ape.shape[1] // (1 + overlap), dtype=dtype)
    for c, record in enumerate(unpack(COMPRESS, plan_c)):
        if record[0] != SKIPPED:
            entries[c] = _entry(kv_buffer, kv_input, ape.to(dtype), overlap, *record)
    for ragged_id, write_loc in valid(WRITE, plan_w):
        kv_buffer[divmod(write_loc, len(ape))] = kv_input[ragged_id]
    return entries


def decode(kv_buffer, kv_input, ape, plan_d, *, overlap, dtype):
    entries = kv_input.new_zeros(len(plan_d), ape.shape[1] // (1 + overlap), dtype=dtype)
    for b, (seq_len, write_loc, *pages) in enumerate(unpack(DECODE, plan_d)):
        if write_loc >= 0:
            kv_buffer[divmod(write_loc, len(ape))] = kv_input[b]
            if write_loc % len(ape) == len(ape) - 1:
                whole = seq_len, b, len(ape) * (1 + overlap), *pages
                entries[b] = _entry(kv_buffer, kv_input, ape.to(dtype), overlap, *whole)
    return entries


def _entry(kv_buffer, kv_input, ape, overlap, seq_len, ragged_id, buffer_len, page_0, page_1):
    ratio, pages = len(ape), [page_0, page_1] if overlap else [page_1]
    span, values, logits = ratio * len(pages), [], []
    for j in range(ratio if overlap and seq_len == ratio else 0, span):
        half, place = divmod(j, ratio)
        in_buffer = j < buffer_len
        row = kv_buffer[pages[half], place] if in_buffer else kv_input[ragged_id - span + 1 + j]
        kv, score = row.to(kv_input.dtype).to(ape.dtype).chunk(2)
        values.append(kv.chunk(len(pages))[half])
        logits.append((score + ape[place]).chunk(len(pages))[half])
    return (torch.stack(logits).softmax(0) * torch.stack(values)).sum(0)
