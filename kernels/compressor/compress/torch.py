"""The compressor in plain PyTorch.

The formulas are traced into Inductor's graphs, so they avoid `[:, None]`: torch 2.11 cannot lower
that slice of an unbacked size. Nor do they merge such a size with another, since Inductor then
guards on it, and can generate wrong code.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import add_rows, blocks, widen
from c128_inductor.kernels.common.table import owners, require_entry_rows
from c128_inductor.kernels.compressor.compress.inputs import Inputs
from c128_inductor.kernels.compressor.shared.torch_pooling import pool, pool_gradients


def declines(inputs: Inputs) -> str | None:
    return None


def groups(inputs: Inputs, entry_rows: int) -> tuple[Tensor, Tensor]:
    """For each of n entry rows: the S input rows that each pools, and if those are present.

    Both are [n, S], and an absent row is 0. An entry exists if its last row is present.
    """
    table, ratio = inputs.table, inputs.ape.shape[0]
    rows = torch.arange(entry_rows, device=table.device)
    sequence = owners(table, "entry_row", rows)
    start = (rows - sequence.entry_row) * ratio - sequence.position
    exists = (start > -ratio) & (start + ratio <= sequence.length)
    steps = torch.arange(-ratio * inputs.overlap, ratio, device=table.device)
    present = exists[..., None] & ((rows > sequence.entry_row)[..., None] | (steps >= 0))
    return ((sequence.key_row + start)[..., None] + steps).where(present, 0), present


def halves_of(members: Tensor, ratio: int) -> Tensor:
    """[S]: which half of its row each member contributes, the first (0) or the second (1)."""
    return torch.arange(members.shape[1], device=members.device) // ratio


def unfold(ape: Tensor, overlap: bool) -> Tensor:
    """`ape` as [S, D], with a row for each member."""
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


def formula(inputs: Inputs, *, rows: int) -> Tensor:
    kv, score = (F.pad(x, (0, 0, 0, 1)) for x in (inputs.kv, inputs.score))  # so row 0 exists
    span = spans(kv, score, inputs.ape, *groups(inputs, rows))
    return pool(*span).to(inputs.entries_dtype)


def forward(inputs: Inputs, *, entries: Tensor) -> None:
    kv, score, ape = inputs.kv, inputs.score, inputs.ape
    require_entry_rows(inputs.table, len(ape), len(entries))
    entries.zero_()
    for block, members, present in _blocks(inputs, len(entries)):
        entries[block] = pool(*spans(kv, score, ape, members, present))


def backward(
    inputs: Inputs, *, grad_entries: Tensor, grad_kv: Tensor, grad_score: Tensor, grad_ape: Tensor
) -> None:
    kv, score, ape = inputs.kv, inputs.score, inputs.ape
    overlap = inputs.overlap
    parts, channels = 1 + overlap, grad_entries.shape[1]
    kv_sum, score_sum = (x.new_zeros(len(x) * parts, channels) for x in (kv, score))
    ape_sum = torch.zeros_like(widen(unfold(ape, overlap)))
    for block, members, present in _blocks(inputs, len(grad_entries)):
        span = spans(kv, score, ape, members, present)
        of_kv, of_score = pool_gradients(grad_entries[block], *span)
        # The absent members all point at row 0, so their zeros are added and not copied.
        targets = members * parts + halves_of(members, len(ape))
        add_rows(kv_sum, targets, of_kv)
        add_rows(score_sum, targets, of_score)
        ape_sum += of_score.sum(0)
    grad_kv.copy_(kv_sum.view(kv.shape))
    grad_score.copy_(score_sum.view(kv.shape))
    grad_ape.copy_(fold(ape_sum, overlap))


def _blocks(inputs: Inputs, entry_rows: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Blocks of the entry rows, each with its part of `groups`."""
    members, present = groups(inputs, entry_rows)
    for block in blocks(entry_rows if len(inputs.kv) else 0, inputs.ape.numel(), inputs.kv.device):
        yield block, members[block], present[block]
