"""Sparse attention, over the keys that each token lists."""

from functools import partial
from typing import Any

from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._checks import (
    FLOATS,
    INDICES,
    check_int,
    check_sink,
    check_tensor,
)
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._functional.attention import query_options
from c128_inductor._functional.binding import Use, bind
from c128_inductor._functional.keys import forms_of, matched
from c128_inductor._ops import composite
from c128_inductor._ops.attention import sparse_forward


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    offsets: Tensor | Batch | None = None,
    kv_offsets: Tensor | Batch | None = None,
    value_dim: int | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attend to exactly the keys that each token lists, with no window and no causal rule.

    Shapes are given for a packed batch. For a jagged one read `[B, j]` for `[N]` and `[M]`, and
    for a dense one `[B, T]`. The keys' lengths may differ from the queries' in every form.

    Args:
        q: `[N, H, D]`.
        kv: `[M, D]`, the keys, which all heads share.
        indices: `[N, K]`: keys' numbers within the token's sequence, in any order and each once.
            -1 is none, and so is a number past the sequence's keys.
        offsets: `[B + 1]` or a `Batch`, for a packed batch. With a `distributed.Slice`, the tensors
            are this rank's rows, and the keys of all the ranks are gathered.
        kv_offsets: the same for `kv`; by default `offsets`.
        value_dim: a key's value is so many of its first channels; by default all.
        sink: `[H]`, one more logit for each head, not scaled, whose value is zero.
        scale: of the logits; by default `D ** -0.5`.
        return_lse: also return the log of the softmax's denominator, `[N, H]` in fp32.

    Returns:
        The output `[N, H, value_dim]`, or `(output, lse)`. Padding rows are zero. So is the output
        of a token that sees no key, whose `lse` is its sink or -inf.
    """
    use: Use = "sparse_attention" if kv_offsets is None else "sparse_attention with kv_offsets"
    offsets, kv_offsets = bind(use, offsets), bind(use, kv_offsets)
    check_tensor("q", q, FLOATS)
    check_tensor("kv", kv, [q.dtype], q.device)
    check_tensor("indices", indices, INDICES, q.device)
    form, kv_form = forms_of(q, "kv", kv, ["D"], offsets, kv_offsets)
    q, indices = form.pack("q", q, "H", "D"), form.pack("indices", indices, "K")
    heads, channels = q.shape[1:]
    kv = kv_form.pack("kv", kv, channels)
    _, _, scale = query_options(form, q, scale, None, None)
    value_dim = channels if value_dim is None else value_dim
    check_int("value_dim", value_dim, 1)
    if not expect_true(value_dim <= channels):
        fail(
            ValueError,
            f"value_dim must be at most the {as_text(channels)} channels of kv, "
            f"got {as_text(value_dim)}",
        )
    check_sink(sink, heads, q.device)

    keys, _, kv_table = kv_form.batch._all_keys(kv[:, None], kv[:, None, :0])  # no separate values
    table = form.batch._table()
    if offsets is None or kv_offsets is not None:
        table, kv_table = matched("kv", table, kv_table, form.batch, kv_form.batch)
    out, lse = sparse_forward(
        q=q,
        kv=keys.squeeze(1),
        indices=indices,
        table=table,
        kv_table=kv_table,
        sink=sink,
        value_dim=value_dim,
        scale=scale,
    )
    return (form.unpack(out), form.unpack(lse)) if return_lse else form.unpack(out)


composite.implement("sparse_attention", partial(sparse_attention, return_lse=True))
