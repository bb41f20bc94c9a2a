"""Other libraries' variable-length attention, with their signatures, on `jagged_attention`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.attention.varlen import AuxRequest

from c128_inductor._batch.batch import DEFAULT_RATIO, Batch, NamedBatch
from c128_inductor._checks import (
    FLOATS,
    INDICES,
    check_flag,
    check_float,
    check_int,
    check_shape,
    check_tensor,
)
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._functional.jagged import attend, causal_and_window
from c128_inductor._functional.sdpa import narrow_as_sdpa

__all__ = ["AuxRequest", "flash_attn_varlen_func", "varlen_attn"]

# torch 2.11 has no `enable_gqa`, and takes fewer heads of keys without it.
_GQA_NEEDS_FLAG = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """flash-attn 2's function of this name, on any device and in any floating dtype.

    The longest lengths are not needed, and the backward is always deterministic. With
    `return_attn_probs` the result is `(out, lse, empty)`, as flash-attn's is without dropout.
    """
    q, k, v = _checked({"q": q, "k": k, "v": v}, is_paged=block_table is not None)
    check_float("dropout_p", dropout_p, 0)
    check_float("softcap", softcap)
    if softmax_scale is not None:
        check_float("softmax_scale", softmax_scale)
    if return_attn_probs and dropout_p > 0:
        fail(ValueError, "return_attn_probs must be False with dropout: no weights are stored")

    queries = _batch("cu_seqlens_q", cu_seqlens_q, q)
    _check_key_offsets("cu_seqlens_k", cu_seqlens_k, queries)
    if block_table is None:
        keys = _key_batch("cu_seqlens_k", cu_seqlens_k, k, queries)
    else:
        k, v, keys = _from_pages(k, v, block_table, "cu_seqlens_k", cu_seqlens_k.diff())
    score_mod = None
    if alibi_slopes is not None:
        score_mod = _alibi(alibi_slopes, q, cu_seqlens_k.diff() - cu_seqlens_q.diff())
    out, lse = attend(
        q,
        k,
        v,
        offsets=queries,
        kv_offsets=keys,
        scale=softmax_scale,
        softcap=softcap if softcap > 0 else None,
        dropout_p=dropout_p,
        score_mod=score_mod,
        **_mask(window_size, bool(causal)),
    )
    return (out, lse.T.contiguous(), out.new_empty(0)) if return_attn_probs else out


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """`torch.nn.attention.varlen.varlen_attn`, on any device and in any floating dtype.

    The longest lengths are not needed. Keys are never split, whatever `num_splits` is.
    """
    tensors = {"query": query, "key": key, "value": value}
    q, k, v = _checked(tensors, is_paged=block_table is not None)
    check_flag("enable_gqa", enable_gqa)
    if _GQA_NEEDS_FLAG and not enable_gqa and not expect_true(k.shape[-2] == q.shape[1]):
        fail(
            ValueError,
            f"key must have the {as_text(q.shape[1])} heads of query unless enable_gqa is set, "
            f"got {as_text(k.shape[-2])}",
        )
    if return_aux is not None and not isinstance(return_aux, AuxRequest):
        fail(TypeError, f"return_aux must be an AuxRequest, got {type(return_aux).__name__}")
    if num_splits is not None:
        check_int("num_splits", num_splits, 0)

    queries = _batch("cu_seq_q", cu_seq_q, q)
    if seqused_k is not None:
        check_tensor("seqused_k", seqused_k, INDICES, q.device)
        check_shape("seqused_k", seqused_k, [cu_seq_q.shape[0] - 1])
    keys: Batch | None
    if block_table is not None:
        if seqused_k is None:
            fail(ValueError, "seqused_k must be given with block_table, got None")
        k, v, keys = _from_pages(k, v, block_table, "seqused_k", seqused_k)
    else:
        offsets = _check_key_offsets("cu_seq_k", cu_seq_k, queries)
        if seqused_k is None:
            keys = _key_batch("cu_seq_k", offsets, k, queries)
        else:
            _require_within("seqused_k", seqused_k, offsets.diff(), "cu_seq_k")
            keys = NamedBatch("cu_seq_k", offsets, k.shape[0], [DEFAULT_RATIO], seqused_k)
    out, lse = attend(q, k, v, offsets=queries, kv_offsets=keys, scale=scale, **_mask(window_size))
    return (out, lse.T.contiguous()) if return_aux is not None and return_aux.lse else out


def _checked(tensors: dict[str, Tensor], is_paged: bool) -> list[Tensor]:
    """The queries, keys and values as autocast leaves them. Errors use the caller's names."""
    for name, x in tensors.items():
        check_tensor(name, x, FLOATS)
    (q_name, q), (k_name, k), (v_name, v) = [(n, narrow_as_sdpa(x)) for n, x in tensors.items()]
    check_tensor(k_name, k, [q.dtype], q.device)
    check_tensor(v_name, v, [q.dtype], q.device)
    check_shape(q_name, q, ["N", "H", "D"])
    rows = ["pages", "page_size"] if is_paged else ["M"]
    check_shape(k_name, k, [*rows, "H_kv", q.shape[2]], " beside block_table" if is_paged else "")
    check_shape(v_name, v, [*k.shape[:-1], "D_v"])
    return [q, k, v]


