"""What transformers keeps after `activate_past_recording`, for `crop`."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Recorded(NamedTuple):
    """One compressor's record of one call."""

    ratio: int
    counts: Tensor  # `[B, 1 + T]`: the rows' lengths before the call, and after each column
    groups: Tensor  # `[B, G, S, 2 * C]`, each with its overlap. The last is the call's tail.

    @classmethod
    def latest_first(cls, layer: Any, name: str) -> list[Self]:
        return [cls(*x) for x in getattr(layer, "compression_history", {}).get(name, [])[::-1]]

    def in_order(self, overlap: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs `[B, T, 2 * C]`, the first one's position, and the lengths before the call."""
        ratio, groups, lengths = self.ratio, self.groups, self.counts[:, :1].cpu()
        inputs = torch.cat([groups[:, 0, :-ratio], groups[:, :, -ratio:].flatten(1, 2)], dim=1)
        return inputs, (lengths // ratio - int(overlap)) * ratio, lengths

    def earlier_tail(self) -> Tensor:
        """The tail that the call began with."""
        first = self.groups[:, 0]
        places = torch.arange(self.ratio - first.shape[1], self.ratio, device=first.device)
        return first.masked_fill((places >= self.counts[:, :1] % self.ratio)[..., None], 0)


def recorded_calls(layers: list[Any]) -> int:
    """How many of the latest recorded calls are sure to have had the rows that `layers` have now.

    transformers leaves its records as they are when it reorders, selects or repeats rows. That
    shows as a call whose tails are not the next one's, provided that those tell the rows apart.
    """
    kept = [(x, name) for x in layers for name in getattr(x, "compression_tails", ())]
    tails, count = [layer.compression_tails[name] for layer, name in kept], 0
    for records in zip(*(Recorded.latest_first(*x) for x in kept), strict=False):
        if not all(torch.equal(x.groups[:, -1], y) for x, y in zip(records, tails, strict=True)):
            break
        if _distinct_rows(tails) < _distinct_rows([x.groups for x in records]):
            break
        tails, count = [x.earlier_tail() for x in records], count + 1
    return count


def recorded_keys(layer: Any, calls: int) -> Tensor:
    """A layer's last keys. A static one records them apart, and `calls` of its records are sure."""
    is_sure = calls == len(Recorded.latest_first(layer, "compressor"))
    history = getattr(layer, "keys_history", None)
    return torch.cat(history, dim=2) if history and is_sure else layer.keys


def _distinct_rows(tensors: list[Tensor]) -> int:
    sums = [x.flatten(1).sum(1, dtype=torch.float64).tolist() for x in tensors]
    return len({*zip(*sums, strict=True)})
