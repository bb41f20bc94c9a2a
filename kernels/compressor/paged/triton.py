"""The paged compressor in Triton.

A prefill pools and then stores, and a decode stores and then pools. Both pool in one compiled
kernel, which gives an entry the same bits however its sequence is cut.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, regular_rows, updated
from c128_inductor.kernels.compressor.paged.inputs import DecodeInputs, Inputs, PrefillInputs
from c128_inductor.kernels.compressor.shared.triton_pooling import (
    config_of,
    pool,
    program_slice,
    slices_of,
)
from c128_inductor.kernels.runtime import triton_host
from c128_inductor.kernels.runtime.triton_host import ASSERTING, launch

_STORE_CONFIG = {"RECORDS": 4, "SLICE": 512, "num_warps": 4}


def declines(inputs: Inputs) -> str | None:
    tensors = inputs.kv_buffer, inputs.kv_input, inputs.out
    return next(filter(None, map(triton_host.declines_dtype, tensors)), None)


def prefill(inputs: PrefillInputs) -> None:
    with updated(inputs.kv_buffer) as pages:
        state = _state(pages, inputs.kv_input)
        _launch_pool(state, inputs, inputs.plan_c, decodes=False)
        _launch_store(state, inputs.ape, inputs.plan_w, decodes=False)


def decode(inputs: DecodeInputs) -> None:
    with updated(inputs.kv_buffer) as pages:
        state = _state(pages, inputs.kv_input)
        _launch_store(state, inputs.ape, inputs.plan_d, decodes=True)
        _launch_pool(state, inputs, inputs.plan_d, decodes=True)


def _state(kv_buffer: Tensor, kv_input: Tensor) -> tuple[object, ...]:
    """The first arguments of both kernels."""
    kv_input = regular_rows(kv_input)
    tensors = kv_buffer, *kv_buffer.stride()[:2], kv_input, kv_input.stride(0)
    return tensors, kv_buffer.shape[0], kv_input.shape[0]


def _words(plan: Tensor) -> Tensor:
    return dense(plan).view(-1).view(torch.int32)


def _launch_pool(state: tuple[object, ...], inputs: Inputs, plan: Tensor, decodes: bool) -> None:
    ape = inputs.ape
    config = config_of(ape, inputs.overlap)
    grid = [plan.shape[0] * slices_of(config)]
    with updated(inputs.out) as entries:
        given = dense(ape), _words(plan), int(decodes)
        results = entries, entries.stride(0), int(inputs.zero_rest)
        launch(_pool, grid, [config], ape.device, *state, *given, *results, **ASSERTING)


def _launch_store(state: tuple[object, ...], ape: Tensor, plan: Tensor, decodes: bool) -> None:
    ratio, columns = len(ape), 2 * ape.shape[1]
    grid = (
        triton.cdiv(plan.shape[0], _STORE_CONFIG["RECORDS"]),
        triton.cdiv(columns, _STORE_CONFIG["SLICE"]),
    )
    arguments = _words(plan), plan.shape[0], decodes, ratio, columns
    launch(_store, grid, [_STORE_CONFIG], ape.device, *state, *arguments, **ASSERTING)


@triton.jit
def _below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < size)


@triton.jit(do_not_specialize=["pages", "rows", "records"])
def _store(
    tensors: tl.tuple,
    pages: tl.tensor,
    rows: tl.tensor,
    plan: tl.tensor,
    records: tl.tensor,
    DECODES: tl.constexpr,
    RATIO: tl.constexpr,
    COLUMNS: tl.constexpr,
    RECORDS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    kv_buffer, page_stride, row_stride, kv_input, input_stride = tensors
    record = tl.program_id(0).to(tl.int64) * RECORDS + tl.arange(0, RECORDS)[:, None]
    words = plan + record * (4 if DECODES else 2)
    write_loc = tl.load(words + 1, record < records, -1).to(tl.int64)
    if DECODES:
        row, exists = record, write_loc >= 0
        tokens = tl.load(words, exists, 0).to(tl.uint32).to(tl.int64)
        in_its_row = (tokens == 0) | ((tokens - 1) % RATIO == write_loc % RATIO)
        tl.device_assert(in_its_row, "c128: a plan was made for another ratio")
    else:
        row = tl.load(words, record < records, -1).to(tl.int64)
        exists = row != -1
    has_row, has_page = _below(row, rows), (write_loc >= 0) & (write_loc // RATIO < pages)
    tl.device_assert(has_row | ~exists, "c128: a plan reads a row outside kv_input")
    tl.device_assert(has_page | ~exists, "c128: a plan writes outside kv_buffer")

    column = tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    moves = has_row & has_page & (column < COLUMNS)
    target = kv_buffer + write_loc // RATIO * page_stride + write_loc % RATIO * row_stride
    tl.store(target + column, tl.load(kv_input + row * input_stride + column, moves), moves)


@triton.jit
def _span(
    words: tl.tensor,
    decodes: tl.tensor,
    pages: tl.tensor,
    rows: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """From a compress or decode record: the span's first row that exists, or else SPAN;
    `buffer_len`; the two pages; and the input row at which the span would start."""
    seq_len, second = tl.load(words), tl.load(words + 1)
    page_0, page_1 = tl.load(words + 2), tl.load(words + 3)
    exists = tl.where(decodes != 0, (second >= 0) & (second % RATIO == RATIO - 1), seq_len != -1)
    ragged_id, buffer_len = second & 0xFFFF, tl.where(decodes != 0, SPAN, second >> 16 & 0xFFFF)
    first_j = tl.where(_below(seq_len, RATIO + 1), SPAN - RATIO, 0)  # a first group has none before

    in_page = (decodes == 0) | (second // RATIO == page_1)
    has_pages = (first_j >= tl.minimum(buffer_len, SPAN - RATIO)) | _below(page_0, pages)
    has_pages &= (buffer_len <= SPAN - RATIO) | _below(page_1, pages)
    new_rows = SPAN - tl.maximum(buffer_len, first_j)
    has_rows = (new_rows == 0) | ((new_rows <= ragged_id + 1) & (ragged_id < rows))
    tl.device_assert((new_rows >= 0) | ~exists, "c128: a plan has a buffer_len over its span")
    tl.device_assert(
        in_page | ~exists, "c128: a plan closes a group in a page that it does not write"
    )
    tl.device_assert(has_pages | ~exists, "c128: a plan reads a page outside kv_buffer")
    tl.device_assert(has_rows | ~exists, "c128: a plan reads a row outside kv_input")
    tokens = seq_len.to(tl.uint32).to(tl.int64)
    is_new = (decodes != 0) | ((buffer_len < SPAN) & (SPAN - buffer_len <= tokens))
    fits = (tokens % RATIO == 0) & is_new
    tl.device_assert(fits | ~exists, "c128: a plan was made for another ratio or overlap")
    has_two_pages = (buffer_len <= RATIO) | (tokens <= RATIO) | (page_0 != page_1)
    tl.device_assert(has_two_pages | ~exists, "c128: a plan was made without overlap")
    first_j = tl.where(exists & has_pages & has_rows, first_j, SPAN)
    return first_j, buffer_len, page_0, page_1, ragged_id - (SPAN - 1)


@triton.jit
def _read(
    source: tl.tuple,
    j: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    tensors, span, width = source
    kv_buffer, page_stride, row_stride, kv_input, input_stride = tensors
    first_j, buffer_len, page_0, page_1, start = span
    page = tl.where(j < SPAN - RATIO, page_0, page_1).to(tl.int64)
    old = kv_buffer + page * page_stride + (j % RATIO).to(tl.int64) * row_stride + column
    new = kv_input + (start + j).to(tl.int64) * input_stride + column
    exists, is_old = inside & (j >= first_j), j < buffer_len
    kv, score = _either(old, new, is_old, exists), _either(old + width, new + width, is_old, exists)
    return kv, score, exists


@triton.jit
def _either(old: tl.tensor, new: tl.tensor, is_old: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Load from the buffer or from the input, in the input's dtype."""
    buffered = tl.load(old, exists & is_old, 0).to(new.dtype.element_ty)
    return tl.load(new, exists & ~is_old, buffered)


@triton.jit(do_not_specialize=["pages", "rows", "decodes", "zero_rest"])
def _pool(
    tensors: tl.tuple,
    pages: tl.tensor,
    rows: tl.tensor,
    ape: tl.tensor,
    plan: tl.tensor,
    decodes: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    zero_rest: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    record, channel = program_slice(CHANNELS, SLICE)
    span = _span(plan + 4 * record, decodes, pages, rows, RATIO, SPAN)
    entry = out + record * out_stride + channel
    if span[0] < SPAN:
        source = tensors, span, SPAN // RATIO * CHANNELS
        pooled, _, _ = pool(_read, source, ape, channel, RATIO, SPAN, CHANNELS, ROWS)
        tl.store(entry, pooled, channel < CHANNELS)
    elif zero_rest != 0:
        tl.store(entry, 0, channel < CHANNELS)
