"""Attention's masked softmax with a sink, and its gradient, for the `torch` backends."""

import torch
from torch import Tensor

from c128_inductor.kernels.attention.shared.torch_logits import Logits


class Softmax:
    """Over the keys that each query sees, and its sink.

    Args:
        logits: `[..., m]`, of the queries and m keys.
        sink: a logit, which is -inf for no sink. It broadcasts to `[..., 1]`.
        live: whether a query is a token and not padding. It broadcasts to `[..., 1]`.
    """

    def __init__(self, logits: Logits, sink: Tensor, live: Tensor) -> None:
        self._of_keys, self._live, seen = logits, live, logits.seen
        masked = logits.values.where(seen, -torch.inf)
        self._logits = torch.cat([masked, sink.expand(*masked.shape[:-1], 1)], dim=-1)
        # Softmax gives NaN for a sink of +inf, and for a row that is all -inf. In both cases the
        # sink takes all the weight.
        limits = torch.finfo(masked.dtype)
        weights = self._logits.clamp(limits.min, limits.max).softmax(-1)
        of_keys, of_sink = weights.split([masked.shape[-1], 1], dim=-1)
        self._before_dropout = of_keys.where(seen, 0)
        self.weights = logits.dropped(self._before_dropout)
        self._sink_weight = of_sink.where(seen.any(-1, keepdim=True), 1)

    def lse(self) -> Tensor:
        """`[..., 1]`, and 0 for padding."""
        return self._logits.logsumexp(-1, keepdim=True).where(self._live, 0)

    def gradients(self, grad_weights: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, Tensor]:
        """Of the dot products, and of each query's sink. `grad_lse` is `[..., 1]`."""
        logits, weights = self._of_keys, self._before_dropout
        grad_weights = logits.dropped(grad_weights.where(logits.seen, 0))
        delta = (weights * grad_weights).sum(-1, keepdim=True)
        if grad_lse is not None:
            delta = delta - grad_lse
        grad_dots = logits.grad_dots(weights * (grad_weights - delta)).where(logits.seen, 0)
        return grad_dots, (-self._sink_weight * delta).where(self._live, 0)


def sink_logits(sink: Tensor | None, q: Tensor) -> Tensor:
    """`[H, 1]`, for queries `[n, H, D]` in the dtype of the arithmetic."""
    return q.new_full((q.shape[1], 1), -torch.inf) if sink is None else sink.to(q.dtype)[:, None]


def finite(x: Tensor) -> Tensor:
    """For an operand that several sequences share in a product, where `0 * NaN` would spread a NaN
    to the others. A NaN still reaches its own sequence through the logits."""
    return x.nan_to_num(0, 0, 0)
