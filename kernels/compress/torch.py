"""The compressor in plain PyTorch.

kv, score   [M, D]   one dtype; addressed by the table's `key_row`
ape         [R, D]   their dtype, or fp32
entries     [E, D]   fp32, bf16 or fp16, whatever the inputs are; fp64 only from fp64

A sequence writes entry `i`, for `position // R <= i < (position + length) // R`, at
`entry_row + i`. Every other row is zero. A gradient has the dtype of its tensor.

The formulas are traced into Inductor's graphs, so they avoid `[:, None]`: torch 2.11 cannot lower
that slice of an unbacked size.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from c128_inductor.kernels.formulas import add_rows, blocks, widen
from c128_inductor.kernels.table import owners, require_entry_rows

_LOG2_E = math.log2(math.e)


def declines(kv: Tensor, score: Tensor, ape: Tensor, table: Tensor) -> str | None:
    return None


def groups(table: Tensor, ratio: int, block: slice) -> tuple[Tensor, Tensor]:
    """For a block of n entry rows: the rows of kv in each group [n, R], and if it exists [n]."""
    rows = torch.arange(block.start, block.stop, device=table.device)
    sequence = owners(table, "entry_row", rows)
    start = (rows - sequence.entry_row) * ratio - sequence.position
    exists = (start > -ratio) & (start + ratio <= sequence.length)
    members = (sequence.key_row + start)[..., None] + torch.arange(ratio, device=table.device)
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


def forward(kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, *, entries: Tensor) -> None:
    require_entry_rows(table, len(ape), len(entries))
    entries.zero_()
    for block in _blocks(entries, kv, ape):
        entries[block] = formula(kv, score, ape, *groups(table, len(ape), block))


def backward(
    grad_entries: Tensor,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    table: Tensor,
    *,
    grad_kv: Tensor,
    grad_score: Tensor,
    grad_ape: Tensor,
) -> None:
    grad_kv.zero_()
    grad_score.zero_()
    ape_sum = widen(torch.zeros_like(ape))
    for block in _blocks(grad_entries, kv, ape):
        members, exists = groups(table, len(ape), block)
        of_kv, of_score = gradient_formula(grad_entries[block], kv, score, ape, members, exists)
        # Adding, where copying would do, lets the groups that do not exist all point at row 0.
        add_rows(grad_kv, members, of_kv)
        add_rows(grad_score, members, of_score)
        ape_sum += of_score.sum(0)
    grad_ape.copy_(ape_sum)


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
