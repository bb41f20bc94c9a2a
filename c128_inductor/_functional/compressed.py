"""The public functions: each checks its arguments, packs them and calls an op.

Shapes are given for a packed batch: B sequences, N rows, H heads, D channels, ratio R and
P rotary channels. For a jagged batch read `[B, j]` for `[N]`, and for a dense one `[B, T]`.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Form, form_of
from c128_inductor._cache.layer import LayerCache, check_cache
from c128_inductor._checks import (
    FLOATS,
    INDICES,
    MAX_ROWS,
    check_float,
    check_int,
    check_no_tangent,
    check_rotary_width,
    check_shape,
    check_tensor,
)
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._ops import composite
from c128_inductor._ops.attention import attention_forward
from c128_inductor._ops.compressor import compress_forward
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.compressor.paged.records import span_of


def compress(
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    *,
    offsets: Tensor | Batch | None = None,
    overlap: bool = False,
    out_dtype: torch.dtype | None = None,
    cache: LayerCache | None = None,
) -> Tensor:
    """Pool each whole group of R tokens into an entry, channel by channel.

        entry[i] = Σ_j softmax_j(score[iR + j] + ape[j]) · kv[iR + j]

    Args:
        kv, score: `[N, D]`, read in place.
        ape: `[R, D]`, the bias of each place in a group; their dtype or fp32.
        offsets: `[B + 1]` or a `Batch`, for a packed batch.
        overlap: the inputs are 2D wide, and an entry pools 2R rows: the first D channels of the
            group before its own, and the last D of its own.
        out_dtype: by default that of `kv`.
        cache: `cache[layer]`, beside a batch from `Cache.extend`. The result is then the entries
            that the new tokens close, in order, and zeros. It has no gradient.

    Returns:
        Packed: every sequence's entries in order, then zeros, `N // R + 2` rows in all.
        Jagged: a NestedTensor with a new ragged dimension. Dense: `[B, T // R, D]`.
    """
    check_tensor("kv", kv, FLOATS)
    check_tensor("score", score, [kv.dtype], kv.device)
    check_tensor("ape", ape, [d for d in FLOATS if d in (kv.dtype, torch.float32)], kv.device)
    check_shape("ape", ape, ["R", "D"])
    ratio = operator.index(ape.shape[0])  # a constant of the kernel, even among dynamic shapes
    check_int("the row count of ape", ratio, 1)
    out_dtype = kv.dtype if out_dtype is None else out_dtype
    if out_dtype not in FLOATS or (out_dtype == torch.float64 and kv.dtype != torch.float64):
        fail(
            TypeError,
            f"out_dtype must be float16, bfloat16, float32 or the dtype of kv, got {out_dtype}",
        )

    check_cache(offsets, cache)
    form = form_of("kv", kv, ["D"], offsets, ratio)
    kv = form.pack("kv", kv, "D")
    score = form.pack("score", score, kv.shape[1])
    check_shape("ape", ape, ["R", kv.shape[1]])
    if overlap and not expect_true(kv.shape[1] % 2 == 0):
        fail(ValueError, f"kv must have an even width for overlap, got {as_text(kv.shape[1])}")
    check_no_tangent(kv=kv, score=score, ape=ape)
    if cache is not None:
        return cache._compress(form.batch, kv, score, ape, bool(overlap), out_dtype)
    dtype_name = str(out_dtype).removeprefix("torch.")

    def pool(kv: Tensor, score: Tensor, table: Tensor, rows: int) -> Tensor:
        return compress_forward(
            kv=kv,
            score=score,
            ape=ape,
            table=table,
            rows=rows,
            out_dtype=dtype_name,
            overlap=bool(overlap),
        )

    span = span_of(ratio, bool(overlap))
    entries = form.batch._pool(pool, kv, score, ratio, span, form.entry_rows(ratio))
    return form.unpack_entries(entries, ratio)


def compressed_attention(
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None = None,
    *,
    offsets: Tensor | Batch | None = None,
    ratio: int | None = None,
    window: int = 128,
    sink: Tensor | None = None,
    scale: float | None = None,
    q_norm_eps: float | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    indices: Tensor | None = None,
    return_lse: bool = False,
    cache: LayerCache | None = None,
) -> Any:
    """Attend, in one softmax, to the last `window` tokens and to every completed entry.

    The token at position t sees its sequence's tokens `t - window + 1 .. t`, and its entries
    `i < (t + 1) // ratio`. All heads share the keys, and each key is its own value.

    Args:
        q: `[N, H, D]`.
        kv: `[N, D]`.
        entries: laid out as `compress` returns them, and given with their `ratio`.
        offsets: `[B + 1]` or a `Batch`, for a packed batch.
        sink: `[H]`, one more logit for each head, not scaled, whose value is zero.
        scale: of the logits; by default `D ** -0.5`.
        q_norm_eps: first divide each head's query by `sqrt(mean(q²) + q_norm_eps)`.
        rope: `(cos, sin)`, each `[N, P / 2]`. Then rotate the query, and the output back.
            They get no gradient.
        indices: `[N, K]`: see only these entries, numbered within the sequence and each listed
            once. -1 is none, and so is an entry that the token cannot see yet.
        return_lse: also return the log of the softmax's denominator, `[N, H]` in fp32.
        cache: `cache[layer]`, beside a batch from `Cache.extend`. `kv` and `entries` are then the
            new ones, which it stores. The results have no gradient.

    Returns:
        The output `[N, H, D]`, or `(output, lse)`. Padding rows are zero.
    """
    check_tensor("q", q, FLOATS)
    check_tensor("kv", kv, [q.dtype], q.device)
    check_int("window", window, 1)
    if ratio is not None:
        check_int("ratio", ratio, 1)
    if entries is not None and ratio is None:
        fail(ValueError, "ratio must be given with entries, got None")
    ratio = None if entries is None else ratio

    check_cache(offsets, cache)
    form = form_of("q", q, ["H", "D"], offsets, ratio)
    q = form.pack("q", q, "H", "D")
    heads, channels = q.shape[1:]
    kv = form.pack("kv", kv, channels)
    if entries is not None and ratio is not None:
        check_tensor("entries", entries, [q.dtype], q.device)
        entries = form.pack_entries("entries", entries, ratio, channels)
    if indices is not None:
        if entries is None:
            fail(ValueError, "entries must be given with indices, got None")
        check_tensor("indices", indices, INDICES, q.device)
        indices = form.pack("indices", indices, "K")
    if sink is not None:
        check_tensor("sink", sink, FLOATS, q.device)
        check_shape("sink", sink, [heads])
    cos, sin, scale = query_options(form, q, scale, q_norm_eps, rope)
    check_no_tangent(q=q, kv=kv, entries=entries, sink=sink)

    options = Options(
        sink=sink,
        cos=cos,
        sin=sin,
        ratio=1 if ratio is None else ratio,
        window=min(window, MAX_ROWS),
        scale=scale,
        q_norm_eps=q_norm_eps,
        indices=indices,
    )
    if cache is not None:
        out, lse = cache._attend(form.batch, q, kv, entries, options)
    else:
        kv, table = form.batch._keys(kv, window - 1, ratio)
        out, lse = attention_forward(options, q=q, kv=kv, entries=entries, table=table)
    return (form.unpack(out), form.unpack(lse)) if return_lse else form.unpack(out)


def query_options(
    form: Form,
    q: Tensor,
    scale: float | None,
    q_norm_eps: float | None,
    rope: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor | None, Tensor | None, float]:
    """Check what turns a packed q into logits, and return `cos`, `sin` and the scale."""
    channels = q.shape[2]
    check_int("the channel count of q", channels, 1)
    if scale is not None:
        check_float("scale", scale)
    if q_norm_eps is not None:
        check_float("q_norm_eps", q_norm_eps, 0)
    cos = sin = None
    if rope is not None:
        if not isinstance(rope, (tuple, list)) or len(rope) != 2:
            fail(TypeError, f"rope must be the pair (cos, sin), got {type(rope).__name__}")
        check_tensor("cos", rope[0], FLOATS, q.device)
        check_tensor("sin", rope[1], FLOATS, q.device)
        cos = form.pack("cos", rope[0], "P / 2").detach()
        sin = form.pack("sin", rope[1], cos.shape[1]).detach()
        check_rotary_width(cos.shape[1], channels)
    return cos, sin, channels**-0.5 if scale is None else scale


def rope_of(cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The `rope` argument, from the two that stand for it in a schema."""
    if (cos is None) != (sin is None):
        raise ValueError("cos and sin must be given together, got one of them")
    return None if cos is None or sin is None else (cos, sin)


def _attention_op(cos: Tensor | None, sin: Tensor | None, **arguments: Any) -> Any:
    return compressed_attention(**arguments, rope=rope_of(cos, sin), return_lse=True)


composite.implement("compress", compress)
composite.implement("compressed_attention", _attention_op)
