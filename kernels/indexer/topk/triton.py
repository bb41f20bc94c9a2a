"""The indexer's selection in Triton.

It works in passes over the tokens. One kernel writes the *rank* of each visible entry's score to
scratch memory: an int32 in the scores' order. Another finds each token's k-th rank by a search over
its bits, and lists the entries above it. A token that sees at most k entries needs no scores.

A column of the scratch is an entry, or a block when blocks are picked. With candidates it is a
*slot*, a place among their entries. They ascend, so the slots that a token sees come first.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, dense_int32
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.common.triton_entries import check_entry_rows, entries_of, visible
from c128_inductor.kernels.common.triton_table import (
    ENTRY_ROW,
    LENGTH,
    POSITION,
    QUERY_ROW,
    cell,
    find_tile,
    tile_count,
)
from c128_inductor.kernels.indexer.shared.triton_dots import (
    configs_of,
    declines_query,
    load_keys,
    load_token,
    scores_of,
)
from c128_inductor.kernels.indexer.topk.inputs import Inputs
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.recording import passes
from c128_inductor.kernels.runtime.triton_host import ASSERTING, Config, launch

# 256 MiB. The host does not know the sequences' lengths, so a token's row of the scratch has room
# for all the batch's entries.
SCRATCH_RANKS = 1 << 26

_TOKENS = 32  # that are scored against a block of keys while it is loaded
_PROGRAMS = 16  # on each multiprocessor, to even out the work: later tokens see more entries
_SELECT_CONFIGS = [{"BLOCK": 2048, "num_warps": 8}]
_COUNTS = ["table", "sequences", "entry_rows", "k", "start", "columns"]
_BLOCK_SIZES = (1, 2, 4, 8, 16)  # which divide every config's KEYS

_COUNTED = tl.constexpr(512)  # candidates that `_seen_slots` takes at a time
_PAGE_ROWS = tl.constexpr(PAGE_ROWS)
_HIGHEST = tl.constexpr(torch.finfo(torch.float32).max)
_NO_RANK = tl.constexpr(torch.iinfo(torch.int32).min)  # below that of any score
_TOP_RANK = tl.constexpr(torch.iinfo(torch.int32).max)  # above that of any score


def declines(inputs: Inputs) -> str | None:
    if inputs.picks_blocks and inputs.block_size not in _BLOCK_SIZES:
        return f"it picks blocks of 1, 2, 4, 8 or 16 entries, not {inputs.block_size}"
    return declines_query(inputs.q)


def forward(inputs: Inputs, *, indices: Tensor) -> None:
    inputs = inputs.rounded()
    q, table, entry_rows = inputs.q, inputs.table, inputs.entry_rows
    tokens, sequences = q.shape[0], table.shape[0]
    candidates = None if inputs.candidates is None else dense(dense_int32(inputs.candidates))
    block_size, columns = inputs.block_size or 0, entry_rows
    if candidates is not None:
        columns = candidates.shape[1] * block_size
    elif block_size:
        columns = (entry_rows + block_size - 1) // block_size
    fitting = SCRATCH_RANKS // torch.sym_max(1, columns)
    step: Any = torch.sym_max(1, torch.sym_min(tokens, fitting))
    # `[step, columns]`. The spare two keep tracing from assuming that it has more than one item.
    ranks = indices.new_empty(step * columns + 2)
    tensors = [x if x is None else dense(x) for x in (q, inputs.keys, inputs.weights, inputs.pages)]
    # The rows of a pass may start and end inside a tile.
    tiles = tile_count(step, sequences, _TOKENS) + 1
    splits = triton.cdiv(_PROGRAMS * properties_of(q.device).multiprocessors, tiles)

    def scoring_grid(config: Config) -> tuple[int, int]:
        return tiles, torch.sym_min(splits, triton.cdiv(entry_rows, config["KEYS"]))

    for start, stop, size in passes(tokens, step):
        shared = (
            ranks,
            table,
            sequences,
            entry_rows,
            inputs.k,
            start,
            columns,
            inputs.ratio,
            block_size,
        )
        configs = configs_of(q, 128, 4)
        if candidates is None:
            launch(_rank, scoring_grid, configs, q.device, *tensors, stop, *shared, _TOKENS)
        else:
            launch(_rank_candidates, [size], configs, q.device, *tensors, candidates, *shared)
        launch(
            _select, [size], _SELECT_CONFIGS, q.device, indices, candidates, *shared, **ASSERTING
        )


@triton.jit
def _rank_of(score: tl.tensor) -> tl.tensor:
    """NaN ties with the lowest finite score, as do -inf, and -0 with 0."""
    score = tl.where(score > -_HIGHEST, tl.minimum(score, _HIGHEST), -_HIGHEST)
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=[*_COUNTS, "stop"])
def _rank(
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    stop: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    entry_rows: tl.tensor,
    k: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Program (tile, split) serves some tokens of one sequence, and every `splits`-th KEYS keys.

    BLOCK_SIZE is 0 unless blocks are picked.
    """
    tile = start // TOKENS + tl.program_id(0)
    sequence, first_index, _ = find_tile(table, sequences, stop, tile, QUERY_ROW, TOKENS)
    row_0, position = cell(table, sequence, QUERY_ROW), cell(table, sequence, POSITION)
    first_to_choose = (
        (k.to(tl.int64) * (BLOCK_SIZE if BLOCK_SIZE else 1) + 1) * RATIO - 1 - position
    )
    begin = tl.maximum(tl.maximum(first_index, start - row_0), first_to_choose)
    end = tl.minimum(tl.minimum(first_index + TOKENS, stop - row_0), cell(table, sequence, LENGTH))
    count = tl.where(begin < end, visible(table, sequence, end - 1, entry_rows, RATIO), 0)

    for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        entry = first + tl.arange(0, KEYS)
        key_rows = cell(table, sequence, ENTRY_ROW) + entry
        key_rows = _stored_rows(pages, key_rows, entry < count)
        key = load_keys(keys, key_rows, entry < count, CHANNELS, D).to(q.dtype.element_ty)
        for row in range(row_0 + begin, row_0 + end):
            query, weight = load_token(q, weights, row, True, HEADS, CHANNELS, H, D)
            rank = _rank_of(scores_of(key, query, weight, HEADS))
            if BLOCK_SIZE:
                last = (position + row - row_0 + 1) // RATIO - 1
                rank = tl.where(entry < last, rank, tl.where(entry == last, _TOP_RANK, _NO_RANK))
                best = tl.max(tl.reshape(rank, [KEYS // BLOCK_SIZE, BLOCK_SIZE]), 1)
                block = first // BLOCK_SIZE + tl.arange(0, KEYS // BLOCK_SIZE)
                tl.store(ranks + (row - start) * columns + block, best, block * BLOCK_SIZE < count)
            else:
                tl.store(ranks + (row - start) * columns + entry, rank, entry < count)


@triton.jit(do_not_specialize=_COUNTS)
def _rank_candidates(
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    pages: tl.tensor,
    candidates: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    entry_rows: tl.tensor,
    k: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program serves one token, and gathers its keys."""
    row = start + tl.program_id(0).to(tl.int64)
    first_entry, count = entries_of(table, sequences, row, entry_rows, RATIO)
    candidates += row * (columns // BLOCK_SIZE)
    slots = _seen_slots(candidates, columns, count, BLOCK_SIZE)
    query, weight = load_token(q, weights, row, slots > k, HEADS, CHANNELS, H, D)
    for first in range(0, tl.where(slots > k, slots, 0), KEYS):
        slot = first + tl.arange(0, KEYS)
        entry = _entry_of(candidates, slot, slot < slots, BLOCK_SIZE)
        seen = (entry >= 0) & (entry < count)
        key_rows = _stored_rows(pages, first_entry + entry, seen)
        key = load_keys(keys, key_rows, seen, CHANNELS, D).to(q.dtype.element_ty)
        rank = _rank_of(scores_of(key, query, weight, HEADS))
        tl.store(ranks + (row - start) * columns + slot, rank, slot < slots)


@triton.jit
def _stored_rows(pages: tl.tensor, rows: tl.tensor, seen: tl.tensor) -> tl.tensor:
    if pages is not None:
        page = tl.load(pages + rows // _PAGE_ROWS, seen, 0)
        rows = page.to(tl.int64) * _PAGE_ROWS + rows % _PAGE_ROWS
    return rows


@triton.jit
def _seen_slots(
    candidates: tl.tensor, columns: tl.tensor, count: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """How many entries of a token's candidates lie among the `count` that it sees."""
    blocks, total = columns // BLOCK_SIZE, tl.full([], 0, tl.int32)
    for first in range(0, blocks, _COUNTED):
        column = first + tl.arange(0, _COUNTED)
        block = tl.load(candidates + column, column < blocks, -1).to(tl.int64)
        seen = tl.minimum(tl.maximum(count - block * BLOCK_SIZE, 0), BLOCK_SIZE)
        total += tl.sum(tl.where(block >= 0, seen, 0).to(tl.int32))
    return total


@triton.jit
def _entry_of(
    candidates: tl.tensor, column: tl.tensor, wanted: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tl.tensor:
    """The number that some columns of the scratch stand for."""
    if candidates is not None:
        block = tl.load(candidates + column // BLOCK_SIZE, wanted, -1)
        column = block * BLOCK_SIZE + column % BLOCK_SIZE
    return column


@triton.jit
def _threshold(
    ranks: tl.tensor, count: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A rank, and how many ties with it may join the ranks above it to make k.

    Each round quarters an interval that holds the k-th rank, until exactly k ranks are at or
    above the interval's start.
    """
    threshold, quarter = tl.full([], _NO_RANK, tl.int64), tl.full([], 1 << 30, tl.int64)
    above_start, above_end = count, 0
    while (above_start > k) & (quarter > 0):
        pivots = (threshold + quarter * tl.arange(0, 4)).to(tl.int32)
        counts = tl.zeros([4], tl.int32)
        for first in range(0, count, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            rank = tl.load(ranks + entry, entry < count, _NO_RANK)
            counts += tl.sum((rank[None, :] >= pivots[:, None]).to(tl.int32), 1)
        threshold = tl.max(tl.where(counts >= k, pivots, _NO_RANK)).to(tl.int64)
        above_start = tl.minimum(above_start, tl.min(tl.where(counts >= k, counts, count)))
        above_end = tl.max(tl.where(counts < k, counts, above_end))
        quarter //= 4
    return threshold.to(tl.int32), k - above_end


@triton.jit(do_not_specialize=_COUNTS)
def _select(
    indices: tl.tensor,
    candidates: tl.tensor,
    ranks: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    entry_rows: tl.tensor,
    k: tl.tensor,
    start: tl.tensor,
    columns: tl.tensor,
    RATIO: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    check_entry_rows(table, sequences, entry_rows, RATIO)
    row = start + tl.program_id(0).to(tl.int64)
    _, count = entries_of(table, sequences, row, entry_rows, RATIO)
    indices, ranks = indices + row * k, ranks + (row - start) * columns
    if candidates is not None:
        candidates += row * (columns // BLOCK_SIZE)
        count = _seen_slots(candidates, columns, count, BLOCK_SIZE)
    elif BLOCK_SIZE:
        count = tl.cdiv(count, BLOCK_SIZE)
    if count <= k:
        for first in range(0, k, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            number = _entry_of(candidates, entry, entry < count, BLOCK_SIZE)
            tl.store(indices + entry, tl.where(entry < count, number, -1), entry < k)
        return

    threshold, ties_left = _threshold(ranks, count, k, BLOCK)
    for first in range(0, count, BLOCK):
        entry = first + tl.arange(0, BLOCK)
        rank = tl.load(ranks + entry, entry < count, _NO_RANK)
        tied = (rank == threshold).to(tl.int32)
        is_chosen = (rank > threshold) | ((rank == threshold) & (tl.cumsum(tied, 0) <= ties_left))
        chosen = is_chosen.to(tl.int32)
        number = _entry_of(candidates, entry, is_chosen, BLOCK_SIZE)
        tl.store(indices + tl.cumsum(chosen, 0) - 1, number, is_chosen)
        indices += tl.sum(chosen)
        ties_left -= tl.sum(tied)
