"""Turns what transformers indexes by row and column into mods, which index by sequence."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from c128_inductor._checks import show
from c128_inductor._compat import fail
from c128_inductor.hf._layout import Layout
from c128_inductor.hf._mask import Mask

# Of a row of the batch, a head, a query's column and a key's column.
Term = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def term_of(name: str, x: Tensor, shape: tuple[int, ...]) -> Term:
    """Reads `x` as if it were broadcast to `shape`, which is `[B, H, T, T_kv]`."""
    fits = x.dim() == 4
    for size, wanted in zip(x.shape, shape, strict=False):
        fits = fits and (size == wanted or size == 1)
    if not fits:
        fail(ValueError, f"{name} must broadcast to {show(shape)}, got {show(x.shape)}")
    # It is not expanded, since its gradient would then have the whole shape.
    varies = [dim == 3 or bool(x.shape[dim] != 1) for dim in range(4)]
    x = x.expand(-1, -1, -1, shape[3]).squeeze([dim for dim in range(3) if not varies[dim]])
    return lambda *indices: x[tuple(indices[dim] for dim in range(4) if varies[dim])]


def _have_one_number(numbers: Tensor) -> Term:
    return lambda row, head, query, key: numbers[row, query] == numbers[row, key]


def mods_of(
    mask: Mask, layout: Layout, biases: list[Term], conditions: list[Term]
) -> tuple[Any, Any]:
    """A `score_mod` that adds the biases, and a `mask_mod` for all that the layout leaves open."""
    rows, queries, keys = mask.sizes
    conditions = [*conditions]
    if layout.is_key is not None:
        is_key = layout.is_key.view(rows, keys)
        conditions.append(lambda row, head, query, key: is_key[row, key])
    for numbers in layout.documents, layout.chunks:
        if numbers is not None:
            conditions.append(_have_one_number(numbers.view(rows, keys)))
    function, origin = mask.function, mask.origin
    if function is not None and origin is not None:
        conditions.append(
            lambda row, head, query, key: function(row, head, query + origin[0], key + origin[1])
        )
    if not biases and not conditions:
        return None, None

    offsets = layout.queries.offsets
    row_of = (offsets // queries).clamp(max=rows - 1)
    first_query = offsets - row_of * queries
    first_key = first_query if layout.keys is None else layout.keys.offsets - row_of * keys

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        for bias in biases:
            score = score + bias(row_of[b], h, first_query[b] + q_idx, first_key[b] + kv_idx)
        return score

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        indices = row_of[b], h, first_query[b] + q_idx, first_key[b] + kv_idx
        is_seen = conditions[0](*indices)
        for condition in conditions[1:]:
            is_seen = is_seen & condition(*indices)
        return is_seen

    return score_mod if biases else None, mask_mod if conditions else None
