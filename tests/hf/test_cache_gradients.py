"""Gradients through a patched model's cache, judged by the unpatched model.

The judge mostly runs whole sequences, since transformers 5.17 cannot pad, crop or select its cache.
"""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    padded,
    patched,
    tiny_model,
    transformers,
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


def hold(model, start, stop):
    """Detach what a cache keeps of these tokens, and the entries that they close."""

    def hook(rows, _, __, y):
        is_held = torch.zeros_like(y, dtype=torch.bool)
        is_held[:, rows] = True
        return y.detach().where(is_held, y)

    for attention in (layer.self_attn for layer in model.model.layers):
        ratios = {attention.kv_norm: 1}
        if (part := attention.compressor) is not None:
            ratios |= {part.kv_proj: 1, part.gate_proj: 1, part.kv_norm: len(part.position_bias)}
        for module, ratio in ratios.items():
            module.register_forward_hook(partial(hook, slice(start // ratio, stop // ratio)))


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
def test_tokens_that_were_added_without_gradients_are_constants(device, start, stop):
    model, ids = tiny_model(device), torch.stack(documents([270, 270], device))
    ours, cache = patched(model), transformers.DynamicCache()
    if start:
        continued(ours, cache, ids[:, :start], ids[:, :5])
        cache.crop(-5)
    with torch.no_grad():
        continued(ours, cache, ids[:, start:stop])
    logits = continued(ours, cache, *ids[:, stop:].tensor_split(3, dim=1))
    hold(model, start, stop)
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
    hold(model, 0, 30)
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


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_cache_that_was_filled_under_checkpointing_refuses_a_backward(use_reentrant):
    model, ids = tiny_model(layer_types=[SPARSE]), documents([30])[0][None]
    ours, cache = patched(model).train(), transformers.DynamicCache()
    ours.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    first = continued(ours, cache, ids[:, :18])
    assert_same_gradients(ours, first, model, whole(model, ids[:, :18]))
    continued(ours.eval(), cache, ids[:, 18:20])
    logits = continued(ours, cache, ids[:, 20:])
    assert_close(logits, whole(model, ids)[:, 20:])
    with pytest.raises(ValueError, match="filled under gradient checkpointing"):
        logits.sum().backward()
