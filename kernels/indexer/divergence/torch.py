"""The indexer's loss over every visible entry, in plain PyTorch.

A block of tokens is scored against one span of the entries. The backward scores it again, so
nothing of size tokens x entries is kept.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from c128_inductor.kernels.attention.shared.torch_softmax import finite
from c128_inductor.kernels.common.formulas import widen
from c128_inductor.kernels.common.table import Tokens, require_entry_rows
from c128_inductor.kernels.common.visible import Visible
from c128_inductor.kernels.indexer.divergence.inputs import Inputs
from c128_inductor.kernels.indexer.scores.torch import gradients_of, scores_of
from c128_inductor.kernels.indexer.target.torch import log_weights_of


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> Tensor:
    block = Block(inputs, *_keys(inputs), slice(0, inputs.q.shape[0]))
    return divergence(block.target, block.scores)


def forward(inputs: Inputs, *, loss: Tensor) -> None:
    for block in _blocks(inputs):
        loss[block.rows] = divergence(block.target, block.scores)


def backward(
    inputs: Inputs,
    *,
    grad_loss: Tensor,
    grad_index_q: Tensor,
    grad_index_keys: Tensor,
    grad_weights: Tensor,
) -> None:
    key_sum = widen(torch.zeros_like(inputs.index_keys))
    for block in _blocks(inputs):
        rows = block.rows
        grad_scores = divergence_gradient(block.target, block.scores, grad_loss[rows])
        grad_dots, grad_weights[rows] = gradients_of(
            block.dots, inputs.weights[rows], block.seen, grad_scores
        )
        grad_index_q[rows] = grad_dots @ finite(block.keys)
        terms = grad_dots.flatten(0, 1).T @ finite(block.query).flatten(0, 1)
        key_sum[block.span][: len(terms)] += terms  # the entries may have fewer spare rows
    grad_index_keys.copy_(key_sum)


def divergence(target: Tensor, scores: Tensor) -> Tensor:
    """The KL divergence between the softmaxes of two sets of logits. A row may be all -inf."""
    log_p, log_q = _log_softmax(target), _log_softmax(scores)
    return (log_p.exp() * (log_p - log_q)).where(target != -torch.inf, 0).sum(1)


def divergence_gradient(target: Tensor, scores: Tensor, grad_loss: Tensor) -> Tensor:
    """That of the scores."""
    return (_log_softmax(scores).exp() - _log_softmax(target).exp()) * grad_loss[:, None]


class Block:
    """Both sets of logits `[n, span]` of some tokens, with -inf for an entry that is not seen."""

    def __init__(
        self, inputs: Inputs, keys: Tensor, entries: Tensor, visible: Visible, rows: slice
    ) -> None:
        self.rows, (self.span, self.seen) = rows, visible[rows].among(keys.shape[0])
        self.query, self.keys = widen(inputs.index_q[rows]), keys[self.span]
        self.dots = self.query @ self.keys.T
        self.scores = scores_of(self.dots, inputs.weights[rows], self.seen)
        target = log_weights_of(inputs, rows, entries[self.span], self.seen)
        self.target = target.to(self.scores.dtype)


def _keys(inputs: Inputs) -> tuple[Tensor, Tensor, Visible]:
    """The index keys and the entries with one row count, and which of them each token sees."""
    keys, entries = inputs.index_keys, inputs.entries
    for name, x in ("index_keys", keys), ("entries", entries):
        require_entry_rows(inputs.table, inputs.ratio, x.shape[0], name)
    rows = torch.sym_min(keys.shape[0], entries.shape[0])
    visible = Visible.entries(Tokens.of(inputs.table, inputs.q.shape[0]), inputs.ratio)
    return widen(keys.narrow(0, 0, rows)), widen(entries.narrow(0, 0, rows)), visible


def _blocks(inputs: Inputs) -> Iterator[Block]:
    keys, entries, visible = _keys(inputs)
    heads = max(inputs.q.shape[1], inputs.index_q.shape[1])
    with torch.autocast(keys.device.type, enabled=False):
        for rows in visible.blocks(len(keys), heads, heads * inputs.q.shape[2]):
            yield Block(inputs, keys, entries, visible, rows)


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.clamp(min=torch.finfo(logits.dtype).min).log_softmax(1)
