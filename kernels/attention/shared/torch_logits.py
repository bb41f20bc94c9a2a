"""Where the `torch` backends make a logit, and its derivative."""

from torch import Tensor

from c128_inductor.kernels.attention.shared.options import LogitOptions


def logits_of(dots: Tensor, options: LogitOptions) -> Tensor:
    return dots * options.scale


class Logits:
    """Of some queries and m keys. `mods/torch.py` extends this for a user's mods.

    Args:
        dots: `[..., m]`, their dot products.
        seen: which of the keys a query sees. It broadcasts to `dots`.
    """

    def __init__(self, dots: Tensor, seen: Tensor, options: LogitOptions) -> None:
        self.values, self.seen, self._options = logits_of(dots, options), seen, options

    def dropped(self, weights: Tensor) -> Tensor:
        """The weights, or their gradient, after dropout."""
        return weights

    def grad_dots(self, grad_logits: Tensor) -> Tensor:
        return grad_logits * self._options.scale
