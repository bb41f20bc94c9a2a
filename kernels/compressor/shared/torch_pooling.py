"""The softmax pooling of spans in plain PyTorch, whatever their rows were read from.

`values` and `logits` are [n, S, D], for n entries that each pool S rows. `present` is [n, S], and
an entry exists if its last row is present.
"""

import math

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)


def pool(values: Tensor, logits: Tensor, present: Tensor) -> Tensor:
    terms, total = _softmax(logits)
    return ((terms * values).sum(1) / total).where(present.select(1, -1)[..., None], 0)


def pool_gradients(
    grad: Tensor, values: Tensor, logits: Tensor, present: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the values and the logits."""
    terms, total = _softmax(logits)
    grad_values = terms * (grad / total).unsqueeze(1)
    grad_logits = grad_values * (values - ((terms * values).sum(1) / total).unsqueeze(1))
    return grad_values.where(present[..., None], 0), grad_logits.where(present[..., None], 0)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Numerators [n, S, D] and denominators [n, D]. Where all logits are -inf they are 0 and 1.

    Inductor would store the result of `exp` or `softmax` for a second use, but repeats `exp2`.
    """
    max_logit = logits.amax(1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
    terms = ((logits - max_logit) * _LOG2_E).exp2()
    total = terms.sum(1)
    return terms, total.masked_fill(total == 0, 1)
