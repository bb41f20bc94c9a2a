"""A patched model's `generate` and its cache, judged by the unpatched model on each prompt."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.harness import assert_same_bits
from tests.support.hf_models import (
    assert_close,
    documents,
    packed,
    padded,
    patched,
    tiny_model,
    transformers,
)
from tests.support.serving import HEAVY, SPARSE

CACHE = (
    "cache"
    if "cache" in transformers.DeepseekV4Model.forward.__annotations__
    else "past_key_values"
)


def uncached(model, texts, **options):
    """Without a cache, since transformers 5.17 does not reorder all of its own for beams."""
    outputs = [model.generate(text[None], use_cache=False, **options) for text in texts]
    return torch.cat([output[:, len(text) :] for output, text in zip(outputs, texts, strict=True)])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3, "num_return_sequences": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 50},
    ],
    ids=str,
)
def test_left_padded_prompts_generate_as_each_does_alone(device, options):
    model, texts = tiny_model(device), documents([251, 1, 124], device)
    ours = patched(model).generate(**padded(texts, "left"), max_new_tokens=8, **options)
    beams = {name: value for name, value in options.items() if name.startswith("num_")}
    assert_same_bits(ours[:, 251:], uncached(model, texts, max_new_tokens=8, **beams))


def test_sampling_draws_the_same_tokens_from_the_same_seed():
    model, texts = tiny_model(), documents([124])
    options = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 8}
    torch.manual_seed(1)
    ours = patched(model).generate(texts[0][None], **options)
    torch.manual_seed(1)
    assert_same_bits(ours[:, 124:], uncached(model, texts, **options))


def test_drafts_that_are_rejected_leave_no_trace():
    model, text = tiny_model(), documents([12])[0].repeat(10)
    if getattr(model, "_is_stateful", False):
        pytest.skip("this release of transformers allows the model no drafts")
    ours = patched(model).generate(text[None], max_new_tokens=20, prompt_lookup_num_tokens=10)
    assert_same_bits(ours[:, 120:], uncached(model, [text], max_new_tokens=20))


def test_a_compiled_forward_generates_with_no_graph_break():
    model, texts = tiny_model(layer_types=[SPARSE]), documents([40, 30])
    ours, counter = patched(model), CompileCounterWithBackend("eager")
    ours.forward = torch.compile(ours.forward, backend=counter, fullgraph=True)
    tokens = ours.generate(**padded(texts, "left"), max_new_tokens=12)
    assert_same_bits(tokens[:, 40:], uncached(model, texts, max_new_tokens=12))
    assert counter.frame_count <= 3


@pytest.mark.parametrize("what", ["model", "forward", "body"])
@torch.no_grad()
def test_a_compiled_model_takes_a_cache_with_no_graph_break(what):
    model, ids = tiny_model(layer_types=[SPARSE]), documents([40])[0][None]
    model = model.model if what == "body" else model
    ours, cache = patched(model), transformers.DynamicCache()
    expected = model(ids, use_cache=False)[0]
    if what == "forward":
        ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    else:
        ours = torch.compile(ours, backend="eager", fullgraph=True)
    for start, stop in (0, 38), (38, 39), (39, 40):
        with pytest.raises(ValueError, match="no output_attentions"):
            ours(ids[:, start:stop], past_key_values=cache, output_attentions=True)
        assert_close(ours(ids[:, start:stop], past_key_values=cache)[0], expected[:, start:stop])


@torch.no_grad()
def test_a_returned_cache_can_be_copied_widened_cropped_and_grown():
    model, ids = tiny_model(layer_types=[HEAVY]), torch.stack(documents([4200, 4200]))
    ours = patched(model)
    expected, cache = ours(ids, use_cache=False).logits, ours(ids[:, :130])[CACHE]
    cache = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=r"cropped to 32 tokens under.*dropping 33"):
        cache.crop(-33)
    cache.crop(-4)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    rows = [1, 0, 1]
    assert_close(ours(ids[rows, 126:], past_key_values=cache).logits, expected[rows, 126:])
    assert cache.get_seq_length() == 4200
    cache.reset()
    assert_close(ours(ids[:1, :9], past_key_values=cache).logits, expected[:1, :9])


def test_a_cache_that_cannot_be_used_is_refused_by_name():
    model, texts = tiny_model(layer_types=[HEAVY]), documents([9, 4])
    ours, ids = patched(model), texts[0][None]
    with_gradients = ours(ids)[CACHE]
    with pytest.raises(ValueError, match=r"only under torch\.no_grad"):
        ours(ids, past_key_values=transformers.DynamicCache())
    with pytest.raises(ValueError, match="no other cache_implementation, got StaticCache"):
        ours(ids, past_key_values=object.__new__(transformers.StaticCache))
    with pytest.raises(ValueError, match="no gap inside a sequence"):
        ours.generate(**padded(texts, "right"), max_new_tokens=2)
    with torch.no_grad():
        with pytest.raises(ValueError, match=r"only under torch\.no_grad"):
            ours(ids, past_key_values=with_gradients)
        with pytest.raises(ValueError, match="must be empty or filled by the patched model"):
            ours(ids, past_key_values=model(ids)[CACHE])
        with pytest.raises(ValueError, match="packed documents cannot go into a cache"):
            ours(**packed(texts), past_key_values=transformers.DynamicCache())
        with pytest.raises(ValueError, match=r"must mark the \[9, 4\] tokens"):
            ours(ids.expand(2, -1), past_key_values=ours(**padded(texts, "left"))[CACHE])
