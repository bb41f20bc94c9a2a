"""Compressed attention, over a window of tokens and the entries before it.

Shapes are given for a packed batch: B sequences, N rows, H heads, D channels, ratio R and
P rotary channels. For a jagged batch read `[B, j]` for `[N]`, and for a dense one `[B, T]`.
"""

from typing import Any

from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Form, form_of
from c128_inductor._batch.options import AttentionOptions
from c128_inductor._cache.layer import LayerCache
from c128_inductor._checks import (
    FLOATS,
    INDICES,
    MAX_ROWS,
    check_float,
    check_int,
    check_int32,
    check_rotary_width,
    check_sink,
    check_tensor,
)
from c128_inductor._compat import as_text, fail
from c128_inductor._functional.binding import bind
from c128_inductor._functional.once import pack_once
from c128_inductor._functional.provenance import settings_of
from c128_inductor._ops import composite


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
    offsets = bind("compressed_attention", offsets, cache)
    if ratio is not None:
        check_int32("ratio", ratio, 1)
    if entries is None:
        ratio = None
    elif ratio is None:
        fail(ValueError, "ratio must be given with entries, got None")
    else:
        _check_made_at("entries", entries, ratio)
    given = q, kv, entries, indices, *_pair(rope), sink, ratio, window, scale, q_norm_eps
    form, q, kv, entries, indices, cos, sin = pack_once(_pack, offsets, *given)

    options = AttentionOptions(
        sink=sink,
        cos=None if cos is None else cos.detach(),
        sin=None if sin is None else sin.detach(),
        ratio=1 if ratio is None else ratio,
        window=min(window, MAX_ROWS),
        scale=_scale_of(q, scale),
        q_norm_eps=q_norm_eps,
        indices=indices,
    )
    out, lse = form.batch._attend(q, kv, entries, options)
    return (form.unpack(out), form.unpack(lse)) if return_lse else form.unpack(out)


def _pack(
    offsets: Tensor | Batch | None,
    q: Tensor,
    kv: Tensor,
    entries: Tensor | None,
    indices: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    sink: Tensor | None,
    ratio: int | None,
    window: int,
    scale: float | None,
    q_norm_eps: float | None,
) -> tuple[Any, ...]:
    check_tensor("q", q, FLOATS)
    check_tensor("kv", kv, [q.dtype], q.device)
    check_int("window", window, 1)
    form = form_of("q", q, ["H", "D"], offsets, ratio)
    q = form.pack("q", q, "H", "D")
    _, heads, channels = q.shape
    kv = form.pack("kv", kv, channels)
    if entries is not None and ratio is not None:
        check_tensor("entries", entries, [q.dtype], q.device)
        entries = form.pack_entries("entries", entries, ratio, channels)
    if indices is not None:
        if entries is None:
            fail(ValueError, "entries must be given with indices, got None")
        check_tensor("indices", indices, INDICES, q.device)
        indices = form.pack("indices", indices, "K")
    check_sink(sink, heads, q.device)
    return form, q, kv, entries, indices, *_pack_query_options(form, q, cos, sin, scale, q_norm_eps)


def pack_entries(form: Form, name: str, entries: Tensor, ratio: int, channels: int) -> Tensor:
    _check_made_at(name, entries, ratio)
    return form.pack_entries(name, entries, ratio, channels)


def _check_made_at(name: str, entries: Tensor, ratio: int) -> None:
    """Refuse entries that `compress` returned for another ratio.

    Spare rows are allowed, so the shape of any other tensor cannot show that its ratio is wrong.
    """
    if (made_at := settings_of(entries).get("ratio", ratio)) != ratio:
        fail(
            ValueError,
            f"ratio must be {as_text(made_at)}, at which {name} was made, got {as_text(ratio)}",
        )


def query_options(
    form: Form,
    q: Tensor,
    scale: float | None,
    q_norm_eps: float | None,
    rope: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor | None, Tensor | None, float]:
    """Check the options that apply to a packed `q`, and return `cos`, `sin` and the scale."""
    cos, sin = _pack_query_options(form, q, *_pair(rope), scale, q_norm_eps)
    if cos is not None:
        cos, sin = cos.detach(), sin.detach()
    return cos, sin, _scale_of(q, scale)


def _pair(rope: Any) -> tuple[Any, Any]:
    """`cos` and `sin`, which are None only if `rope` is."""
    if rope is None:
        return None, None
    if not isinstance(rope, (tuple, list)) or len(rope) != 2:
        fail(TypeError, f"rope must be the pair (cos, sin), got {type(rope).__name__}")
    if rope[0] is None:
        fail(TypeError, "cos must be a tensor, got NoneType")
    return rope[0], rope[1]


def _pack_query_options(
    form: Form, q: Tensor, cos: Any, sin: Any, scale: float | None, q_norm_eps: float | None
) -> tuple[Any, Any]:
    channels = q.shape[2]
    check_int("the channel count of q", channels, 1)
    if scale is not None:
        check_float("scale", scale)
    if q_norm_eps is not None:
        check_float("q_norm_eps", q_norm_eps, 0)
    if cos is not None:
        check_tensor("cos", cos, FLOATS, q.device)
        check_tensor("sin", sin, FLOATS, q.device)
        cos = form.pack("cos", cos, "P / 2")
        sin = form.pack("sin", sin, cos.shape[1])
        check_rotary_width(cos.shape[1], channels)
    return cos, sin


def _scale_of(q: Tensor, scale: float | None) -> float:
    return q.shape[2] ** -0.5 if scale is None else scale


def rope_of(cos: Tensor | None, sin: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The `rope` argument, which an op's schema spells as `cos` and `sin`."""
    if (cos is None) != (sin is None):
        raise ValueError("cos and sin must be given together, got one of them")
    return None if cos is None or sin is None else (cos, sin)


def _attention_op(cos: Tensor | None, sin: Tensor | None, **arguments: Any) -> Any:
    return compressed_attention(**arguments, rope=rope_of(cos, sin), return_lse=True)


composite.implement("compressed_attention", _attention_op)
