"""Keys whose sequences may have other lengths than the queries', in any form of a batch."""

from collections.abc import Sequence

from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Form, form_of
from c128_inductor._checks import Dim
from c128_inductor._compat import as_text, expect_true, fail


def forms_of(
    q: Tensor,
    name: str,
    keys: Tensor,
    dims: Sequence[Dim],
    offsets: Tensor | Batch | None,
    kv_offsets: Tensor | Batch | None,
) -> tuple[Form, Form]:
    """The forms of `q` and of the keys, each of which has shape `dims`."""
    if keys.is_nested != q.is_nested:
        wanted, got = ("a", "a plain tensor") if q.is_nested else ("no", "one")
        fail(TypeError, f"{name} must be {wanted} NestedTensor, like q, got {got}")
    if kv_offsets is not None and offsets is None:
        fail(ValueError, "kv_offsets must be None unless the batch is packed, with offsets")
    form = form_of("q", q, ["H", "D"], offsets, None)
    if offsets is not None and kv_offsets is None:
        return form, form
    return form, form_of(name, keys, dims, kv_offsets, None, "kv_offsets")


def matched(
    name: str, table: Tensor, kv_table: Tensor, queries: Batch, keys: Batch
) -> tuple[Tensor, Tensor]:
    """The tables of the queries and of the keys, with one row for each sequence in both."""
    count, kv_count = queries.offsets.shape[0] - 1, keys.offsets.shape[0] - 1
    if not expect_true(count == kv_count):
        fail(
            ValueError,
            f"{name} must have the {as_text(count)} sequences of q, got {as_text(kv_count)}",
        )
    if expect_true(table.shape[0] == kv_table.shape[0]):
        return table, kv_table
    return table[:count], kv_table[:count]  # one was planned with spare sequences
