"""Lets a mask hide cached keys and show them again, in a model that has only sliding layers."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor._cache.tensors import TensorCache, last_places, take
from c128_inductor._compat import anywhere


@dataclass(frozen=True)
class HiddenKeys:
    """What masks have hidden.

    Attributes:
        keys: each layer's `[B, S, D]`, of the latest hidden tokens.
        columns: `[B, S]`, theirs or -1.
        is_counted: the columns that take up a position, up to the last such mask. A held key stays
            rotated as it was, whatever is hidden or shown before it.
    """

    keys: list[Tensor]
    columns: Tensor
    is_counted: Tensor

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return HiddenKeys, ([x.detach() for x in self.keys], self.columns, self.is_counted)

    def selected(self, rows: Tensor) -> "HiddenKeys":
        keys = [x[rows.to(x.device)] for x in self.keys]
        return HiddenKeys(keys, self.columns[rows], self.is_counted[rows])

    def cropped(self, columns: int) -> "HiddenKeys":
        held = self.columns.where(self.columns < columns, -1)
        return HiddenKeys(self.keys, held, self.is_counted[:, :columns])

    def shifts(self, is_token: Tensor) -> Tensor:
        """`[B]`: the next token's position, less the count of those before it."""
        return self.is_counted.sum(1) - is_token[:, : self.is_counted.shape[1]].sum(1)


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
    is_counted = is_token
    if hidden is not None:
        is_counted = torch.cat([hidden.is_counted, is_token[:, hidden.is_counted.shape[1] :]], 1)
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
    is_settled = (is_token & is_marked).flip(1).cumsum(1).flip(1) > 0  # up to the last that stays
    is_counted = is_counted.where(is_settled, is_marked)
    hidden = HiddenKeys([take(x, take(places, columns)) for x in keys], columns, is_counted)
    return TensorCache(layers, lengths.to(device), least.to(device)), hidden
