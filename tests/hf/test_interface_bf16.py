"""`attn_implementation="c128"` in bf16, which the fast kernels serve.

The judge is fp32, since transformers' norms and softmaxes are never wider. Each mod and head size
costs a GPU a compile, so few cases take `device`.
"""

import copy

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.hf_models import documents
from tests.support.hf_ordinary import batch_of, each_alone, eager_and_ours, with_gradients

LENGTHS = (150, 1, 70, 9)  # the first spans tiles


def assert_trains_accurately(eager, ours, forms, device="cpu", wrap=lambda model: model):
    texts = documents(LENGTHS, device)

    def results(model, logits):
        found = with_gradients(model, logits)
        logits = found.pop("logits")
        return {"logits": logits, "gradients": torch.cat([x.flatten() for x in found.values()])}

    judges = eager.bfloat16(), copy.deepcopy(eager).float()
    plain, exact = (results(model, each_alone(model, texts)) for model in judges)
    call = wrap(ours.bfloat16())
    for form in forms:
        batch, is_token = batch_of(texts, form)
        logits = call(**batch, use_cache=False)[0][is_token]
        assert_accurate(results(ours, logits), plain, exact, each_row=False)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "modernbert"])
def test_a_packed_batch_trains_accurately(name):
    assert_trains_accurately(*eager_and_ours(name), ["position_ids"])


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_every_form_of_batch_trains_accurately(name, device):
    forms = "left", "right", "position_ids", "cu_seq_lens", "packed and padded"
    assert_trains_accurately(*eager_and_ours(name, device), forms, device)


def test_t5s_encoder_trains_accurately_with_its_table_of_distances(device):
    """The activation is smooth, since a ReLU that rounding flips would dominate either error."""
    eager, ours = eager_and_ours("t5", device, d_kv=64, feed_forward_proj="gated-gelu")
    assert_trains_accurately(eager.encoder, ours.encoder, ["right"], device)


@pytest.mark.slow
def test_a_padded_batch_trains_accurately_when_compiled(device):
    eager, ours = eager_and_ours("qwen3", device, num_hidden_layers=1)
    assert_trains_accurately(
        eager, ours, ["left"], device, lambda model: torch.compile(model, fullgraph=True)
    )


@torch.no_grad()
def test_a_padded_batch_goes_on_accurately_from_its_cache(device):
    eager, ours = (model.bfloat16() for model in eager_and_ours("qwen3", device))
    texts = documents((150, 2, 70), device)
    batch, _ = batch_of(texts, "left")
    cache = ours(**{name: x[:, :-1] for name, x in batch.items()}).past_key_values
    last = {name: batch[name][:, -1:] for name in ("input_ids", "position_ids")}
    logits = ours(**batch | last, past_key_values=cache).logits[:, 0]
    plain, exact = (
        {"logits": torch.stack([model(text[None]).logits[0, -1] for text in texts])}
        for model in (eager, copy.deepcopy(eager).float())
    )
    assert_accurate({"logits": logits}, plain, exact, each_row=False)
