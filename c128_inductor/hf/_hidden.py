"""Lets a mask hide cached keys and show them again, in a model that has only sliding layers."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor._cache.tensors import TensorCache, last_places, take
from c128_inductor._compat import anywhere


@dataclass(frozen=True)
class HiddenKeys:
    """Each layer's `keys` `[B, S, D]` of the latest hidden tokens, and their `columns` or -1."""

    keys: list[Tensor]
    columns: Tensor

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return HiddenKeys, ([x.detach() for x in self.keys], self.columns)

    def selected(self, rows: Tensor) -> "HiddenKeys":
        return HiddenKeys([x[rows.to(x.device)] for x in self.keys], self.columns[rows.cpu()])

    def cropped(self, columns: int) -> Self:
        return replace(self, columns=self.columns.where(self.columns < columns, -1))


def remarked(
    tensors: TensorCache,
    hidden: HiddenKeys | None,
    is_token: Tensor,
    is_marked: Tensor,
    window: int,
    size: int,
) -> tuple[TensorCache, HiddenKeys]:
    """What holds the columns that `is_marked`, in place of those that `is_token`.

    Each of the results has room for `size` keys.
    """
    width, device = min(x["window"].shape[1] for x in tensors.layers), tensors.lengths.device
    keys = [x["window"][:, -width:] for x in tensors.layers]
    positions = is_token.sum(1, keepdim=True) + torch.arange(-width, 0, device="cpu")
    is_kept = positions > tensors.least.cpu()[:, None] - window
    columns = last_places(is_token, width).where(is_kept, -1)
    if hidden is not None:
        keys = [torch.cat(pair, dim=1) for pair in zip(keys, hidden.keys, strict=True)]
        columns = torch.cat([columns, hidden.columns], dim=1)

    # For each column, its place among the `keys` or -1. The first place is for the column -1.
    places = columns.new_full((len(columns), 1 + is_token.shape[1]), -1)
    numbers = torch.arange(columns.shape[1], device="cpu").expand_as(columns)
    places = places.scatter(1, columns + 1, numbers)[:, 1:]
    shown, lengths = take(places, wanted := last_places(is_marked, size)), is_marked.sum(1)
    known = ((shown >= 0) & (wanted >= 0)).flip(1).cumprod(1).sum(1)
    least = (lengths - known + window - 1).where(known < lengths, 0)
    if anywhere(least > lengths):
        raise ValueError("the mask shows keys that were never computed, or are no longer held")

    layers = [{"window": take(x, shown)} for x in keys]
    columns = last_places((places >= 0) & ~is_marked, size)
    hidden = HiddenKeys([take(x, take(places, columns)) for x in keys], columns)
    return TensorCache(layers, lengths.to(device), least.to(device)), hidden
