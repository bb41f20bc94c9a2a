"""Follows a mask that hides cached tokens, or shows hidden ones again."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from c128_inductor._cache.tensors import Held, TensorCache, last_places, mapped, take
from c128_inductor._compat import anywhere, forbids_graph_breaks, of_all_samples


@dataclass(frozen=True)
class HiddenTokens:
    """What masks have hidden.

    Attributes:
        layers: each layer's `window` and `groups`, `[B, S, channels]`, of the latest such tokens.
        columns: `[B, S]`, theirs or -1.
        positions: that of each column's token, up to the last such mask. A held key stays rotated
            as it was, and a new token's position follows that of the last one that is marked.
    """

    layers: list[Held]
    columns: Tensor
    positions: Tensor

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        layers = mapped(self.layers, lambda _, x: x.detach())
        return HiddenTokens, (layers, self.columns, self.positions)

    def __post_init__(self) -> None:
        for name in "columns", "positions":  # whatever a pickle's `map_location`
            object.__setattr__(self, name, getattr(self, name).cpu())

    def selected(self, rows: Tensor) -> "HiddenTokens":
        layers = mapped(self.layers, lambda _, x: x[rows.to(x.device)])
        return HiddenTokens(layers, self.columns[rows], self.positions[rows])

    def cropped(self, columns: int) -> "HiddenTokens":
        """Under `no_grad` it leaves the autograd graph, as a cache's other tensors do."""
        layers = mapped(self.layers, lambda _, x: x.clone() if x.requires_grad else x)
        held = self.columns.where(self.columns < columns, -1)
        return HiddenTokens(layers, held, self.positions[:, :columns])

    def shifts(self, is_token: Tensor) -> Tensor:
        """`[B]`: the next token's position, less the count of those before it."""
        return _shifts(self.positions, is_token[:, : self.positions.shape[1]])


class _Places(NamedTuple):
    """Where a new mask's tokens come from: back from the end of a pool, or on among the hidden.

    Attributes:
        shown, hidden: `[B, size]`, for the latest tokens of each kind.
        least: that of the new `TensorCache`.
        columns, positions: those of the new `HiddenTokens`.
        is_moved: whether the mask has only moved the padding to the left, and nothing is shifted.
    """

    shown: Tensor
    hidden: Tensor
    least: Tensor
    columns: Tensor
    positions: Tensor
    is_moved: Tensor


def remarked(
    tensors: TensorCache,
    hidden: HiddenTokens | None,
    is_token: Tensor,
    is_marked: Tensor,
    configs: list[Any],
    reach: int,
) -> tuple[TensorCache, HiddenTokens] | None:
    """What holds the columns that `is_marked`, in place of those that `is_token`.

    It is None if the mask has only moved the padding to the left, and the host can see that.
    """
    window = max(x.sliding_window for x in configs)
    ratios = [x._ratio for x in configs if x._ratio]
    span = max([window, *(x._ratio * (1 + int(x._is_sparse)) for x in configs if x._ratio)])
    columns, positions = is_token[:, :0].long(), is_token.cumsum(1) - 1
    if hidden is not None:
        later = positions[:, hidden.positions.shape[1] :] + hidden.shifts(is_token)[:, None]
        columns, positions = hidden.columns, torch.cat([hidden.positions, later], dim=1)
    marks = is_token, is_marked, positions, columns, tensors.least.cpu()
    sizes = window, ratios, min(span + reach, is_token.shape[1]), reach
    find = torch.ops.c128_hf.find_places if forbids_graph_breaks() else _find_places
    places = _Places(*find(*marks, *sizes))
    if not forbids_graph_breaks() and not anywhere(~places.is_moved):
        return None

    rings = _gathered(tensors, hidden, places.shown)
    shown = [x | y for x, y in zip(tensors.layers, rings, strict=True)]
    lengths, least = (x.to(tensors.lengths.device) for x in (is_marked.sum(1), places.least))
    rings = _gathered(tensors, hidden, places.hidden)
    return TensorCache(shown, lengths, least), HiddenTokens(rings, places.columns, places.positions)


