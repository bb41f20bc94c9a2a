"""The paged compressor in plain PyTorch."""

from dataclasses import replace

import torch
from torch import Tensor

from c128_inductor._compat import is_traced
from c128_inductor.kernels.common.formulas import blocks, widen
from c128_inductor.kernels.common.table import require
from c128_inductor.kernels.compressor.paged import records
from c128_inductor.kernels.compressor.paged.inputs import DecodeInputs, Inputs, PrefillInputs
from c128_inductor.kernels.compressor.paged.records import Groups, Writes
from c128_inductor.kernels.compressor.shared.torch_pooling import pool


def declines(inputs: Inputs) -> str | None:
    return None


def prefill(inputs: PrefillInputs) -> None:
    groups, writes = prefill_records(inputs)
    _check_groups("plan_c", groups, inputs)
    _check_writes("plan_w", writes, inputs)
    # The token that closes a group is new, and no token before position 0 is.
    span = records.span_of(inputs.ape.shape[0], inputs.overlap)
    new_rows = span - groups.buffer_len
    fits = (new_rows > 0) & (new_rows <= groups.seq_len)
    require(fits | ~groups.exists, "plan_c was made for another ratio or overlap")
    inputs = replace(inputs, kv_input=_with_a_row(inputs.kv_input))
    _pool(groups, inputs)
    _store(writes, inputs)


def decode(inputs: DecodeInputs) -> None:
    groups, writes = decode_records(inputs)
    _check_writes("plan_d", writes, inputs)
    in_its_page = writes.write_loc // inputs.ape.shape[0] == groups.read_page_1
    require(in_its_page | ~groups.exists, "plan_d closes a group in a page that it does not write")
    _check_groups("plan_d", groups, inputs)
    in_its_row = (writes.write_loc + 1 - groups.seq_len) % inputs.ape.shape[0] == 0
    is_token = writes.exists & (groups.seq_len > 0)
    require(in_its_row | ~is_token, "plan_d was made for another ratio")
    _store(writes, inputs)
    _pool(groups, inputs)


def prefill_records(inputs: PrefillInputs) -> tuple[Groups, Writes]:
    return records.unpack_prefill(inputs.plan_c, inputs.plan_w)


def decode_records(inputs: DecodeInputs) -> tuple[Groups, Writes]:
    ratio = inputs.ape.shape[0]
    return records.unpack_decode(inputs.plan_d, ratio, records.span_of(ratio, inputs.overlap))


def _check_groups(plan: str, groups: Groups, inputs: Inputs) -> None:
    kv_buffer, kv_input, overlap = inputs.kv_buffer, inputs.kv_input, inputs.overlap
    pages, ratio, _ = kv_buffer.shape
    span, skipped = records.span_of(ratio, overlap), ~groups.exists
    require(skipped | (groups.seq_len % ratio == 0), f"{plan} was made for another ratio")
    require(skipped | (groups.buffer_len <= span), f"{plan} has a buffer_len over {span}")
    _, in_buffer, in_input, page, row = _sources(groups, ratio, overlap)
    require(~in_buffer | _below(page, pages), f"{plan} reads a page outside kv_buffer")
    require(~in_input | _below(row, kv_input.shape[0]), f"{plan} reads a row outside kv_input")
    reads_two_groups = groups.exists & (groups.buffer_len > ratio) & (groups.seq_len > ratio)
    has_two_pages = groups.read_page_0 != groups.read_page_1
    require(has_two_pages | ~reads_two_groups, f"{plan} was made without overlap")


def _check_writes(plan: str, writes: Writes, inputs: Inputs) -> None:
    kv_buffer, kv_input = inputs.kv_buffer, inputs.kv_input
    skipped, locations = ~writes.exists, kv_buffer.shape[0] * kv_buffer.shape[1]
    has_row = writes.ragged_id < kv_input.shape[0]
    require(skipped | has_row, f"{plan} reads a row outside kv_input")
    require(skipped | _below(writes.write_loc, locations), f"{plan} writes outside kv_buffer")


