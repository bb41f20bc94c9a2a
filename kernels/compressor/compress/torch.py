"""The compressor in plain PyTorch.

kv, score   [M, D]   one dtype; addressed by the table's `key_row`
ape         [R, D]   their dtype, or fp32
entries     [E, D]   fp32, bf16 or fp16, whatever the inputs are; fp64 only from fp64

A sequence writes entry `i`, for `position // R <= i < (position + length) // R`, at
`entry_row + i`. Every other row is zero. A gradient has the dtype of its tensor.

With `overlap` the inputs are 2D wide. Entry `i` pools the first D channels of group `i - 1`, if
there is one, and the last D of group `i`.

The formulas are traced into Inductor's graphs, so they avoid `[:, None]`: torch 2.11 cannot lower
that slice of an unbacked size. Nor do they merge such a size with another, since Inductor then
guards on it, and can generate wrong code.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from c128_inductor.kernels.common.formulas import add_rows, blocks, widen
from c128_inductor.kernels.common.table import owners, require_entry_rows

_LOG2_E = math.log2(math.e)


def declines(kv: Tensor, *inputs: object) -> str | None:
    return None


def groups(table: Tensor, ratio: int, overlap: bool, block: slice) -> tuple[Tensor, Tensor]:
    """For a block of n entry rows: the S input rows that each pools, and if those are present.

    Both are [n, S], and an absent row is 0. An entry exists if its last row is present.
    """
    rows = torch.arange(block.start, block.stop, device=table.device)
    sequence = owners(table, "entry_row", rows)
    start = (rows - sequence.entry_row) * ratio - sequence.position
    exists = (start > -ratio) & (start + ratio <= sequence.length)
    steps = torch.arange(-ratio * overlap, ratio, device=table.device)
    present = exists[..., None] & ((rows > sequence.entry_row)[..., None] | (steps >= 0))
    return ((sequence.key_row + start)[..., None] + steps).where(present, 0), present


def halves_of(members: Tensor, ratio: int) -> Tensor:
    """[S]: the D channels that each member gives are the first (0) or the second (1) of its row."""
    return torch.arange(members.shape[1], device=members.device) // ratio


def unfold(ape: Tensor, overlap: bool) -> Tensor:
    """[S, D]: a row for each member."""
    return torch.cat(ape.chunk(2, dim=1)) if overlap else ape


def fold(grad_ape: Tensor, overlap: bool) -> Tensor:
    return torch.cat(grad_ape.chunk(2), dim=1) if overlap else grad_ape


def spans(
    kv: Tensor, score: Tensor, ape: Tensor, members: Tensor, present: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The members' values and logits [n, S, D], and `present`: what the formulas take."""
    if members.shape[1] == ape.shape[0]:
        return kv[members], widen(score[members]) + ape, present
    halves = halves_of(members, ape.shape[0])
    values, scores = (
        x.unflatten(1, (2, -1))[members, halves].where(present[..., None], absent)
        for x, absent in ((kv, 0), (score, -torch.inf))
    )
    return values, widen(scores) + unfold(ape, True), present


def formula(values: Tensor, logits: Tensor, present: Tensor) -> Tensor:
    terms, total = _softmax(logits)
    return ((terms * values).sum(1) / total).where(present.select(1, -1)[..., None], 0)


def gradient_formula(
    grad: Tensor, values: Tensor, logits: Tensor, present: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the values and the logits."""
    terms, total = _softmax(logits)
    grad_values = terms * (grad / total).unsqueeze(1)
    grad_logits = grad_values * (values - ((terms * values).sum(1) / total).unsqueeze(1))
    return grad_values.where(present[..., None], 0), grad_logits.where(present[..., None], 0)


def forward(
    kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool, *, entries: Tensor
) -> None:
    require_entry_rows(table, len(ape), len(entries))
    entries.zero_()
    for block in _blocks(entries, kv, ape):
        entries[block] = formula(*spans(kv, score, ape, *groups(table, len(ape), overlap, block)))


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
    parts, channels = 1 + overlap, grad_entries.shape[1]
    kv_sum, score_sum = (x.new_zeros(len(x) * parts, channels) for x in (kv, score))
    ape_sum = torch.zeros_like(widen(unfold(ape, overlap)))
    for block in _blocks(grad_entries, kv, ape):
        members, present = groups(table, len(ape), overlap, block)
        inputs = spans(kv, score, ape, members, present)
        of_kv, of_score = gradient_formula(grad_entries[block], *inputs)
        # Adding, where copying would do, lets the absent members all point at row 0.
        places = members * parts + halves_of(members, len(ape))
        add_rows(kv_sum, places, of_kv)
        add_rows(score_sum, places, of_score)
        ape_sum += of_score.sum(0)
    grad_kv.copy_(kv_sum.view(kv.shape))
    grad_score.copy_(score_sum.view(kv.shape))
    grad_ape.copy_(fold(ape_sum, overlap))


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Numerators [n, S, D] and denominators [n, D]. Where all logits are -inf they are 0 and 1.

    Inductor would store the result of `exp` or `softmax` for a second use, but repeats `exp2`.
    """
    peak = logits.amax(1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    terms = ((logits - peak) * _LOG2_E).exp2()
    total = terms.sum(1)
    return terms, total.masked_fill(total == 0, 1)


def _blocks(entries: Tensor, kv: Tensor, ape: Tensor) -> Iterator[slice]:
    return blocks(len(entries) if len(kv) else 0, ape.numel(), kv.device)
