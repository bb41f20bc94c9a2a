"""A patched model's cache in compiled calls, judged by the unpatched model."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.support.harness import assert_same_bits
from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    padded,
    patched,
    tiny_model,
    transformers,
    uncached,
)
from tests.support.serving import SPARSE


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


@pytest.mark.parametrize("what", ["model", "function"])
@torch.no_grad()
def test_the_cache_that_a_compiled_call_returns_is_continued(device, what):
    model, ids = tiny_model(device), torch.stack(documents([140] * 2, device))
    ours, expected = patched(model), model(ids).logits
    step = ours if what == "model" else lambda *x, **options: ours(*x, **options)
    cache = torch.compile(step, backend="aot_eager", fullgraph=True)(ids[:, :135])[CACHE]
    cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    cache.crop(-10)
    cache.reorder_cache(torch.tensor([1, 0]))
    logits = [ours(x, **{CACHE: cache}).logits for x in ids.flip(0)[:, 125:].split([1, 14], dim=1)]
    assert_close(torch.cat(logits, dim=1), expected.flip(0)[:, 125:])


@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_documents_that_are_marked_after_the_inputs_were_prepared_are_refused(is_compiled):
    ours, ids = patched(tiny_model(layer_types=[SPARSE])), documents([13])[0][None]
    inputs = ours.prepare_inputs_for_generation(ids, **{CACHE: transformers.DynamicCache()})
    inputs["position_ids"] = torch.arange(13)[None] % 7
    with pytest.raises(ValueError, match="packed documents cannot go into a cache"):
        torch.compile(lambda x: ours(**x), backend="eager", disable=not is_compiled)(inputs)


@pytest.mark.slow
def test_a_static_cache_decodes_in_transformers_cuda_graphs(gpu):
    model, texts = tiny_model(gpu, layer_types=[SPARSE]), documents([40, 30], gpu)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    options = {"max_new_tokens": 8, "cache_implementation": "static"}
    tokens = patched(model).generate(**padded(texts, "left"), **options)
    assert_same_bits(tokens[:, 40:], uncached(model, texts, max_new_tokens=8))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.slow
def test_transformers_compiles_one_graph_to_decode_from_a_static_cache():
    model, counter = tiny_model(layer_types=[SPARSE]), CompileCounterWithBackend("inductor")
    # The config is copied, and a function keeps the counter from being copied with it.
    config = transformers.CompileConfig(True, backend=lambda *x: counter(*x), mode=None)
    config._compile_all_devices = True
    ours = patched(model)
    for lengths in [40, 30], [9, 70]:
        texts = documents(lengths)
        tokens = ours.generate(
            **padded(texts, "left"),
            max_new_tokens=8,
            cache_implementation="static",
            compile_config=config,
        )
        assert_same_bits(tokens[:, -8:], uncached(model, texts, max_new_tokens=8))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_a_forward_with_dynamic_shapes_generates_for_any_batch_in_few_graphs():
    model, counter = tiny_model(layer_types=[SPARSE]), CompileCounterWithBackend("eager")
    ours = patched(model)
    ours.forward = torch.compile(ours.forward, backend=counter, fullgraph=True, dynamic=True)
    for rows, length in zip(
        [1, 2, 3, 4, 5, 1, 6, 7, 9], [20, 33, 9, 50, 140, 7, 18, 64, 25], strict=True
    ):
        texts = documents([length] * (rows - 1) + [length - rows % 2 * (rows > 1)])
        tokens = ours.generate(**padded(texts, "left"), max_new_tokens=3)
        assert_same_bits(tokens[:, length:], uncached(model, texts, max_new_tokens=3))
    assert counter.frame_count <= 6


@pytest.mark.parametrize("change", ["nothing", "mask", "rows", "cache", "twice"])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_compiled_function_obeys_a_change_after_its_inputs_were_prepared(change, has_gradients):
    model, ids = tiny_model(layer_types=[SPARSE]), torch.stack(documents([24] * 2))
    ours, mask = patched(model), torch.ones_like(ids[:, :22])
    step = torch.compile(lambda x: ours(**x).logits, backend="eager", fullgraph=change == "nothing")
    with torch.set_grad_enabled(has_gradients):
        cache, other = (ours(x[:, :20])[CACHE] for x in (ids, ids.flip(0)))
        given = {CACHE: other if change in ("rows", "cache") else cache, "attention_mask": mask}
        inputs = ours.prepare_inputs_for_generation(ids[:, 20:22], **given)
        inputs.pop("position_ids", None)
        if change == "mask":
            inputs["attention_mask"] = mask.index_fill(1, torch.tensor(20), 0)
            ids = torch.cat([ids[:, :20], ids[:, 21:]], dim=1)
        elif change == "rows":
            other.reorder_cache(torch.tensor([1, 0]))
        elif change == "cache":
            inputs[CACHE] = cache
        elif change == "twice":
            step(inputs)
            inputs |= {"input_ids": ids[:, 22:], "attention_mask": None}
        last = {"mask": 20, "twice": 23}.get(change, 21)
        assert_close(step(inputs)[:, -1], model(ids).logits[:, last])
