"""The indexer's scores in plain PyTorch: `Σ_h weights[t, h] · relu(q[t, h] · keys[i])`."""

import torch
from torch import Tensor

from c128_inductor.kernels.common.formulas import add_rows, widen
from c128_inductor.kernels.indexer.scores.inputs import Inputs
from c128_inductor.kernels.indexer.shared.torch_listed import Listed, Lists


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> Tensor:
    return _scores(inputs, _lists(inputs).whole())


def forward(inputs: Inputs, *, scores: Tensor) -> None:
    for listed in _lists(inputs).in_blocks(inputs.q.shape[1]):
        scores[listed.block] = _scores(inputs, listed)


def backward(
    inputs: Inputs, *, grad_scores: Tensor, grad_q: Tensor, grad_keys: Tensor, grad_weights: Tensor
) -> None:
    q, weights, lists = inputs.q, inputs.weights, _lists(inputs)
    key_sum = torch.zeros_like(lists.keys)
    for listed in lists.in_blocks(q.shape[1]):
        block, query = listed.block, widen(q[listed.block])
        grad_dots, grad_weights[block] = gradients_of(
            listed.dots(query), weights[block], listed.seen, grad_scores[block]
        )
        grad_q[block] = grad_dots @ listed.keys
        add_rows(key_sum, listed.rows, grad_dots.mT @ query)
    grad_keys.copy_(key_sum[:-1])


def _lists(inputs: Inputs) -> Lists:
    return Lists("index_keys", inputs.keys, inputs.indices, inputs.table, inputs.ratio)


def _scores(inputs: Inputs, listed: Listed) -> Tensor:
    q, weights = widen(inputs.q[listed.block]), inputs.weights[listed.block]
    return scores_of(listed.dots(q), weights, listed.seen)


def scores_of(dots: Tensor, weights: Tensor, seen: Tensor) -> Tensor:
    """`[n, K]`, from the dot products `[n, H, K]`."""
    return (dots.relu() * weights.to(dots.dtype)[..., None]).sum(1).where(seen, -torch.inf)


def gradients_of(
    dots: Tensor, weights: Tensor, seen: Tensor, grad_scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the dot products and of the weights."""
    grad = grad_scores[:, None]
    active = seen[:, None] & ~(dots <= 0)  # unlike `dots > 0`, this keeps a NaN
    grad_dots = (grad * weights[..., None].to(dots.dtype)).where(active, 0)
    return grad_dots, (grad * dots).where(active, 0).sum(2)
