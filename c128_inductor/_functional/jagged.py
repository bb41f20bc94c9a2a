"""Ordinary attention on a ragged batch: checks the arguments, packs them and calls the op."""

from typing import Any

from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import form_of
from c128_inductor._checks import (
    FLOATS,
    MAX_ROWS,
    check_flag,
    check_float,
    check_int,
    check_no_tangent,
    check_shape,
    check_tensor,
)
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._functional.binding import Use, bind
from c128_inductor._ops import composite
from c128_inductor._ops.attention import jagged_forward
from c128_inductor.kernels.common.table import Sequences, table_of


def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    offsets: Tensor | Batch | None = None,
    kv_offsets: Tensor | Batch | None = None,
    causal: bool = False,
    window: int | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Multi-head or grouped-query attention, within each sequence of a batch.

    Shapes are given for a packed batch. For a jagged one read `[B, j]` for `[N]` and `[M]`, and
    for a dense one `[B, T]`. The keys' lengths may differ from the queries' in every form.

    Args:
        q: `[N, H, D]`.
        k, v: `[M, H_kv, D]`, where `H_kv` divides `H`.
        offsets: `[B + 1]` or a `Batch`, for a packed batch. With a `distributed.Slice`, q, k and v
            are this rank's rows, and the keys and values of all the ranks are gathered.
        kv_offsets: the same for `k` and `v`; by default `offsets`.
        causal: a sequence's last query sees all its keys, and each earlier one a key less.
        window: with `causal`, a query sees only the last `window` of those keys.
        sink: `[H]`, one more logit for each head, not scaled, whose value is zero.
        scale: of the logits; by default `D ** -0.5`.
        return_lse: also return the log of the softmax's denominator, `[N, H]` in fp32.

    Returns:
        The output `[N, H, D]`, or `(output, lse)`. Padding rows are zero. So is the output of a
        query that sees no key, whose `lse` is its sink or -inf.
    """
    results = attend(q, k, v, offsets, kv_offsets, causal, window, sink, scale)
    return results if return_lse else results[0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | Batch | None = None,
    kv_offsets: Tensor | Batch | None = None,
    causal: bool = False,
    window: int | None = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    *,
    align_ends: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Without `align_ends`, the first query sees the first key."""
    use: Use = "jagged_attention" if kv_offsets is None else "jagged_attention with kv_offsets"
    offsets, kv_offsets = bind(use, offsets), bind(use, kv_offsets)
    check_tensor("q", q, FLOATS)
    check_tensor("k", k, [q.dtype], q.device)
    check_tensor("v", v, [q.dtype], q.device)
    _check_options(causal, window, scale)
    if k.is_nested != q.is_nested:
        wanted, got = ("a", "a plain tensor") if q.is_nested else ("no", "one")
        fail(TypeError, f"k must be {wanted} NestedTensor, like q, got {got}")
    if kv_offsets is not None and offsets is None:
        fail(ValueError, "kv_offsets must be None unless the batch is packed, with offsets")

    form = form_of("q", q, ["H", "D"], offsets, None)
    shared = offsets is not None and kv_offsets is None
    kv_form = form if shared else form_of("k", k, ["H_kv", "D"], kv_offsets, None, "kv_offsets")
    q = form.pack("q", q, "H", "D")
    heads, channels = q.shape[1:]
    check_int("the channel count of q", channels, 1)
    k = kv_form.pack("k", k, "H_kv", channels)
    v = kv_form.pack("v", v, k.shape[1], channels)
    if not (expect_true(k.shape[1] > 0) and expect_true(heads % k.shape[1] == 0)):
        fail(
            ValueError,
            f"k must have a head count that divides the {as_text(heads)} of q, "
            f"got {as_text(k.shape[1])}",
        )
    if sink is not None:
        check_tensor("sink", sink, FLOATS, q.device)
        check_shape("sink", sink, [heads])
    check_no_tangent(q=q, k=k, v=v, sink=sink)

    k, v, kv_table = kv_form.batch._all_keys(k, v)
    table = form.batch._table()
    if not shared:
        table, kv_table = _matched(table, kv_table, form.batch, kv_form.batch)
        if causal and align_ends:
            table = _ending_with(table, kv_table)
    out, lse = jagged_forward(
        q=q,
        k=k,
        v=v,
        table=table,
        kv_table=kv_table,
        sink=sink,
        causal=causal,
        window=None if window is None else min(window, MAX_ROWS),
        scale=channels**-0.5 if scale is None else scale,
    )
    return form.unpack(out), form.unpack(lse)


def _check_options(causal: bool, window: int | None, scale: float | None) -> None:
    check_flag("causal", causal)
    if window is not None:
        check_int("window", window, 1)
        if not causal:
            fail(ValueError, f"window must be None unless causal is set, got {as_text(window)}")
    if scale is not None:
        check_float("scale", scale)


def _matched(table: Tensor, kv_table: Tensor, queries: Batch, keys: Batch) -> tuple[Tensor, Tensor]:
    """The tables of the queries and of the keys, with one row for each sequence in both."""
    count, kv_count = queries.offsets.shape[0] - 1, keys.offsets.shape[0] - 1
    if not expect_true(count == kv_count):
        fail(
            ValueError, f"k must have the {as_text(count)} sequences of q, got {as_text(kv_count)}"
        )
    if expect_true(table.shape[0] == kv_table.shape[0]):
        return table, kv_table
    return table[:count], kv_table[:count]  # one was planned with spare sequences


def _ending_with(table: Tensor, kv_table: Tensor) -> Tensor:
    """`table`, with each sequence's last query at the position of its last key."""
    queries, keys = Sequences(*table.unbind(1)), Sequences(*kv_table.unbind(1))
    position = keys.position + keys.length - queries.length
    return table_of(queries._replace(position=position))


composite.implement("jagged_attention", attend)
