"""What runs in place of the `forward` of PyTorch's attention modules, on a jagged batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from c128_inductor._batch.forms import Form, form_of
from c128_inductor._checks import FLOATS, check_tensor
from c128_inductor._compat import encoder_blocks, fail
from c128_inductor._functional.jagged import attend


def jagged_forward_of(forward: Any) -> Callable[..., Any] | None:
    """The replacement for a module's bound `forward`, if that is PyTorch's and needs one."""
    replacements: dict[Any, Callable[..., Any]] = {
        nn.MultiheadAttention.forward: _multihead_attention,
        nn.Transformer.forward: _transformer,
        nn.TransformerEncoder.forward: _encoder,
        nn.TransformerEncoderLayer.forward: _encoder_layer,
    }
    replacement = replacements.get(getattr(forward, "__func__", None))
    return None if replacement is None else functools.partial(replacement, forward.__self__)


def _transformer(
    model: nn.Transformer,
    src: Tensor,
    tgt: Tensor,
    src_mask: Tensor | None = None,
    tgt_mask: Tensor | None = None,
    memory_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    tgt_key_padding_mask: Tensor | None = None,
    memory_key_padding_mask: Tensor | None = None,
    src_is_causal: bool | None = None,
    tgt_is_causal: bool | None = None,
    memory_is_causal: bool = False,
) -> Tensor:
    """Without `batch_first`, its own `forward` takes the lengths for counts of sequences."""
    memory = model.encoder(
        src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
    )
    return model.decoder(
        tgt,
        memory,
        tgt_mask=tgt_mask,
        memory_mask=memory_mask,
        tgt_key_padding_mask=tgt_key_padding_mask,
        memory_key_padding_mask=memory_key_padding_mask,
        tgt_is_causal=tgt_is_causal,
        memory_is_causal=memory_is_causal,
    )


def _encoder(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    _refuse_padding_mask("src_key_padding_mask", src_key_padding_mask)
    return nn.TransformerEncoder.forward(encoder, src, mask, None, is_causal)


def _encoder_layer(
    layer: nn.TransformerEncoderLayer,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Compiled for inference by torch 2.11, the layer's own `forward` calls a dense fused op."""
    _refuse_padding_mask("src_key_padding_mask", src_key_padding_mask)
    attention, feed_forward = encoder_blocks(layer, src_mask, is_causal)
    for norm, block in (layer.norm1, attention), (layer.norm2, feed_forward):
        src = src + block(norm(src)) if layer.norm_first else norm(src + block(src))
    return src


def _refuse_padding_mask(name: str, mask: Tensor | None) -> None:
    if mask is not None:
        fail(ValueError, f"{name} must be None beside a jagged batch, got a mask")


def _multihead_attention(
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = False,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, None]:
    """The queries, the keys or both are jagged. No attention weights are returned."""
    for name, x in ("query", query), ("key", key), ("value", value):
        check_tensor(name, x, FLOATS)
    _refuse_padding_mask("key_padding_mask", key_padding_mask)
    if attn_mask is not None and not is_causal:  # `is_causal` promises that the mask is causal
        fail(ValueError, "attn_mask must be None beside a jagged batch, unless is_causal is set")
    if need_weights:
        fail(ValueError, "need_weights must be False beside a jagged batch, got True")
    has_added_keys = module.bias_k is not None or module.add_zero_attn
    if is_causal and has_added_keys:
        # In PyTorch, whether a query then sees the added keys depends on `need_weights`.
        fail(
            ValueError,
            "is_causal must be False beside a jagged batch with add_bias_kv or add_zero_attn",
        )

    is_self_attention = key is query
    if not module.batch_first:
        query, key, value = (_swap_if_dense(x) for x in (query, key, value))
    form = form_of("query", query, ["E"], None, None)
    kv_form = form if is_self_attention else form_of("key", key, ["E"], None, None)
    inputs = [
        _zero_padding(form, form.pack("query", query, module.embed_dim)),
        _zero_padding(kv_form, kv_form.pack("key", key, module.kdim)),
        _zero_padding(kv_form, kv_form.pack("value", value, module.vdim)),
    ]
    q, k, v = _project(module, inputs)

    dropout_p = module.dropout if module.training else 0.0
    out, lse = attend(
        q,
        k,
        v,
        offsets=form.batch,
        kv_offsets=None if is_self_attention else kv_form.batch,
        causal=bool(is_causal),
        dropout_p=dropout_p,
        align_ends=False,
    )
    if has_added_keys:
        out = _with_added_keys(module, q, out, lse, dropout_p)
    out = F.linear(out.flatten(1), module.out_proj.weight, module.out_proj.bias)
    out = form.unpack(_zero_padding(form, out))
    return out if module.batch_first else _swap_if_dense(out), None


def _swap_if_dense(x: Tensor) -> Tensor:
    """Between `[T, B, E]` and `[B, T, E]`. A jagged batch always has its sequences first."""
    return x if x.is_nested or x.dim() != 3 else x.transpose(0, 1)


def _zero_padding(form: Form, x: Tensor) -> Tensor:
    """NaN in padding would reach the gradients of the projections' weights."""
    return x.where(form.batch._locate()[1].unsqueeze(1), 0)


def _project(module: nn.MultiheadAttention, inputs: list[Tensor]) -> list[Tensor]:
    """The queries, keys and values, each `[N, H, D]`."""
    if module.in_proj_weight is None:
        weights = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
    else:
        weights = module.in_proj_weight.chunk(3)
    biases = [None] * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    return [
        F.linear(x, weight, bias).view(x.shape[0], module.num_heads, module.head_dim)
        for x, weight, bias in zip(inputs, weights, biases, strict=True)
    ]


def _with_added_keys(
    module: nn.MultiheadAttention, q: Tensor, out: Tensor, lse: Tensor, dropout_p: float
) -> Tensor:
    """Extend the softmax by the keys of `add_bias_kv` and `add_zero_attn`."""
    logits = [lse, torch.zeros_like(lse)] if module.add_zero_attn else [lse]
    if module.bias_k is None or module.bias_v is None:
        return (out * torch.stack(logits).softmax(0)[0].unsqueeze(2)).to(out.dtype)
    key, value = (x.view(q.shape[1:]).to(lse.dtype) for x in (module.bias_k, module.bias_v))
    logits.append((q * key).sum(2) * module.head_dim**-0.5)
    weights = torch.stack(logits).softmax(0).unsqueeze(3)
    return (out * weights[0] + value * F.dropout(weights[-1], dropout_p)).to(out.dtype)
