"""Ordinary attention on a ragged batch: checks the arguments, packs them and calls the op."""

from typing import Any

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Form
from c128_inductor._checks import (
    FLOATS,
    MAX_ROWS,
    check_flag,
    check_float,
    check_int,
    check_sink,
    check_tensor,
)
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._functional.binding import Use, bind
from c128_inductor._functional.keys import forms_of, matched
from c128_inductor._functional.mods import Mod, Mods
from c128_inductor._functional.once import pack_once
from c128_inductor._ops import composite
from c128_inductor._ops.attention import jagged_forward
from c128_inductor.kernels.common.table import Sequences, table_of

Window = int | tuple[int, int] | None

_FAR = 2**30  # a reach that covers any sequence, and that a position in int32 has room for


def jagged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    offsets: Tensor | Batch | None = None,
    kv_offsets: Tensor | Batch | None = None,
    causal: bool = False,
    window: Window = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    return_lse: bool = False,
) -> Any:
    """Multi-head or grouped-query attention, within each sequence of a batch.

    Shapes are given for a packed batch. For a jagged one read `[B, j]` for `[N]` and `[M]`, and
    for a dense one `[B, T]`. The keys' lengths may differ from the queries' in every form.

    Args:
        q: `[N, H, D]`.
        k, v: `[M, H_kv, D]` and `[M, H_kv, D_v]`, where `H_kv` divides `H`.
        offsets: `[B + 1]` or a `Batch`, for a packed batch. With a `distributed.Slice`, q, k and v
            are this rank's rows, and the keys and values of all the ranks are gathered.
        kv_offsets: the same for `k` and `v`; by default `offsets`.
        causal: a sequence's last query sees all its keys, and each earlier one a key less.
        window: with `causal`, a query sees only the last `window` of those keys. With or without
            it, `(left, right)` is how many keys it sees before and after its own, or -1 for all.
        sink: `[H]`, one more logit for each head, not scaled, whose value is zero.
        scale: of the logits; by default `D ** -0.5`.
        softcap: turns each scaled logit `s` into `softcap * tanh(s / softcap)`.
        dropout_p: the probability of dropping each weight, after the softmax.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, as in `flex_attention`, after the soft
            cap. `b` is the sequence's number, and both indices count from its start.
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`. A key is seen only if `causal`, `window` and this
            all allow it.
        return_lse: also return the log of the softmax's denominator, `[N, H]` in fp32.

    Returns:
        The output `[N, H, D_v]`, or `(output, lse)`. Padding rows are zero. So is the output of a
        query that sees no key, whose `lse` is its sink or -inf.
    """
    given = q, k, v, offsets, kv_offsets, causal, window, sink, scale
    results = attend(
        *given, softcap=softcap, dropout_p=dropout_p, score_mod=score_mod, mask_mod=mask_mod
    )
    return results if return_lse else results[0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | Batch | None = None,
    kv_offsets: Tensor | Batch | None = None,
    causal: bool = False,
    window: Window = None,
    sink: Tensor | None = None,
    scale: float | None = None,
    *,
    align_ends: bool = True,
    **changes: Any,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Without `align_ends`, the first query sees the first key.

    `changes` are the fields of `Mods`.
    """
    use: Use = "jagged_attention" if kv_offsets is None else "jagged_attention with kv_offsets"
    offsets, kv_offsets = bind(use, offsets), None if kv_offsets is None else bind(use, kv_offsets)
    shared = offsets is not None and kv_offsets is None
    given = *_in_one_dtype(q, k, v), kv_offsets, sink, causal, scale
    form, q, k, v, keys = pack_once(_pack, offsets, *given)
    left, right = _reach(causal, window)
    mods = Mods(**changes)
    mods.check()

    keys = form.batch if keys is None else keys
    k, v, kv_table = keys._all_keys(k, v)
    table = form.batch._table()
    # The op knows only causal windows. A query sees `right` keys further if it is moved that far.
    is_causal = left is not None or right is not None
    shifts: Any = (_FAR if right is None else right) if is_causal else 0
    if not shared:
        table, kv_table = matched("k", table, kv_table, form.batch, keys)
    span = None if left is None else min(left + shifts + 1, MAX_ROWS)
    if is_causal and not shared and align_ends:
        shifts = shifts + _ends(kv_table) - _ends(table)
    if isinstance(shifts, Tensor) or shifts != 0:
        queries = Sequences(*table.unbind(1))
        table = table_of(queries._replace(position=queries.position + shifts))

    arguments = {"q": q, "k": k, "v": v, "table": table, "kv_table": kv_table, "sink": sink}
    scale = q.shape[2] ** -0.5 if scale is None else scale
    options = {"causal": is_causal, "window": span, "scale": scale}
    if mods.change_nothing():
        out, lse = jagged_forward(**arguments, **options)
    else:
        out, lse = mods.attend(shifts, **arguments, **options)
    return form.unpack(out), form.unpack(lse)


def _pack(
    offsets: Tensor | Batch | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_offsets: Tensor | Batch | None,
    sink: Tensor | None,
    causal: bool,
    scale: float | None,
) -> tuple[Form, Tensor, Tensor, Tensor, Batch | None]:
    """The last result is the keys' batch, or None if they share that of the queries."""
    check_tensor("q", q, FLOATS)
    check_tensor("k", k, [q.dtype], q.device)
    check_tensor("v", v, [q.dtype], q.device)
    check_flag("causal", causal)
    if scale is not None:
        check_float("scale", scale)

    form, kv_form = forms_of(q, "k", k, ["H_kv", "D"], offsets, kv_offsets)
    q = form.pack("q", q, "H", "D")
    _, heads, channels = q.shape
    check_int("the channel count of q", channels, 1)
    k = kv_form.pack("k", k, "H_kv", channels)
    key_heads = k.shape[1]
    v = kv_form.pack("v", v, key_heads, "D_v")
    check_int("the channel count of v", v.shape[2], 1)
    if not (expect_true(key_heads > 0) and expect_true(heads % key_heads == 0)):
        fail(
            ValueError,
            f"k must have a head count that divides the {as_text(heads)} of q, "
            f"got {as_text(key_heads)}",
        )
    check_sink(sink, heads, q.device)
    return form, q, k, v, None if kv_form is form else kv_form.batch


def causal_and_window(left: int, right: int) -> tuple[bool, Any]:
    """The options for seeing so many keys before and after a query's own, where -1 means all."""
    if right == 0:
        return True, None if left < 0 else left + 1
    return False, None if left < 0 and right < 0 else (left, right)


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    """Under autocast a model's RoPE may leave q and k in fp32 beside a narrow v."""
    are_tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if not are_tensors or q.dtype == k.dtype == v.dtype:
        return q, k, v
    kind = q.device.type
    if not torch.is_autocast_enabled(kind) or any(x.dtype not in FLOATS[:3] for x in (q, k, v)):
        return q, k, v
    return tuple([x.to(torch.get_autocast_dtype(kind)) for x in (q, k, v)])


def _reach(causal: bool, window: Any) -> tuple[int | None, int | None]:
    """How many keys a query sees before and after its own place, or None for all."""
    if window is None:
        return None, 0 if causal else None
    if not isinstance(window, (tuple, list)):
        check_int("window", window, 1)
        if not causal:
            fail(
                ValueError,
                f"window must be None unless causal is set, got {as_text(window)}. "
                "For a window on both sides, pass (left, right)",
            )
        return window - 1, 0
    if len(window) != 2:
        fail(ValueError, f"window must be an int or (left, right), got {len(window)} numbers")
    for side in window:
        check_int("each side of window", side, -1)
    left, right = [None if side < 0 or side >= _FAR else side for side in window]
    return left, 0 if causal else right


def _ends(table: Tensor) -> Tensor:
    sequences = Sequences(*table.unbind(1))
    return sequences.position + sequences.length


composite.implement("jagged_attention", attend)
