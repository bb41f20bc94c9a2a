"""A patched model's cache inside a graph that may not break, with no inputs prepared for it."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from c128_inductor.hf import _cache_setup
from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    padded,
    patched,
    tiny_model,
    transformers,
)
from tests.support.serving import HEAVY, SLIDING, SPARSE

in_one_graph = partial(torch.compile, backend="aot_eager", fullgraph=True)
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def models(device="cpu", kinds=(SPARSE,), **fields):
    model = tiny_model(device, kinds, index_topk=64, **fields)
    return model, patched(model), torch.stack(documents([70] * 2, device))


def logits_of(model):
    return lambda cache, *x, **options: model(*x, **{CACHE: cache}, **options).logits


@pytest.mark.parametrize("prefill", ["eager", "compiled"])
@pytest.mark.parametrize("what", ["function", "forward"])
@torch.no_grad()
def test_a_cache_is_continued_inside_a_graph_that_may_not_break(device, prefill, what):
    model, texts = tiny_model(device, [HEAVY, SPARSE], index_topk=64), documents([140, 30], device)
    ours, (ids, mask), given = patched(model), padded(texts, "left").values(), {}
    step = ours.forward if what == "forward" else lambda *x, **options: ours(*x, **options)
    step = torch.compile(step, backend="aot_eager", fullgraph=True)
    given[CACHE] = transformers.DynamicCache(config=model.config)
    (ours if prefill == "eager" else step)(ids[:, :123], mask[:, :123], **given)
    found = [step(ids[:, n : n + 1], mask[:, : n + 1], **given).logits for n in range(123, 135)]
    given[CACHE].crop(-2)
    found[-2:] = [ours(ids[:, 133:], mask, **given).logits]
    expected = torch.cat([model(x[None]).logits[:, -17:] for x in texts])
    assert_close(torch.cat(found, dim=1), expected)


@pytest.mark.slow
@torch.no_grad()
def test_transformers_recipe_for_a_compiled_decode_function_works(device):
    model, ids = tiny_model(device, [SPARSE], index_topk=64), documents([50], device)[0][None]
    ours, cache = patched(model), _cache_setup.static_cache(patched(model).model, 64)
    step = torch.compile(lambda x, cache: ours(x, **{CACHE: cache}).logits, fullgraph=True)
    ours(ids[:, :40], **{CACHE: cache})
    found = [step(x.clone(), cache) for x in ids[:, 40:].split(1, dim=1)]
    assert_close(torch.cat(found, dim=1), model(ids).logits[:, 40:])


@pytest.mark.parametrize("kinds", [[SPARSE], [SLIDING]])
@torch.no_grad()
def test_an_unpatched_models_cache_is_converted(device, kinds):
    model, ours, ids = models(device, kinds)
    cache = model(ids[:, :21])[CACHE]
    found = [
        in_one_graph(logits_of(ours))(cache, ids[:, 21:24]),
        logits_of(ours)(cache, ids[:, 24:]),
    ]
    assert_close(torch.cat(found, dim=1), model(ids).logits[:, 21:])


@torch.no_grad()
def test_a_cache_that_records_is_cropped_by_all_that_a_graph_added():
    model, ours, ids = models()
    (cache := ours(ids[:, :10])[CACHE]).activate_past_recording()
    in_one_graph(logits_of(ours))(cache, ids.flip(0)[:, 10:])
    cache.crop(-60)
    assert_close(logits_of(ours)(cache, ids[:, 10:]), model(ids).logits[:, 10:])


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_mask_hides_tokens_and_shows_them_again(device, backend):
    model, ours, ids = models(device, [HEAVY])
    cache, columns = ours(ids[:, :20])[CACHE], torch.arange(70, device=device).expand(2, -1)
    step = in_one_graph(logits_of(ours), backend=backend)
    for is_token in (columns < 15) | (columns == 20), (columns < 22) & (columns != 20):
        stop = cache.get_seq_length() + 1
        expected = model(ids[is_token].view(2, -1)).logits[:, -1:]
        assert_close(step(cache, ids[:, stop - 1 : stop], is_token[:, :stop]), expected)


@pytest.mark.parametrize("has_padding", [False, True])
@torch.no_grad()
def test_sliding_layers_take_positions_as_they_do_in_eager(device, has_padding):
    _, ours, ids = models(device, [SLIDING])
    mask, positions = torch.ones_like(ids), torch.arange(70, device=device)[None]
    mask[0, : 3 * has_padding] = 0
    ours.model.c128_has_warned_of_positions = True

    def run(first, second):
        cache = transformers.DynamicCache(config=ours.config)
        steps = (first, 0, 20), (first, 20, 22), (second, 22, 30)
        return [f(cache, ids[:, a:b], mask[:, :b], positions[:, a:b] + a) for f, a, b in steps]

    eager = logits_of(ours)
    assert_close(run(in_one_graph(eager), eager), run(eager, eager))


@torch.no_grad()
def test_attention_in_both_directions_fills_and_continues_a_cache():
    _, ours, ids = models()

    def run():
        step, cache = logits_of(ours), transformers.DynamicCache(config=ours.config)
        return [step(cache, x, is_causal=False) for x in ids[:, :9].split(5, dim=1)]

    assert_close(in_one_graph(run)(), run())


@pytest.mark.parametrize("is_run", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_call_follows_one_that_was_prepared_on_the_pages(device, backend, is_run):
    model, ours, ids = models(device)
    cache, step = ours(ids[:, :9])[CACHE], logits_of(ours)
    inputs = ours.prepare_inputs_for_generation(ids[:, 9:14], **{CACHE: cache})

    def both():
        first = ours(**inputs).logits if is_run else step(cache, ids[:, 9:14])
        return first, step(cache, ids[:, 14:17])

    found = *in_one_graph(both, backend=backend)(), step(cache, ids[:, 17:])
    assert_close(torch.cat(found, dim=1), model(ids).logits[:, 9:])


@torch.no_grad()
def test_a_graph_crops_selects_and_reads_a_cache(device):
    model, ours, ids = models(device)
    cache, step, rows = ours(ids[:, :25])[CACHE], logits_of(ours), ids.new_tensor([3, 0, 1])

    def changed():
        cache.crop(-5)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(rows)
        inputs = ours.prepare_inputs_for_generation(ids[rows // 2, 20:30], **{CACHE: cache})
        return cache.layers[0].keys, ours(**inputs).logits

    keys, logits = in_one_graph(changed)()
    assert_close(keys, model(ids[rows // 2, :20])[CACHE].layers[0].keys)
    logits = torch.cat([logits, step(cache, ids[rows // 2, 30:])], dim=1)
    assert_close(logits, model(ids[rows // 2]).logits[:, 20:])


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_graph_continues_and_reads_the_cache_that_it_has_made(device, backend):
    model, ours, ids = models(device, [SLIDING])

    def run(side):
        cache = side(ids[:, :40])[CACHE]
        return logits_of(side)(cache, ids[:, 40:]), cache.layers[0].keys

    assert_close(in_one_graph(run, backend=backend)(ours), run(model))


@torch.no_grad()
def test_a_graph_resets_a_cache():
    model, ours, ids = models()
    cache = ours(ids.flip(0))[CACHE]
    in_one_graph(lambda x: (cache.reset(), x + 1))(ids)
    assert_close(logits_of(ours)(cache, ids), model(ids).logits)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("documents", "packed documents cannot go into a cache"),
        ("mask", "may change no compressed entry"),
        ("no mask", "must mark the tokens that the cache holds"),
        ("crop", "cannot be cropped"),
    ],
)
@torch.no_grad()
def test_a_refusal_names_its_cause_and_leaves_the_cache(device, fault, cause):
    model, ours, ids = models(device, sliding_window=16)
    columns, step = torch.arange(70, device=device).expand(2, -1), logits_of(ours)
    cache = ours(ids[:, :60], columns[:, :60] > 0)[CACHE]
    calls = {
        "documents": lambda: step(cache, ids[:, 60:], columns > 0, columns[:, 60:] % 5),
        "mask": lambda: step(cache, ids[:, 60:], columns > 1),
        "no mask": lambda: step(cache, ids[:, 60:]),
        "crop": lambda: cache.crop(-40),
    }
    with pytest.raises(ValueError, match=cause):
        in_one_graph(calls[fault])()
    assert_close(step(cache, ids[:, 60:], columns > 0), model(ids[:, 1:]).logits[:, 59:])


@pytest.mark.parametrize("region", ["checkpoint", "nested_compile_region"])
def test_a_layer_in_a_region_of_its_own_fills_the_default_cache(region):
    model, ours, ids = models()
    forward = (layer := ours.model.layers[0]).forward
    layer.forward = partial(checkpoint, forward, use_reentrant=False)
    if region != "checkpoint":
        layer.forward = torch.compiler.nested_compile_region(lambda *x, **y: forward(*x, **y))
    cache = in_one_graph(ours)(ids[:, :30])[CACHE]
    layer.forward = forward
    logits_of(ours)(copy.deepcopy(cache), ids[:, 30:]).square().mean().backward()
    model(ids).logits[:, 30:].square().mean().backward()
    assert_close(ours.model.embed_tokens.weight.grad, model.model.embed_tokens.weight.grad)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_compiled_layer_inside_a_checkpoint_trains_beside_the_default_cache(is_reentrant):
    model, ours, ids = models()
    forward = in_one_graph((layer := ours.model.layers[0]).forward)
    layer.forward = lambda x, **y: checkpoint(partial(forward, **y), x, use_reentrant=is_reentrant)
    for each in model, ours:
        (output := each(ids, labels=ids)).loss.backward()
    assert_close(ours.model.embed_tokens.weight.grad, model.model.embed_tokens.weight.grad)
    assert_close(output[CACHE].layers[0].keys, model(ids)[CACHE].layers[0].keys)


def test_the_default_cache_does_not_undo_a_compiled_checkpoint():
    _, ours, ids = models()
    layer = ours.model.layers[0]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def saved_bytes(use_cache):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), int):
            in_one_graph(ours)(ids, use_cache=use_cache)
        return sum(sizes)

    assert saved_bytes(True) < 1.1 * saved_bytes(False)
