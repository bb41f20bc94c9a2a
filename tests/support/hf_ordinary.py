"""Small random transformers models with ordinary attention, and the ways to batch their texts."""

import copy

import pytest
import torch

import c128_inductor as c128
from tests.support.hf_models import VOCABULARY, packed, padded

transformers = pytest.importorskip("transformers")

WINDOW = 6
LENGTHS = (13, 1, 22, 5)

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

# Each model's task, and the fields that give it what sets its attention apart.
MODELS = {
    "qwen3": ("CausalLM", _GROUPED),
    "gemma2": ("CausalLM", _GROUPED | _SLIDING | {"attn_logit_softcapping": 1.5}),
    "gpt_oss": ("CausalLM", _GROUPED | _SLIDING | _EXPERTS | {"num_local_experts": 2}),
    "deepseek_v3": (
        "CausalLM",
        {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
        | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    ),
    "modernbert": (
        "MaskedLM",
        {"local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2}
        | {"num_attention_heads": 2, "hidden_size": 128},
    ),
    "gpt2": ("CausalLM", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "bert": ("MaskedLM", _NO_DROPOUT),
    "llama4_text": (
        "CausalLM",
        _GROUPED
        | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 16}
        | {"attn_temperature_tuning": False},
    ),
    "t5": (
        "Seq2SeqLM",
        {"d_kv": 16, "d_ff": 16, "num_decoder_layers": 2, "dropout_rate": 0.0}
        | {"decoder_start_token_id": 0, "relative_attention_num_buckets": 8},
    ),
    "bart": (
        "Seq2SeqLM",
        {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.2, "dropout": 0.0}
        | {"decoder_start_token_id": 1, "forced_eos_token_id": None}
        | {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16},
    ),
}
DECODERS = ("qwen3", "gemma2", "gpt_oss", "deepseek_v3")


def eager_and_ours(name, device="cpu", **fields):
    """A model with transformers' eager attention, and a patched copy."""
    task, own = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **_SHARED | own | fields)
    build = getattr(transformers, f"AutoModelFor{task}").from_config
    eager = build(config, attn_implementation="eager").to(device).eval()
    return eager, c128.hf.patch(copy.deepcopy(eager))


def batch_of(texts, form):
    """A model's arguments, and where the texts' tokens lie in them. The padding is token 0."""
    if form in ("left", "right", "gaps"):
        ids = padded(texts, "right" if form == "right" else "left")["input_ids"]
        if form == "gaps":
            ids = torch.cat([ids[:, :-3], 0 * ids[:, :2], ids[:, -3:], 0 * ids[:, :1]], dim=1)
        positions = ((ids != 0).cumsum(1) - 1).clamp(min=0)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "position_ids": positions}
    elif form == "packed and padded":
        rows = [packed(texts[:2]), packed(texts[2:])]
        batch = padded([row["input_ids"][0] for row in rows], "right")
        positions = padded([row["position_ids"][0] for row in rows], "right")
        batch["position_ids"] = positions["input_ids"]
    else:
        batch = packed(texts, return_flash_attn_kwargs=form == "cu_seq_lens")
        del batch["labels"]
    return batch, batch["input_ids"] != 0


def each_alone(model, texts):
    return torch.cat([model(text[None])[0][0] for text in texts])


def with_gradients(model, logits):
    """The logits, and the parameters' gradients for a fixed gradient of theirs."""
    model.zero_grad()
    weights = torch.arange(logits.numel(), device=logits.device).view_as(logits) % 7 - 3
    (logits * weights).mean().backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": logits.detach(), **found}
