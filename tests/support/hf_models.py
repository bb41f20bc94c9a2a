"""A small random transformers model with every type of layer, and batches for it."""

import copy

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import SMALL
from tests.support.serving import HEAVY, SLIDING, SPARSE

transformers = pytest.importorskip("transformers")

VOCABULARY = 50
CACHE = (
    "cache"
    if "cache" in transformers.DeepseekV4Model.forward.__annotations__
    else "past_key_values"
)


def tiny_model(device="cpu", layer_types=(HEAVY, SPARSE, SLIDING), **fields):
    sizes = SMALL | {"hidden_size": 32, "num_attention_heads": 2, "head_dim": 16} | fields
    config = transformers.DeepseekV4Config(
        vocab_size=VOCABULARY,
        num_hidden_layers=len(layer_types),
        layer_types=list(layer_types),
        mlp_layer_types=["moe"] * len(layer_types),
        moe_intermediate_size=16,
        n_routed_experts=2,
        num_experts_per_tok=2,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=None,
        attn_implementation="eager",
        experts_implementation="batched_mm",
        **{"hc_mult": 2, "hc_sinkhorn_iters": 2} | sizes | {"index_head_dim": 16},
    )
    model = transformers.DeepseekV4ForCausalLM(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias")):
            torch.nn.init.normal_(parameter)
    return model.to(device).eval()


def patched(model):
    return c128.hf.patch(copy.deepcopy(model))


def documents(lengths, device="cpu"):
    return [torch.randint(1, VOCABULARY, (length,), device=device) for length in lengths]


def padded(texts, side):
    ids = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def packed(texts, **options):
    collator = transformers.DataCollatorWithFlattening(**options)
    batch = collator([{"input_ids": text.tolist()} for text in texts])
    return {k: x.to(texts[0].device) if torch.is_tensor(x) else x for k, x in batch.items()}


def with_gaps(texts, width):
    """Each text in a row of `width` columns, with padding at random places."""
    ids = texts[0].new_zeros(len(texts), width)
    for row, text in zip(ids, texts, strict=True):
        row[torch.randperm(width)[: len(text)].sort().values] = text
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def uncached(model, texts, **options):
    """Without a cache, since transformers 5.17 does not reorder all of its own for beams."""
    outputs = [model.generate(text[None], use_cache=False, **options) for text in texts]
    return torch.cat([output[:, len(text) :] for output, text in zip(outputs, texts, strict=True)])


def func_gradients(model, ids, **options):
    def loss(weights):
        return torch.func.functional_call(model, weights, (ids,), options).logits.square().mean()

    return torch.func.grad(loss)({name: x.detach() for name, x in model.named_parameters()})


def assert_close(actual, expected):
    """transformers' norms and softmaxes are fp32 in any model, so there is no fp64 judge."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
