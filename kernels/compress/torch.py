"""The compressor in plain PyTorch.

kv, score   [M, D]   one dtype; addressed by the table's `key_row`
ape         [R, D]   their dtype, or fp32
entries     [E, D]   fp32, bf16 or fp16, whatever the inputs are; fp64 only from fp64

A sequence writes entry `i`, for `position // R <= i < (position + length) // R`, at
`entry_row + i`. Every other row is zero. A gradient has the dtype of its tensor.

With `overlap` the inputs are 2D wide. Entry `i` pools the first D channels of group `i - 1`, if
there is one, and the last D of group `i`.

The formulas are traced into Inductor's graphs, so they avoid `[:, None]`: torch 2.11 cannot lower
that slice of an unbacked size.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.formulas import add_rows, blocks, widen
from c128_inductor.kernels.table import owners, require_entry_rows

_LOG2_E = math.log2(math.e)


def declines(kv: Tensor, *inputs: object) -> str | None:
    return None


def unfold(kv: Tensor, score: Tensor, ape: Tensor, overlap: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Make overlap a plain pooling of 2R rows. Each half of a row becomes a row of its own, after
    one that has no weight."""
    if not overlap:
        return kv, score, ape
    kv, score = (
        F.pad(x.unflatten(1, (2, -1)).flatten(0, 1), (0, 0, 1, 0), value=blank)
        for x, blank in ((kv, 0), (score, -torch.inf))
    )
    return kv, score, torch.cat(ape.chunk(2, dim=1))


def fold(kv: Tensor, score: Tensor, ape: Tensor, overlap: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Undo `unfold`, for the gradients."""
    if not overlap:
        return kv, score, ape
    rows = kv.shape[0] // 2
    kv, score = (x.narrow(0, 1, 2 * rows).reshape(rows, 2 * x.shape[1]) for x in (kv, score))
    return kv, score, torch.cat(ape.chunk(2), dim=1)


def groups(table: Tensor, ratio: int, overlap: bool, block: slice) -> tuple[Tensor, Tensor]:
    """For a block of n entry rows: the unfolded rows that each pools, and if it exists [n]."""
    rows = torch.arange(block.start, block.stop, device=table.device)
    sequence = owners(table, "entry_row", rows)
    start = (rows - sequence.entry_row) * ratio - sequence.position
    exists = (start > -ratio) & (start + ratio <= sequence.length)
    members = (sequence.key_row + start)[..., None] + torch.arange(ratio, device=table.device)
    if overlap:
        earlier = (2 * (members - ratio) + 1).where((rows > sequence.entry_row)[..., None], 0)
        members = torch.cat([earlier, 2 * members + 2], dim=1)
    return members.where(exists[..., None], 0), exists


def formula(kv: Tensor, score: Tensor, ape: Tensor, members: Tensor, exists: Tensor) -> Tensor:
    terms, total = _softmax(score, ape, members)
    pooled = (terms * kv[members]).sum(1) / total
    return pooled.where(exists[..., None], 0)


def gradient_formula(
    grad: Tensor, kv: Tensor, score: Tensor, ape: Tensor, members: Tensor, exists: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `kv[members]` and `score[members]`."""
    (terms, total), values = _softmax(score, ape, members), kv[members]
    grad_values = terms * (grad / total).unsqueeze(1)
    grad_logits = grad_values * (values - ((terms * values).sum(1) / total).unsqueeze(1))
    exists = exists[..., None, None]
    return grad_values.where(exists, 0), grad_logits.where(exists, 0)


def forward(
    kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool, *, entries: Tensor
) -> None:
    require_entry_rows(table, len(ape), len(entries))
    entries.zero_()
    inputs = unfold(kv, score, ape, overlap)
    for block in _blocks(entries, kv, ape):
        entries[block] = formula(*inputs, *groups(table, len(ape), overlap, block))


def backward(
    grad_entries: Tensor,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    table: Tensor,
    overlap: bool,
    *,
    grad_kv: Tensor,
    grad_score: Tensor,
    grad_ape: Tensor,
) -> None:
    inputs = unfold(kv, score, ape, overlap)
    kv_sum, score_sum, ape_sum = (x.new_zeros(x.shape) for x in (*inputs[:2], widen(inputs[2])))
    for block in _blocks(grad_entries, kv, ape):
        members, exists = groups(table, len(ape), overlap, block)
        of_kv, of_score = gradient_formula(grad_entries[block], *inputs, members, exists)
        # Adding, where copying would do, lets the groups that do not exist all point at row 0.
        add_rows(kv_sum, members, of_kv)
        add_rows(score_sum, members, of_score)
        ape_sum += of_score.sum(0)
    totals = fold(kv_sum, score_sum, ape_sum, overlap)
    for grad, total in zip((grad_kv, grad_score, grad_ape), totals, strict=True):
        grad.copy_(total)


def _softmax(score: Tensor, ape: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Numerators [n, R, D] and denominators [n, D]. Where all logits are -inf they are 0 and 1.

    Inductor would store the result of `exp` or `softmax` for a second use, but repeats `exp2`.
    """
    logits = widen(score[members]) + ape
    peak = logits.amax(1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    terms = ((logits - peak) * _LOG2_E).exp2()
    total = terms.sum(1)
    return terms, total.masked_fill(total == 0, 1)


def _blocks(entries: Tensor, kv: Tensor, ape: Tensor) -> Iterator[slice]:
    return blocks(len(entries) if len(kv) else 0, ape.numel(), kv.device)