def _shifts(positions: Tensor, is_token: Tensor) -> Tensor:
    counts = is_token.sum(1)
    last = take(positions, last_places(is_token, 1))[:, 0]
    return (last + 1 - counts).where(counts > 0, 0)


def _gathered(tensors: TensorCache, hidden: HiddenTokens | None, places: Tensor) -> list[Held]:
    """The rows at `places`, of each pool that has a row for each token."""
    layers = []
    for number, held in enumerate(tensors.layers):
        rings = {name: x for name, x in held.items() if not name.endswith("entries")}
        for name, x in [*rings.items()]:
            both = x if hidden is None else torch.cat([x, hidden.layers[number][name].to(x)], dim=1)
            rings[name] = take(both, x.shape[1] + places)
        layers.append(rings)
    return layers


def _find_places(
    is_token: Tensor,
    is_marked: Tensor,
    positions: Tensor,
    columns: Tensor,
    least: Tensor,
    window: int,
    ratios: list[int],
    size: int,
    reach: int,
) -> list[Tensor]:
    """The `_Places`. This reads values, so a graph calls it as an op."""
    differs, counts, lengths = is_token != is_marked, is_token.cumsum(1), is_marked.sum(1)
    if anywhere(differs) and not anywhere(is_marked != is_token.sort(1).values):
        shifts = _shifts(positions, is_token)[:, None]
        moved = is_marked, is_marked, is_marked.cumsum(1) - 1 + shifts, columns[:, :0], least
        return [*_find_places(*moved, window, ratios, size, reach)[:-1], ~shifts.any()]

    numbers = torch.arange(columns.shape[1], device="cpu").expand_as(columns)
    places = columns.new_full((len(columns), 1 + is_token.shape[1]), -1)  # the first for -1
    places = places.scatter(1, columns + 1, numbers)[:, 1:]
    is_hidden, places = places >= 0, (counts - counts[:, -1:] - 1).where(is_token, places)
    is_known = (counts > least[:, None] - (0 if ratios else window - 1)).where(is_token, is_hidden)

    if ratios:  # no entry can be made again, so each must be of tokens that both masks begin with
        is_common = differs.cumsum(1) == 0
        common = (is_token & is_common).sum(1)
        lacks = (is_marked & ~is_common & ~is_known).any(1) | (common > 0) & (common < least)
        changed = [ratio for ratio in ratios if anywhere(lengths // ratio > common // ratio)]
        new_least = least.minimum(common).maximum(lengths - reach)
    else:
        first = (is_marked.cumsum(1) * (is_marked & ~is_known)).amax(1).maximum(lengths - size)
        new_least = (first + window - 1).where(first > 0, 0)
        lacks, changed = new_least > lengths, []

    if anywhere(lacks) or changed:
        held, marked, differs = map(of_all_samples, (counts[:, -1], lengths, differs))
        rule = "may hide and show only tokens that crop could reach and that were no padding"
        if changed:
            rule = f"may change no compressed entry, and each {min(changed)} tokens make one"
        elif not ratios:
            rule += ", and needs a whole window of such keys"
        raise ValueError(
            f"attention_mask must mark the {held.tolist()} tokens that the cache holds, got "
            f"{marked.tolist()} and a first difference at {differs.nonzero()[0].tolist()}: it "
            + rule
        )

    columns = last_places(is_known & ~is_marked, size)
    shown = take(places, last_places(is_marked, size))
    found = shown, take(places, columns), new_least, columns, positions.clone()
    return [*(x.contiguous() for x in found), torch.tensor(False, device="cpu")]


_op = torch.library.custom_op(
    "c128_hf::find_places", _find_places, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)


@_op.register_fake
def _(is_token: Tensor, *others: Any) -> list[Tensor]:
    *_, least, _, _, size, _ = others
    shown, hidden, columns = (least.new_empty(least.shape[0], size) for _ in range(3))
    positions, is_moved = least.new_empty(is_token.shape), is_token.new_empty(())
    return [shown, hidden, least.new_empty(least.shape), columns, positions, is_moved]
