"""The scores of listed entries in Triton. A program serves one token, and gathers its keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.common.formulas import add_rows, blocks
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.triton_entries import check_entry_rows, entries_of, listed
from c128_inductor.kernels.indexer.scores.inputs import Inputs
from c128_inductor.kernels.indexer.shared.triton_dots import (
    configs_of,
    declines_query,
    dots_of,
    load_keys,
    load_token,
    scores_of,
)
from c128_inductor.kernels.runtime.triton_host import ASSERTING, launch

_COUNTS = ["indices", "slots", "table", "sequences", "entry_rows"]


def declines(inputs: Inputs) -> str | None:
    return declines_query(inputs.q)


def forward(inputs: Inputs, *, scores: Tensor) -> None:
    q, arguments = inputs.q, (*_arguments(inputs), scores, inputs.ratio)
    launch(_forward, [q.shape[0]], configs_of(q, 64, 4), q.device, *arguments, **ASSERTING)


def backward(
    inputs: Inputs, *, grad_scores: Tensor, grad_q: Tensor, grad_keys: Tensor, grad_weights: Tensor
) -> None:
    """Tokens add to the keys' gradient atomically. Where the order must be fixed, each writes its
    terms instead, and PyTorch sorts and adds those of a block of tokens."""
    q, keys, indices = inputs.q, inputs.keys, inputs.indices
    given = dense(grad_scores), *_arguments(inputs)
    key_sum = keys.new_zeros(keys.shape, dtype=torch.float32)

    def run(block: slice, key_terms: Tensor, key_rows: Tensor | None) -> None:
        grid = [block.stop - block.start]
        results = grad_q, grad_weights, key_terms, key_rows, block.start
        launch(_backward, grid, configs_of(q, 64, 8), q.device, *given, *results, inputs.ratio)

    if key_sum.numel() and torch.are_deterministic_algorithms_enabled():
        for block in blocks(len(q), indices.shape[1] * keys.shape[1], q.device):
            key_rows = indices.new_empty(indices[block].shape, dtype=torch.int64)
            key_terms = key_sum.new_empty(*key_rows.shape, keys.shape[1])
            run(block, key_terms, key_rows)
            add_rows(key_sum, key_rows, key_terms)
    else:
        run(slice(0, len(q)), key_sum, None)
    grad_keys.copy_(key_sum)


def _arguments(inputs: Inputs) -> tuple[object, ...]:
    """Those that both kernels take."""
    tensors = map(dense, (inputs.q, inputs.keys, inputs.weights, inputs.indices))
    table = inputs.table
    return *tensors, inputs.indices.shape[1], table, table.shape[0], inputs.keys.shape[0]


@triton.jit(do_not_specialize=_COUNTS)
def _forward(
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    entry_rows: tl.tensor,
    scores: tl.tensor,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    check_entry_rows(table, sequences, entry_rows, RATIO)
    row = tl.program_id(0).to(tl.int64)
    first_entry, count = entries_of(table, sequences, row, entry_rows, RATIO)
    query, weight = load_token(q, weights, row, count > 0, HEADS, CHANNELS, H, D)
    for first in range(0, slots, KEYS):
        slot = first + tl.arange(0, KEYS)
        key_rows, seen = listed(indices + row * slots, slot, slots, first_entry, count)
        score = scores_of(load_keys(keys, key_rows, seen, CHANNELS, D), query, weight, HEADS)
        tl.store(scores + row * slots + slot, tl.where(seen, score, float("-inf")), slot < slots)


@triton.jit(do_not_specialize=[*_COUNTS, "start"])
def _backward(
    grad_scores: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    entry_rows: tl.tensor,
    grad_q: tl.tensor,
    grad_weights: tl.tensor,
    key_terms: tl.tensor,
    term_rows: tl.tensor,
    start: tl.tensor,
    RATIO: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Serves the rows from `start` on. Without `term_rows`, it sums into `key_terms` atomically.

    A dot product's gradient is the score's gradient times the head's weight, which would underflow
    in fp16. So each matrix product takes one of the two factors, and the other scales its result.
    """
    row = start + tl.program_id(0).to(tl.int64)
    first_entry, count = entries_of(table, sequences, row, entry_rows, RATIO)
    query, weight = load_token(q, weights, row, count > 0, HEADS, CHANNELS, H, D)
    head, channel = tl.arange(0, H), tl.arange(0, D)
    of_query, of_weights = tl.zeros([H, D], tl.float32), tl.zeros([KEYS, H], tl.float32)
    for first in range(0, slots, KEYS):
        slot = first + tl.arange(0, KEYS)
        key_rows, seen = listed(indices + row * slots, slot, slots, first_entry, count)
        key = load_keys(keys, key_rows, seen, CHANNELS, D)
        grad = tl.load(grad_scores + row * slots + slot, seen, 0)[:, None]
        dots = dots_of(key, query)
        active = seen[:, None] & ~(dots <= 0)  # unlike `dots > 0`, this keeps a NaN
        of_weights += tl.where(active, grad * dots, 0)
        by_grad = tl.where(active, grad, 0).to(key.dtype)
        of_query = tl.dot(tl.trans(by_grad), key, of_query, input_precision="ieee")
        by_weight = tl.where(active, weight, 0).to(key.dtype)
        of_keys = tl.dot(by_weight, query, input_precision="ieee") * grad

        if term_rows is None:
            sums = key_terms + key_rows[:, None] * CHANNELS + channel
            tl.atomic_add(sums, of_keys, seen[:, None] & (channel < CHANNELS), sem="relaxed")
        else:
            # Unseen slots add zeros. They are spread over the rows, because PyTorch adds the terms
            # of one row in series.
            term = (row - start) * slots + slot
            tl.store(term_rows + term, tl.where(seen, key_rows, term % entry_rows), slot < slots)
            terms = key_terms + term[:, None] * CHANNELS + channel
            inside = (slot < slots)[:, None] & (channel < CHANNELS)
            tl.store(terms, tl.where(seen[:, None], of_keys, 0), inside)

    tl.store(grad_weights + row * HEADS + head, tl.sum(of_weights, 0), head < HEADS)
    offsets = (row * HEADS + head[:, None]) * CHANNELS + channel
    inside = (head < HEADS)[:, None] & (channel < CHANNELS)
    tl.store(grad_q + offsets, of_query * tl.trans(weight), inside)
