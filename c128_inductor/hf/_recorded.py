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


def sure_calls(layers: list[Any]) -> list[Tensor]:
    """For the latest recorded calls, whether each is sure to have had the present rows.

    transformers leaves its records as they are when it reorders, selects or repeats rows. That
    shows as a call whose tails are not the next one's, provided that those tell the rows apart.
    """
    kept = [(x, name) for x in layers for name in getattr(x, "compression_tails", ())]
    tails = [layer.compression_tails[name] for layer, name in kept]
    found: list[Tensor] = []
    for records in zip(*[Recorded.latest_first(*x) for x in kept], strict=False):
        pairs = [(x.groups[:, -1], y) for x, y in zip(records, tails, strict=True)]
        if any(x.shape != y.shape for x, y in pairs):
            break
        are_told_apart = _equal_rows(tails) <= _equal_rows([x.groups for x in records])
        checks = [*found[-1:], are_told_apart, *[(x == y).all().cpu() for x, y in pairs]]
        found.append(torch.stack(checks).all())
        tails = [x.earlier_tail() for x in records]
    return found


def recorded_keys(layer: Any, columns: int, are_sure: list[Tensor]) -> tuple[Tensor, Tensor]:
    """A layer's last keys `[B, T, D]`, and the first of its `columns` whose key is sure.

    A static layer has spare columns, and records its keys apart.
    """
    keys, history = layer.keys[:, 0, :columns], getattr(layer, "keys_history", None)
    first = torch.full((), columns - keys.shape[1], device="cpu")
    if not history or len(are_sure) != len(Recorded.latest_first(layer, "compressor")):
        return keys, first
    earlier = torch.cat(history, dim=2)[:, 0, :columns][:, : -keys.shape[1]]
    is_sure = are_sure[-1] if are_sure else True
    return torch.cat([earlier, keys], dim=1), first - earlier.shape[1] * is_sure


def _equal_rows(tensors: list[Tensor]) -> Tensor:
    """The count of pairs of rows that nothing tells apart."""
    sums = torch.stack([x.flatten(1).sum(1, dtype=torch.float64).cpu() for x in tensors], dim=1)
    return (sums[:, None] == sums).all(2).triu(1).sum()
