"""The indexer's target in Triton. A program serves one token, and gathers its entries.

The products run over slices of the channels, so any size fits in shared memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.attention.shared.flash.logits import LOG2_E, Logits, logits_of
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.triton_entries import check_entry_rows, entries_of, listed
from c128_inductor.kernels.indexer.target.inputs import Inputs
from c128_inductor.kernels.runtime import triton_host
from c128_inductor.kernels.runtime.triton_host import ASSERTING, launch, padded

# By the input's item size. fp32 does not run on the tensor cores, so large blocks gain nothing.
_BLOCKS = {2: {"KEYS": 128, "SLICE": 64}, 4: {"KEYS": 32, "SLICE": 32}}
_MAX_HEADS = 64  # of a block

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


def declines(inputs: Inputs) -> str | None:
    return triton_host.declines_dtype(inputs.q)


def forward(inputs: Inputs, *, target: Tensor) -> None:
    q, cos, indices, table = inputs.q, inputs.cos, inputs.indices, inputs.table
    rows, heads, channels = q.shape
    given = q, inputs.entries, inputs.lse, cos, inputs.sin, indices
    tensors = [None if x is None else dense(x) for x in given]
    counts = indices.shape[1], table, table.shape[0], inputs.entries.shape[0]
    sizes = inputs.ratio, heads, channels, 0 if cos is None else cos.shape[1]
    block = {**_BLOCKS[q.itemsize], "H": min(padded(heads), _MAX_HEADS)}
    config = {**block, "num_warps": 8, "num_stages": 2}
    arguments = *tensors, *counts, Logits.of(inputs), inputs.q_norm_eps, target, *sizes
    launch(_target, [rows], [config], q.device, *arguments, **ASSERTING)


@triton.jit
def _slice(rows: tl.tuple, channel: tl.tensor, STOP: tl.constexpr) -> tl.tensor:
    """Some channels of some rows. `rows` holds their pointers and a mask."""
    return tl.load(rows[0][:, None] + channel, rows[1][:, None] & (channel < STOP), 0)


@triton.jit
def _products(
    keys: tl.tuple,
    heads: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    row: tl.tensor,
    CHANNELS: tl.constexpr,
    PAIRS: tl.constexpr,
    SLICE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each key times each rotated head `[KEYS, H]`, and each head's sum of squares."""
    UNROTATED: tl.constexpr = CHANNELS - 2 * PAIRS
    H: tl.constexpr = heads[0].shape[0]
    dots, squares = tl.zeros([keys[0].shape[0], H], tl.float32), tl.zeros([H, SLICE], tl.float32)
    for first in range(0, UNROTATED, SLICE):
        channel = first + tl.arange(0, SLICE)
        query = _slice(heads, channel, UNROTATED)
        squares += query.to(tl.float32) * query.to(tl.float32)
        dots = tl.dot(
            _slice(keys, channel, UNROTATED), tl.trans(query), dots, input_precision="ieee"
        )
    if PAIRS > 0:
        for first in range(0, PAIRS, SLICE // 2):
            pair, channel = (
                first + tl.arange(0, SLICE // 2),
                UNROTATED + 2 * first + tl.arange(0, SLICE),
            )
            key, wide = (
                _slice(keys, channel, CHANNELS),
                _slice(heads, channel, CHANNELS).to(tl.float32),
            )
            squares += wide * wide
            a, b = tl.split(tl.reshape(wide, [H, SLICE // 2, 2]))
            c = tl.load(cos + row * PAIRS + pair, pair < PAIRS, 0).to(tl.float32)
            s = tl.load(sin + row * PAIRS + pair, pair < PAIRS, 0).to(tl.float32)
            rotated = tl.reshape(tl.join(a * c - b * s, a * s + b * c), [H, SLICE]).to(key.dtype)
            dots = tl.dot(key, tl.trans(rotated), dots, input_precision="ieee")
    return dots, tl.sum(squares, 1)


@triton.jit(do_not_specialize=["indices", "slots", "table", "sequences", "entry_rows"])
def _target(
    q: tl.tensor,
    entries: tl.tensor,
    lse: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    indices: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    entry_rows: tl.tensor,
    logits: Logits,
    q_norm_eps: tl.tensor,
    target: tl.tensor,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAIRS: tl.constexpr,
    H: tl.constexpr,
    KEYS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    check_entry_rows(table, sequences, entry_rows, RATIO)
    row = tl.program_id(0).to(tl.int64)
    first_entry, count = entries_of(table, sequences, row, entry_rows, RATIO)
    for first in range(0, slots, KEYS):
        slot = first + tl.arange(0, KEYS)
        key_rows, seen = listed(indices + row * slots, slot, slots, first_entry, count)
        keys = entries + key_rows * CHANNELS, seen
        row_max, row_sum = tl.full([KEYS], _LOWEST, tl.float32), tl.zeros([KEYS], tl.float32)
        for first_head in range(0, HEADS * tl.max(seen.to(tl.int32)), H):  # none if all are unseen
            head = first_head + tl.arange(0, H)
            heads = q + (row * HEADS + head) * CHANNELS, head < HEADS
            dots, squares = _products(keys, heads, cos, sin, row, CHANNELS, PAIRS, SLICE)
            if q_norm_eps is not None:
                dots *= tl.rsqrt(squares / CHANNELS + q_norm_eps)
            log_sum = tl.load(lse + row * HEADS + head, head < HEADS, 0).to(tl.float32)
            log_weights = logits_of(dots, logits) * (1 / LOG2_E) - log_sum
            log_weights = tl.where(head < HEADS, log_weights, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(log_weights, 1))
            row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(
                tl.exp(log_weights - new_max[:, None]), 1
            )
            row_max = new_max
        result = tl.where(seen, row_max + tl.log(row_sum), float("-inf"))
        tl.store(target + row * slots + slot, result, slot < slots)
