"""Gradients through a patched model's cache, judged by the unpatched model.

The judge mostly runs whole sequences, since transformers 5.17 cannot pad, crop or select its cache.
"""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import c128_inductor as c128
from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    padded,
    patched,
    tiny_model,
    transformers,
    with_gaps,
)
from tests.support.serving import HEAVY, SPARSE, failing


def continued(model, cache, *chunks):
    return torch.cat([model(ids, **{CACHE: cache}).logits for ids in chunks], dim=1)


def whole(model, ids):
    return model(ids, use_cache=False).logits


def assert_same_gradients(ours, logits, model, expected):
    assert_close(logits, expected)
    weights = torch.randn_like(logits) / logits[..., 0].numel() ** 0.5
    (logits * weights + expected * weights).sum().backward()
    assert_close(
        *(
            {name: 0 * x if x.grad is None else x.grad for name, x in side.named_parameters()}
            for side in (ours, model)
        )
    )


def hold(model, stop):
    """Detach what a cache keeps of the first tokens, and the entries that they close."""

    def hook(rows, _, __, y):
        is_held = torch.zeros_like(y, dtype=torch.bool)
        is_held[:, rows] = True
        return y.detach().where(is_held, y)

    for attention in (layer.self_attn for layer in model.model.layers):
        ratios = {attention.kv_norm: 1}
        if (part := attention.compressor) is not None:
            ratios |= {part.kv_proj: 1, part.gate_proj: 1, part.kv_norm: len(part.position_bias)}
        for module, ratio in ratios.items():
            module.register_forward_hook(partial(hook, slice(stop // ratio)))


@pytest.mark.parametrize("sizes", [[140, 2], [1, 125, 1, 1, 1, 210, 50]], ids=str)
def test_chunks_have_the_gradients_that_they_have_unpatched(device, sizes):
    model, ids = tiny_model(device), torch.stack(documents([sum(sizes)] * 2, device))
    ours, chunks = patched(model), ids.split(sizes, dim=1)
    logits = continued(ours, transformers.DynamicCache(), *chunks)
    expected = continued(model, transformers.DynamicCache(config=model.config), *chunks)
    assert_same_gradients(ours, logits, model, expected)


def test_padded_chunks_have_the_gradients_of_their_tokens(device):
    model, cache = tiny_model(device), transformers.DynamicCache()
    turns = [documents(lengths, device) for lengths in ([130, 0, 9], [0, 7, 125], [20, 3, 1])]
    chunks = [padded(turn, side) for turn, side in zip(turns, ["left", "right"] * 2, strict=False)]
    chunks.insert(2, {name: 0 * x[:, :2] for name, x in chunks[0].items()})
    ours, logits, masks = patched(model), [], []
    for chunk in chunks:
        masks.append(chunk["attention_mask"])
        logits.append(ours(chunk["input_ids"], torch.cat(masks, 1), **{CACHE: cache}).logits)
    expected = [whole(model, torch.cat(texts)[None])[0] for texts in zip(*turns, strict=True)]
    logits = torch.cat(logits, 1)[torch.cat(masks, 1) == 1]
    assert_same_gradients(ours, logits, model, torch.cat(expected))


@pytest.mark.parametrize(("start", "stop"), [(0, 126), (100, 130), (10, 250)])
def test_a_call_without_gradients_makes_all_that_is_cached_constant(device, start, stop):
    model, ids = tiny_model(device), torch.stack(documents([270, 270], device))
    ours, cache = patched(model), transformers.DynamicCache()
    if start:
        continued(ours, cache, ids[:, :start], ids[:, :5])
        cache.crop(-5)
    with torch.no_grad():
        continued(ours, cache, ids[:, start:stop])
    logits = continued(ours, cache, *ids[:, stop:].tensor_split(3, dim=1))
    hold(model, stop)
    assert_same_gradients(ours, logits, model, whole(model, ids)[:, stop:])


def test_gradients_follow_rows_that_are_repeated_selected_and_cropped(device):
    """The prefix is long enough for its copies to share a page of entries."""
    model, prefixes = tiny_model(device), torch.stack(documents([300, 300], device))
    ours, ends = patched(model), torch.stack(documents([90] * 4, device))
    ids, rows = torch.cat([prefixes.repeat_interleave(2, 0), ends], dim=1), [3, 0, 2]
    cache = ours(prefixes)[CACHE]
    cache.batch_repeat_interleave(2)
    continued(ours, cache, ids[:, 300:310])
    cache.batch_select_indices(torch.tensor(rows))
    cache.activate_past_recording()
    continued(ours, cache, ids[rows, :100])  # this makes the rings longer
    cache.crop(-103)
    logits = continued(ours, cache, ids[rows, 307:])
    assert_same_gradients(ours, logits, model, whole(model, ids[rows])[:, 307:])


def test_deep_copies_share_the_graph_and_a_failed_call_adds_nothing_to_it():
    model, ids = tiny_model(), torch.stack(documents([140, 140]))
    ids[1, :130] = ids[0, :130]
    ours = patched(model)
    cache = ours(ids[:1, :130])[CACHE]
    with failing(ours.model.layers[1]):
        continued(ours, cache, ids[:1, :20])
    logits = [continued(ours, copy.deepcopy(cache), row[None, 130:]) for row in ids]
    assert_same_gradients(ours, torch.cat(logits), model, whole(model, ids)[:, 130:])


def test_a_pickle_and_a_reset_drop_the_graph():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([40])[0][None]
    ours = patched(model)
    cache = ours(ids[:, :30])[CACHE]
    logits = [continued(ours, pickle.loads(pickle.dumps(cache)), ids[:, 30:])]
    cache.reset()
    with torch.no_grad():
        continued(ours, cache, ids[:, :30])
    logits.append(continued(ours, cache, ids[:, 30:]))
    hold(model, 30)
    assert_same_gradients(ours, torch.cat(logits), model, whole(model, ids.repeat(2, 1))[:, 30:])


def test_compiled_chunks_have_their_gradients():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([30])[0][None]
    ours = patched(model)
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    logits = continued(ours, transformers.DynamicCache(), *ids.split(18, dim=1))
    assert_same_gradients(ours, logits, model, whole(model, ids))


def test_a_checkpoint_of_the_users_own_can_fill_a_cache():
    model, ids = tiny_model(layer_types=[SPARSE, HEAVY]), documents([30])[0][None]
    ours, cache = patched(model), transformers.DynamicCache()
    layer = ours.model.layers[0]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    first = continued(ours, cache, ids[:, :18])
    del layer.forward
    logits = torch.cat([first, continued(ours, cache, ids[:, 18:])], dim=1)
    assert_same_gradients(ours, logits, model, whole(model, ids))


def checkpointed(model, use_reentrant):
    ours = patched(model).train()
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return ours


def test_checkpointed_calls_fill_and_continue_a_cache(device):
    model, ids = tiny_model(device), documents([150], device)[0][None]
    ours = checkpointed(model, use_reentrant=False)
    logits = continued(ours, transformers.DynamicCache(), *ids.split([126, 3, 21], dim=1))
    assert_same_gradients(ours, logits, model, whole(model, ids))


def test_a_reentrant_checkpoint_continues_a_cache_but_takes_no_gradient_from_later_calls():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([30])[0][None]
    ours, cache = checkpointed(model, use_reentrant=True), transformers.DynamicCache()
    with torch.no_grad():
        continued(ours, cache, ids[:, :9])
    hold(model, 9)
    expected = whole(model, ids)
    assert_same_gradients(ours, continued(ours, cache, ids[:, 9:18]), model, expected[:, 9:18])
    continued(ours.eval(), cache, ids[:, 18:20])
    logits = continued(ours, cache, ids[:, 20:])
    assert_close(logits, expected[:, 20:])
    with pytest.raises(ValueError, match="under a reentrant checkpoint"):
        logits.sum().backward()


@pytest.mark.parametrize("compiled", ["nothing", "model", "function", "layers"])
def test_the_cache_that_a_training_call_returns_by_default_is_continued(device, compiled):
    model, texts = tiny_model(device).train(), documents([140, 20], device)
    ours, (ids, mask) = patched(model), padded(texts, "left").values()
    counter = CompileCounterWithBackend("aot_eager")
    options = {"backend": counter, "fullgraph": True}
    first = {
        "model": torch.compile(ours, **options),
        "function": torch.compile(lambda *x: ours(*x), **options),
    }.get(compiled, ours)
    for layer in ours.model.layers if compiled == "layers" else ():
        layer.compile(**options)
    output = first(ids[:, :-9], mask[:, :-9])
    logits = torch.cat([output.logits, ours(ids[:, -9:], mask, **{CACHE: output[CACHE]}).logits], 1)
    expected = torch.cat([whole(model, x[None])[0] for x in texts])
    assert_same_gradients(ours, logits[mask == 1], model, expected)


def test_compiled_layers_of_one_type_share_a_graph_though_they_fill_a_cache():
    ours = patched(tiny_model(layer_types=[SPARSE] * 4)).train()
    counter = CompileCounterWithBackend("eager")
    for layer in ours.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    assert ours(documents([30])[0][None])[CACHE].get_seq_length() == 30
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn], ids=str)
def test_calls_with_and_without_gradients_take_turns(device, dtype):
    model = tiny_model(device, head_dim=128, partial_rotary_factor=0.125, index_topk=128)
    ours, cache = c128.hf.patch(model, cache_dtype=dtype), transformers.DynamicCache()
    ids, mask = with_gaps(documents([400, 90, 3], device), 420).values()
    expected, start = ours(ids, mask, use_cache=False).logits, 0
    for number, stop in enumerate([1, 140, 141, 300, 290, 291, 302, 420]):
        if stop < start:
            cache.crop(stop - start)
        else:
            with torch.set_grad_enabled(number % 2 == 0):
                logits = ours(ids[:, start:stop], mask[:, :stop], **{CACHE: cache}).logits
            errors = (logits - expected[:, start:stop])[mask[:, start:stop] == 1].abs()
            assert not len(errors) or (errors.mean() < 0.1 if dtype else errors.max() < 2e-4)
        start = stop


def test_a_crop_without_gradients_cuts_the_whole_graph():
    model, ids = tiny_model(), documents([150])[0][None]
    ours, cache = patched(model), transformers.DynamicCache()
    continued(ours, cache, ids[:, :130])
    with torch.no_grad():
        cache.crop(0)
    hold(model, 130)
    logits = continued(ours, cache, ids[:, 130:])
    assert_same_gradients(ours, logits, model, whole(model, ids)[:, 130:])


def test_a_compiled_checkpoint_fills_a_cache_that_it_is_given():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([30])[0][None]
    layer = (ours := patched(model)).model.layers[0]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    compiled = torch.compile(ours, backend="aot_eager")
    logits = continued(compiled, transformers.DynamicCache(), *ids.split(18, dim=1))
    assert_same_gradients(ours, logits, model, whole(model, ids))


def test_a_call_that_fails_keeps_the_graph_and_damages_nothing():
    model, ids = tiny_model(), documents([140])[0][None]
    ours, cache = patched(model), transformers.DynamicCache()
    first = continued(ours, cache, ids[:, :130])
    for mode in torch.no_grad(), torch.enable_grad():
        with mode, failing(ours.model.layers[2]):
            continued(ours, cache, ids)
    logits = torch.cat([first, continued(ours, cache, ids[:, 130:])], dim=1)
    assert_same_gradients(ours, logits, model, whole(model, ids))
