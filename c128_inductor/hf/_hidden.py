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
        is_counted: the columns that take up a position, up to the last such mask. Without entries,
            a held key stays rotated as it was, whatever is hidden or shown before it.
    """

    layers: list[Held]
    columns: Tensor
    is_counted: Tensor

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        layers = mapped(self.layers, lambda _, x: x.detach())
        return HiddenTokens, (layers, self.columns, self.is_counted)

    def __post_init__(self) -> None:
        for name in "columns", "is_counted":  # whatever a pickle's `map_location`
            object.__setattr__(self, name, getattr(self, name).cpu())

    def selected(self, rows: Tensor) -> "HiddenTokens":
        layers = mapped(self.layers, lambda _, x: x[rows.to(x.device)])
        return HiddenTokens(layers, self.columns[rows], self.is_counted[rows])

    def cropped(self, columns: int) -> "HiddenTokens":
        held = self.columns.where(self.columns < columns, -1)
        return HiddenTokens(self.layers, held, self.is_counted[:, :columns])

    def shifts(self, is_token: Tensor) -> Tensor:
        """`[B]`: the next token's position, less the count of those before it."""
        return self.is_counted.sum(1) - is_token[:, : self.is_counted.shape[1]].sum(1)


class _Places(NamedTuple):
    """Where a new mask's tokens come from: back from the end of a pool, or on among the hidden.

    Attributes:
        shown, hidden: `[B, size]`, for the latest tokens of each kind.
        least: that of the new `TensorCache`.
        columns, is_counted: those of the new `HiddenTokens`.
        is_moved: whether the mask has only moved the padding to the left, so that no token changes.
    """

    shown: Tensor
    hidden: Tensor
    least: Tensor
    columns: Tensor
    is_counted: Tensor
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
    columns, is_counted = is_token[:, :0].long(), is_token
    if hidden is not None:
        later = is_token[:, hidden.is_counted.shape[1] :]
        columns, is_counted = hidden.columns, torch.cat([hidden.is_counted, later], dim=1)
    marks = is_token, is_marked, is_counted, columns, tensors.least.cpu()
    sizes = window, ratios, min(span + reach, is_token.shape[1]), reach
    if forbids_graph_breaks():
        places = _Places(*torch.ops.c128_hf.find_places(*marks, *sizes))
    elif (places := _Places(*_find_places(*marks, *sizes))).is_moved:
        return None

    rings = _gathered(tensors, hidden, places.shown)
    shown = [x | y for x, y in zip(tensors.layers, rings, strict=True)]
    lengths, least = (x.to(tensors.lengths.device) for x in (is_marked.sum(1), places.least))
    rings = _gathered(tensors, hidden, places.hidden)
    return TensorCache(shown, lengths, least), HiddenTokens(
        rings, places.columns, places.is_counted
    )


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
    is_counted: Tensor,
    columns: Tensor,
    least: Tensor,
    window: int,
    ratios: list[int],
    size: int,
    reach: int,
) -> list[Tensor]:
    """The `_Places`. This reads values, so a graph calls it as an op."""
    differs, counts, lengths = is_token != is_marked, is_token.cumsum(1), is_marked.sum(1)
    numbers = torch.arange(columns.shape[1], device="cpu").expand_as(columns)
    places = columns.new_full((len(columns), 1 + is_token.shape[1]), -1)  # the first for -1
    places = places.scatter(1, columns + 1, numbers)[:, 1:]
    is_hidden, places = places >= 0, (counts - counts[:, -1:] - 1).where(is_token, places)
    is_known = (counts > least[:, None] - (0 if ratios else window - 1)).where(is_token, is_hidden)

    if ratios:  # an entry cannot be made again, so the tokens that both masks begin with made all
        is_common = differs.cumsum(1) == 0
        common = (is_token & is_common).sum(1)
        lacks = (is_marked & ~is_common & ~is_known).any(1) | (common > 0) & (common < least)
        for ratio in ratios:
            lacks = lacks | (lengths // ratio > common // ratio)
        new_least = least.minimum(common).maximum(lengths - reach)
    else:
        first = (is_marked.cumsum(1) * (is_marked & ~is_known)).amax(1).maximum(lengths - size)
        new_least = (first + window - 1).where(first > 0, 0)
        lacks = new_least > lengths

    is_shifted = anywhere(is_counted.sum(1) != counts[:, -1])
    is_moved = anywhere(differs) and not (is_shifted or anywhere(is_marked != is_token.sort(1)[0]))
    if is_moved and (anywhere(lacks) or not anywhere(is_marked & is_hidden)):
        same = is_marked, is_marked, is_marked, columns[:, :0], least
        return [
            *_find_places(*same, window, ratios, size, reach)[:-1],
            torch.tensor(True, device="cpu"),
        ]
    if anywhere(lacks):
        held, marked, differs = map(of_all_samples, (counts[:, -1], lengths, differs))
        raise ValueError(
            f"attention_mask must mark the {held.tolist()} tokens that the cache holds, got "
            f"{marked.tolist()} and a first difference at {differs.nonzero()[0].tolist()}: it may "
            "hide and show only tokens that crop could reach, and may change no compressed entry"
        )

    is_settled = (is_token & is_marked).flip(1).cumsum(1).flip(1) > 0  # up to the last that stays
    is_settled = is_settled | ~differs.any(1, keepdim=True)
    is_counted = is_marked.clone() if ratios else is_counted.where(is_settled, is_marked)
    columns = last_places(is_known & ~is_marked, size)
    shown = take(places, last_places(is_marked, size))
    found = shown, take(places, columns), new_least, columns, is_counted
    return [*(x.contiguous() for x in found), torch.tensor(False, device="cpu")]


_op = torch.library.custom_op(
    "c128_hf::find_places", _find_places, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)


@_op.register_fake
def _(is_token: Tensor, *others: Any) -> list[Tensor]:
    *_, least, _, _, size, _ = others
    shown, hidden, columns = (least.new_empty(least.shape[0], size) for _ in range(3))
    is_counted, is_moved = is_token.new_empty(is_token.shape), is_token.new_empty(())
    return [shown, hidden, least.new_empty(least.shape), columns, is_counted, is_moved]
