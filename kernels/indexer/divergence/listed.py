"""The loss over every visible entry, by the kernels of the loss over listed ones.

Each token lists all the entries, and those kernels skip the ones that it does not see. The tokens
are taken a block at a time, and the backward scores them again, so the memory is bounded.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.common.formulas import blocks
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.table import Sequences, table_of
from c128_inductor.kernels.indexer.divergence.inputs import Inputs
from c128_inductor.kernels.indexer.divergence.torch import divergence, divergence_gradient
from c128_inductor.kernels.indexer.scores.inputs import Inputs as ScoresInputs
from c128_inductor.kernels.indexer.target.inputs import Attended
from c128_inductor.kernels.indexer.target.inputs import Inputs as TargetInputs

_PER_TOKEN = ("index_q", "weights", "q", "lse", "cos", "sin")


@dataclass(frozen=True)
class Backend:
    """It has the functions of a backend, given that backend's modules of the two ops."""

    scores: ModuleType
    target: ModuleType

    def declines(self, inputs: Inputs) -> str | None:
        of_scores, of_target = records_of(inputs)
        return self.scores.declines(of_scores) or self.target.declines(of_target)

    def forward(self, inputs: Inputs, *, loss: Tensor) -> None:
        for rows, of_scores, of_target in _blocks(inputs):
            loss[rows] = divergence(*self._logits(of_scores, of_target))

    def backward(
        self,
        inputs: Inputs,
        *,
        grad_loss: Tensor,
        grad_index_q: Tensor,
        grad_index_keys: Tensor,
        grad_weights: Tensor,
    ) -> None:
        key_sum = torch.zeros_like(grad_index_keys, dtype=torch.float32)
        key_terms = torch.empty_like(key_sum)
        for rows, of_scores, of_target in _blocks(inputs):
            grad_scores = divergence_gradient(*self._logits(of_scores, of_target), grad_loss[rows])
            self.scores.backward(
                of_scores,
                grad_scores=grad_scores,
                grad_q=grad_index_q[rows],
                grad_keys=key_terms,
                grad_weights=grad_weights[rows],
            )
            key_sum += key_terms
        grad_index_keys.copy_(key_sum)

    def _logits(self, of_scores: ScoresInputs, of_target: TargetInputs) -> tuple[Tensor, Tensor]:
        lists = of_scores.indices
        target, scores = (lists.new_empty(lists.shape, dtype=torch.float32) for _ in range(2))
        self.target.forward(of_target, target=target)
        self.scores.forward(of_scores, scores=scores)
        return target, scores


def records_of(inputs: Inputs, indices: Tensor | None = None) -> tuple[ScoresInputs, TargetInputs]:
    """The inputs of the two ops. Neither `declines` nor `library` needs their `indices`."""
    attended = {field.name: getattr(inputs, field.name) for field in fields(Attended)}
    listed: dict[str, Any] = {"indices": indices, "table": inputs.table, "ratio": inputs.ratio}
    scored = ScoresInputs(
        q=inputs.index_q, keys=inputs.index_keys, weights=inputs.weights, **listed
    )
    return scored, TargetInputs(**attended | listed)


def _blocks(inputs: Inputs) -> Iterator[tuple[slice, ScoresInputs, TargetInputs]]:
    inputs = replace(inputs, index_keys=dense(inputs.index_keys), entries=dense(inputs.entries))
    # The host knows no sequence's length. The kernels check the row counts only if there is a slot.
    slots, device = max(1, min(len(inputs.index_keys), len(inputs.entries))), inputs.q.device
    every = torch.arange(slots, dtype=torch.int32, device=device)
    per_token = {name: x for name in _PER_TOKEN if (x := getattr(inputs, name)) is not None}
    for rows in blocks(len(inputs.q), 2 * slots, device):
        cut = {name: x[rows] for name, x in per_token.items()}
        block = replace(inputs, **cut, table=_table_within(inputs.table, rows))
        yield rows, *records_of(block, every.repeat(len(block.q), 1))


def _table_within(table: Tensor, rows: slice) -> Tensor:
    """The table of a batch that has only these query rows."""
    whole = Sequences(*table.unbind(1))
    skipped = (rows.start - whole.query_row).clamp(min=0).minimum(whole.length)
    start, stop = (
        x.clamp(rows.start, rows.stop) for x in (whole.query_row, whole.query_row + whole.length)
    )
    position, key_row = whole.position + skipped, whole.key_row + skipped
    return table_of(Sequences(start - rows.start, stop - start, position, key_row, whole.entry_row))