def _batch(name: str, offsets: Tensor, x: Tensor) -> Batch:
    check_tensor(name, offsets, INDICES, x.device)
    return NamedBatch(name, offsets, x.shape[0], [DEFAULT_RATIO])


def _check_key_offsets(name: str, offsets: Any, queries: Batch) -> Tensor:
    check_tensor(name, offsets, INDICES, queries.offsets.device)
    check_shape(name, offsets, queries.offsets.shape, f" as {queries._name} has")
    return offsets


def _key_batch(name: str, offsets: Tensor, k: Tensor, queries: Batch) -> Batch | None:
    """None if the keys lie as the queries do, which saves planning them."""
    if offsets is queries.offsets and k.shape[0] == queries.rows:
        return None
    return _batch(name, offsets, k)


def _require_within(name: str, lengths: Tensor, room: Tensor | int, room_name: str) -> None:
    message = f"{name} must give lengths between 0 and the room that {room_name} has"
    torch.ops.c128.require((lengths >= 0) & (lengths <= room), message)


def _from_pages(
    k: Tensor, v: Tensor, block_table: Tensor, name: str, lengths: Tensor
) -> tuple[Tensor, Tensor, Batch]:
    """Packed copies of the pages in each row of `block_table`, and their batch."""
    check_tensor("block_table", block_table, INDICES, k.device)
    check_shape("block_table", block_table, [lengths.shape[0], "pages"])
    (count, width), (pages, page_size) = block_table.shape, k.shape[:2]
    _require_within(name, lengths, width * page_size, "block_table")
    # A row may hold anything after its sequence's last page.
    is_used = torch.arange(width, device=k.device) * page_size < lengths.unsqueeze(1)
    numbers = block_table.where(is_used, 0).flatten()
    message = "block_table must list only pages that the keys have"
    torch.ops.c128.require((numbers >= 0) & (numbers < pages), message)
    k, v = (x[numbers].flatten(0, 1) for x in (k, v))
    offsets = torch.arange(count + 1, device=k.device) * (width * page_size)
    return k, v, Batch(offsets, k.shape[0], lengths=lengths)


def _mask(window_size: Sequence[int], causal: bool = False) -> dict[str, Any]:
    """`attend`'s `causal` and `window`. To FlashAttention any negative size means no limit."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        fail(TypeError, "window_size must be a pair of ints, (left, right)")
    for size in window_size:
        check_int("window_size", size, -(2**63))
    left, right = (max(size, -1) for size in window_size)
    causal, window = causal_and_window(left, 0 if causal else right)
    return {"causal": causal, "window": window}


def _alibi(slopes: Tensor, q: Tensor, shifts: Tensor) -> Callable[..., Tensor]:
    """A bias of `-slope · distance`, where query `i` lies at key `i + shifts[b]`."""
    check_tensor("alibi_slopes", slopes, FLOATS, q.device)
    shape = [shifts.shape[0], q.shape[1]]
    check_shape("alibi_slopes", slopes, shape[1:] if slopes.dim() == 1 else shape)
    slopes = slopes.detach().expand(shape)  # flash-attn gives them no gradient

    def add_bias(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score - slopes[b, h] * (q_idx + shifts[b] - kv_idx).abs()

    return add_bias
