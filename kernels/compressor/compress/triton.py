"""The compressor in Triton, for any ratio and channel count, with or without overlap."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, regular_rows
from c128_inductor.kernels.common.triton_entries import check_entry_rows
from c128_inductor.kernels.common.triton_table import (
    ENTRY_ROW,
    KEY_ROW,
    LENGTH,
    POSITION,
    cell,
    find_tile,
    owner,
    tile_count,
)
from c128_inductor.kernels.compressor.compress.inputs import Inputs
from c128_inductor.kernels.compressor.shared.triton_pooling import (
    block_indices,
    config_of,
    logits_of,
    pool,
    program_slice,
    slices_of,
)
from c128_inductor.kernels.runtime import triton_host
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.triton_host import ASSERTING, launch

_RESIDENT_WARPS = 8  # of the backward, on each multiprocessor
_ZERO_CONFIG = {"ROWS": 32, "SLICE": 128, "num_warps": 4}


def declines(inputs: Inputs) -> str | None:
    return triton_host.declines_dtype(inputs.kv)


def forward(inputs: Inputs, *, entries: Tensor) -> None:
    config = config_of(inputs.ape, inputs.overlap)
    grid = [entries.shape[0] * slices_of(config)]
    launch(
        _forward,
        grid,
        [config],
        entries.device,
        *_arguments(inputs),
        entries.shape[0],
        entries,
        **ASSERTING,
    )


def backward(
    inputs: Inputs, *, grad_entries: Tensor, grad_kv: Tensor, grad_score: Tensor, grad_ape: Tensor
) -> None:
    kv, ape, table = inputs.kv, inputs.ape, inputs.table
    config, (rows, width) = config_of(ape, inputs.overlap, backward=True), kv.shape
    grid = (
        tile_count(rows, len(table), _ZERO_CONFIG["ROWS"]),
        triton.cdiv(width, _ZERO_CONFIG["SLICE"]),
    )
    arguments = grad_kv, grad_score, table, len(table), rows, config["RATIO"], config["SPAN"], width
    launch(_zero_tails, grid, [_ZERO_CONFIG], kv.device, *arguments)

    slices, blocks = slices_of(config), triton.cdiv(config["SPAN"], config["ROWS"])
    programs = properties_of(kv.device).multiprocessors * _RESIDENT_WARPS // config["num_warps"]
    splits = min(len(grad_entries), max(1, programs // max(1, slices * blocks)))
    ape_splits = ape.new_empty(splits, *ape.shape, dtype=torch.float32)
    given = dense(grad_entries), *_arguments(inputs), len(grad_entries)
    results = grad_kv, grad_score, ape_splits, splits
    launch(_backward, [splits * slices, blocks], [config], kv.device, *given, *results)
    grad_ape.copy_(ape_splits.sum(0))


def _arguments(inputs: Inputs) -> tuple[object, ...]:
    """Those that both kernels take."""
    kv, score = regular_rows(inputs.kv), regular_rows(inputs.score)
    projections = kv, kv.stride(0), score, score.stride(0)
    return projections, dense(inputs.ape), inputs.table, inputs.table.shape[0]


@triton.jit
def _span(
    table: tl.tensor, sequences: tl.tensor, row: tl.tensor, RATIO: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For an entry's row: the row of kv where its span starts, and the first row of the span that
    exists, or else SPAN."""
    sequence = owner(table, sequences, row, ENTRY_ROW)
    entry = row - cell(table, sequence, ENTRY_ROW)
    end = (entry + 1) * RATIO - cell(table, sequence, POSITION)
    closes = (end > 0) & (end <= cell(table, sequence, LENGTH))
    first_j = tl.where(closes, tl.where(entry == 0, SPAN - RATIO, 0), SPAN)
    return cell(table, sequence, KEY_ROW) + end - SPAN, first_j


@triton.jit
def _read(
    source: tl.tuple,
    j: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    kv, kv_stride, score, score_stride = source[0]
    start, first_j = source[1]
    exists = inside & (j >= first_j)
    return (
        tl.load(kv + (start + j) * kv_stride + column, exists, 0),
        tl.load(score + (start + j) * score_stride + column, exists, 0),
        exists,
    )


@triton.jit(do_not_specialize=["table", "sequences", "rows"])
def _forward(
    projections: tl.tuple,
    ape: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    check_entry_rows(table, sequences, rows, RATIO)
    row, channel = program_slice(CHANNELS, SLICE)
    source = projections, _span(table, sequences, row, RATIO, SPAN)
    pooled, _, _ = pool(_read, source, ape, channel, RATIO, SPAN, CHANNELS, ROWS)
    tl.store(entries + row * CHANNELS + channel, pooled, channel < CHANNELS)


@triton.jit(do_not_specialize=["table", "sequences", "rows"])
def _zero_tails(
    grad_kv: tl.tensor,
    grad_score: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """Zero the gradients from a sequence's last wholly pooled row to the next one's first token.

    Some of those rows are pooled after all: half of a group that overlaps, and the next sequence's
    earlier tokens. `_backward` runs afterwards and overwrites them.
    """
    sequence, first_index, span_rows = find_tile(
        table, sequences, rows, tl.program_id(0), KEY_ROW, ROWS
    )
    index = first_index + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    length = cell(table, sequence, LENGTH)
    pooled = length - (cell(table, sequence, POSITION) + length) % RATIO - (SPAN - RATIO)
    offsets = (cell(table, sequence, KEY_ROW) + index) * WIDTH + column
    is_tail = (index >= pooled) & (index < span_rows) & (column < WIDTH)
    tl.store(grad_kv + offsets, 0, is_tail)
    tl.store(grad_score + offsets, 0, is_tail)


@triton.jit(do_not_specialize=["table", "sequences", "rows", "splits"])
def _backward(
    grad_entries: tl.tensor,
    projections: tl.tuple,
    ape: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    grad_kv: tl.tensor,
    grad_score: tl.tensor,
    ape_splits: tl.tensor,
    splits: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    """A program takes one block of the span of every `splits`-th entry, so its partial sum of
    grad_ape stays in registers. If a span has several blocks, each of their programs pools it."""
    WIDTH: tl.constexpr = SPAN // RATIO * CHANNELS
    split, channel = program_slice(CHANNELS, SLICE)
    first = tl.program_id(1) * ROWS if ROWS < SPAN else 0  # a constant lets loads be shared
    j, column, inside, in_ape = block_indices(first, channel, RATIO, SPAN, CHANNELS, ROWS)
    grad_bias = tl.zeros([ROWS, SLICE], tl.float32)
    for row in range(split, rows, splits):
        start, first_j = _span(table, sequences, row, RATIO, SPAN)
        source = projections, (start, first_j)
        pooled, max_logit, scale = pool(_read, source, ape, channel, RATIO, SPAN, CHANNELS, ROWS)
        closes = (first_j < SPAN) & (channel < CHANNELS)
        grad = tl.load(grad_entries + row * CHANNELS + channel, closes, 0).to(tl.float32)

        kv, score, exists = _read(source, j, column, inside, RATIO, SPAN)
        logits = logits_of(score, tl.load(ape + in_ape, inside, 0), exists)
        of_kv = tl.exp(logits - max_logit) * (grad * scale)
        of_score = of_kv * (kv.to(tl.float32) - pooled)
        tl.store(grad_kv + (start + j) * WIDTH + column, of_kv, exists)
        tl.store(grad_score + (start + j) * WIDTH + column, of_score, exists)
        grad_bias += of_score
    tl.store(ape_splits + split * (RATIO * WIDTH) + in_ape, grad_bias, inside)