def _below(index: Tensor, size: int) -> Tensor:
    return (index >= 0) & (index < size)


def _sources(groups: Groups, ratio: int, overlap: bool) -> tuple[Tensor, ...]:
    """Where the rows of each span lie: their index in a group [span], and then, all [C, span],
    if they are in the buffer, if in the input, the page, and the input row."""
    exists, seq_len, ragged_id, buffer_len, page_0, page_1 = (x.unsqueeze(1) for x in groups)
    span = records.span_of(ratio, overlap)
    j = torch.arange(span, device=exists.device)
    is_own = j >= span - ratio
    exists = exists & (is_own | (seq_len > ratio))  # a first group has none before it
    in_buffer, in_input = exists & (j < buffer_len), exists & (j >= buffer_len)
    return j % ratio, in_buffer, in_input, page_1.where(is_own, page_0), ragged_id + (j - span + 1)


def entries_of(groups: Groups, inputs: Inputs) -> Tensor:
    """Gathers each span, and pools it as one group that does not overlap."""
    kv_buffer, kv_input = inputs.kv_buffer, inputs.kv_input
    ape, overlap = inputs.ape, inputs.overlap
    ratio, halves = ape.shape[0], 2 if overlap else 1
    in_group, in_buffer, in_input, page, row = _sources(groups, ratio, overlap)
    j = torch.arange(halves * ratio, device=ape.device)
    half = j // ratio

    def gather(part: int, absent: float) -> Tensor:
        buffer, new = (x.unflatten(-1, (2, halves, -1)) for x in (kv_buffer, kv_input))
        old = buffer.select(2, part)[page * in_buffer, in_group, half].to(kv_input.dtype)
        new = new.select(1, part)[row * in_input, half].where(in_input.unsqueeze(2), absent)
        return old.where(in_buffer.unsqueeze(2), new)

    logits = widen(gather(1, -torch.inf)) + ape.unflatten(1, (halves, -1))[in_group, half]
    return pool(gather(0, 0), logits, in_buffer | in_input)


def _pool(groups: Groups, inputs: Inputs) -> None:
    out = inputs.out
    if inputs.zero_rest:
        out.zero_()
    for chosen in _record_blocks(groups.exists, inputs.ape.numel()):
        some = Groups(*(x[chosen] for x in groups))
        entries = entries_of(some, inputs).to(out.dtype)
        out[chosen] = entries.where(some.exists.unsqueeze(1), out[chosen])


def _record_blocks(exists: Tensor, row_elements: int) -> list[Tensor]:
    """The records to pool at a time. Only the CPU can leave out the skipped ones without a wait."""
    rows = torch.arange(exists.shape[0], device=exists.device)
    if is_traced(exists):
        return [rows]
    rows = rows[exists] if exists.is_cpu else rows
    return [rows[block] for block in blocks(len(rows), row_elements, exists.device)]


def _store(writes: Writes, inputs: Inputs) -> None:
    """An indexed store has no mask, so each skipped record repeats a real one. If all are skipped,
    they store what row 0 of the buffer already holds."""
    kv_buffer, kv_input = inputs.kv_buffer, inputs.kv_input
    exists, ragged_id, write_loc = (_with_a_row(x) for x in writes)
    record = torch.arange(exists.shape[0], device=exists.device)
    record = record.where(exists, (record * exists).amax())
    exists, ratio = exists[record], kv_buffer.shape[1]
    rows, locations = ragged_id[record] * exists, write_loc[record] * exists
    values = _with_a_row(kv_input)[rows].to(kv_buffer.dtype)
    values = values.where(exists.unsqueeze(1), kv_buffer[0, 0])
    kv_buffer[locations // ratio, locations % ratio] = values


def _with_a_row(x: Tensor) -> Tensor:
    """Skipped records read row 0, so this makes sure that there is one."""
    if is_traced(x) or len(x) == 0:
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return x
