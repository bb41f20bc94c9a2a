"""`attn_implementation="c128"`: transformers' attention interface, served by `jagged_attention`."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from c128_inductor._checks import FLOATS, check_sizes, check_tensor, show
from c128_inductor._compat import expect_true, fail
from c128_inductor._functional.jagged import causal_and_window, jagged_attention
from c128_inductor._functional.sdpa import narrow_as_sdpa
from c128_inductor.hf._mask import Marks, Mask, make_mask
from c128_inductor.hf._mods import Term, mods_of, term_of

NAME = "c128"
POSITIONS = "c128_position_ids"  # the name under which `patch` hands them to the layers

# Arguments that change what attention computes, and what each is.
_REFUSED = {
    "indices": "a sparse model's selection of keys",
    "block_indices": "a sparse model's selection of blocks",
    "head_mask": "a factor for each head's weights",
    "sinks": "a model's own kind of sink",
    "write_index": "the paged cache of continuous batching",
}


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, T, D]`, and gives `[B, T, H, D]` and no weights."""
    _check_arguments(kwargs)
    check_sizes("query", query.shape, ["B", "H", "T", "D"])
    rows, heads, queries, _ = query.shape
    check_sizes("key", key.shape, [rows, "H_kv", "T_kv", "D"])
    shape = rows, heads, queries, key.shape[2]

    mask = _mask_for(module, attention_mask, shape, query.device, kwargs.get("is_causal"))
    layout = mask.layout(_marks(module, mask, mask is attention_mask, kwargs))
    biases = _biases(module, position_bias, shape)
    conditions: list[Term] = []
    if isinstance(attention_mask, Tensor):
        check_tensor("attention_mask", attention_mask, [torch.bool, *FLOATS], query.device)
        terms = conditions if attention_mask.dtype == torch.bool else biases
        terms.append(term_of("attention_mask", attention_mask, shape))
    score_mod, mask_mod = mods_of(mask, layout, biases, conditions)

    causal, window = causal_and_window(mask.left, mask.right)
    q, k, v = (narrow_as_sdpa(x).transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    out = jagged_attention(
        q,
        k,
        v,
        offsets=layout.queries,
        kv_offsets=layout.keys,
        causal=causal,
        window=window,
        sink=s_aux,
        scale=scaling,
        softcap=softcap,
        dropout_p=dropout,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    return out.view(rows, queries, heads, value.shape[3]), None


def _check_arguments(kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions"):
        fail(ValueError, f'"{NAME}" attention has no output_attentions: it never forms the weights')
    for name, meaning in _REFUSED.items():
        if kwargs.get(name) is not None:
            fail(ValueError, f'"{NAME}" attention takes no {name}, which is {meaning}')


def _mask_for(
    module: nn.Module, given: Any, shape: tuple[int, ...], device: torch.device, is_causal: Any
) -> Mask:
    rows, _, queries, keys = shape
    if isinstance(given, Mask):
        if not all(
            expect_true(a == b) for a, b in zip(given.sizes, (rows, queries, keys), strict=True)
        ):
            fail(
                ValueError,
                f"attention_mask is for {show(given.sizes)} rows, queries and keys, and "
                f"{type(module).__name__} has {show([rows, queries, keys])}",
            )
        return given
    if given is not None and not isinstance(given, Tensor):
        fail(TypeError, f"attention_mask must be a tensor, got a {type(given).__name__}")
    # As in transformers' SDPA, a layer's own flag counts only if the model gives it no mask.
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    is_causal = is_causal and given is None and queries > 1
    function = causal_mask_function if is_causal else bidirectional_mask_function
    return Mask((rows, queries, keys), device, function)


def _marks(module: nn.Module, mask: Mask, is_models_mask: bool, kwargs: dict[str, Any]) -> Marks:
    bounds, key_bounds = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if mask.right < 0 and (mask.sizes[1] != mask.sizes[2] or _is_cross_attention(module)):
        if bounds is not None:
            fail(ValueError, "cross attention takes no cu_seq_lens_q: pad the batch instead")
        return Marks()
    if key_bounds is not None and key_bounds is not bounds:
        message = "cu_seq_lens_k must equal cu_seq_lens_q"
        if bounds is None or not expect_true(bounds.numel() == key_bounds.numel()):
            fail(ValueError, message)
        torch.ops.c128.require(bounds == key_bounds, message)
    if not is_models_mask:  # a mask tensor says everything, and an image's positions mark nothing
        return Marks(bounds)
    positions = kwargs.get(POSITIONS, kwargs.get("position_ids"))
    return Marks(bounds, _per_token(positions, mask), _per_token(kwargs.get("seq_idx"), mask))


def _per_token(marks: Any, mask: Mask) -> Tensor | None:
    """Some models have positions of another shape, such as an image's rows and columns."""
    rows, queries, _ = mask.sizes
    fits = isinstance(marks, Tensor) and marks.dim() == 2 and marks.shape[1] == queries
    return marks if fits and (marks.shape[0] == rows or marks.shape[0] == 1) else None


def _is_cross_attention(module: nn.Module) -> bool:
    """For a layer that is not causal. Its mask does not tell, and models name it in three ways."""
    flags = getattr(module, "is_cross_attention", False), getattr(module, "is_decoder", False)
    return any(flags) or "Cross" in type(module).__name__


def _biases(module: nn.Module, bias: Tensor | None, shape: tuple[int, ...]) -> list[Term]:
    if bias is None:
        return []
    if not hasattr(module, "c128_hook") or bias.dim() != 2:
        return [term_of("position_bias", bias, shape)]
    if bias.shape[0] == 0:  # the two forms that `_switch.py` gives T5's bias
        return []
    last_query = torch.full((1,), shape[2] - 1, device=bias.device)
    return [lambda row, head, query, key: bias[head, key - query + last_query[0]]]
