"""A patched model continues the cache of an unpatched one, and crops as far as that can."""

import copy

import pytest
import torch

import c128_inductor as c128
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
from tests.support.serving import HEAVY, SLIDING, SPARSE, failing

POOLS_PADDING = hasattr(transformers.models.deepseek_v4.modeling_deepseek_v4, "DeepseekV4HCACache")


def new_cache(model, kind):
    if kind == "static":
        return transformers.StaticCache(model.config, 400)
    cache = transformers.DynamicCache(config=None if kind == "without a config" else model.config)
    if kind == "recording":
        cache.activate_past_recording()
    return cache


@pytest.mark.parametrize("cached", [1, 3, 4, 127, 128, 131, 258])
@torch.no_grad()
def test_an_unpatched_models_cache_is_continued(device, cached):
    model, ids = tiny_model(device), torch.stack(documents([cached + 140] * 2, device))
    ours, cache, expected = patched(model), model(ids[:, :cached])[CACHE], model(ids).logits
    pieces = ids[:, cached:].split([1, 6, 133], dim=1)
    logits = torch.cat([ours(x, **{CACHE: cache}).logits for x in pieces], dim=1)
    assert_close(logits, expected[:, cached:])
    assert cache.get_seq_length() == cached + 140


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_generate_carries_on_from_what_the_model_generated_before_it_was_patched(mode):
    model, text = tiny_model(), documents([125])[0]
    expected = uncached(model, [text], max_new_tokens=12)
    with mode():
        first = model.generate(text[None], max_new_tokens=6, return_dict_in_generate=True)
    tokens = c128.hf.patch(model).generate(
        first.sequences, max_new_tokens=6, **{CACHE: first[CACHE]}
    )
    assert_same_bits(tokens[:, 125:], expected)


@pytest.mark.parametrize("cached", [30, 200])
@torch.no_grad()
def test_an_unpatched_models_static_cache_is_continued(cached):
    model = tiny_model(layer_types=[SLIDING] if POOLS_PADDING else [HEAVY, SPARSE, SLIDING])
    ids, given = documents([270])[0][None], {CACHE: new_cache(model, "static")}
    model(ids[:, :cached], **given)
    assert_close(patched(model)(ids[:, cached:], **given).logits, model(ids).logits[:, cached:])


@pytest.mark.parametrize("kinds", [[SLIDING], [HEAVY, SPARSE]], ids=["sliding", "compressed"])
@torch.no_grad()
def test_a_left_padded_cache_is_continued_unless_its_entries_hold_the_padding(device, kinds):
    model, texts = tiny_model(device, kinds), documents([270, 21, 150], device)
    ids, mask = padded(texts, "left").values()
    call = {CACHE: model(ids[:, :-20], mask[:, :-20])[CACHE], "attention_mask": mask}
    if POOLS_PADDING and SPARSE in kinds:
        with pytest.raises(ValueError, match="pools into the entries"):
            patched(model)(ids[:, -20:], **call)
    else:
        expected = torch.cat([model(x[None]).logits[:, -20:] for x in texts])
        assert_close(patched(model)(ids[:, -20:], **call).logits, expected)


@torch.no_grad()
def test_a_padded_cache_of_sliding_layers_goes_on_counting_its_columns():
    model = tiny_model(layer_types=[SLIDING])
    ids, mask = padded(documents([30, 12]), "left").values()
    given = {CACHE: model(ids[:, :-3], mask[:, :-3])[CACHE]}
    ours, expected = patched(model), model(ids, mask).logits
    assert_close(ours(ids[:, -3:-1], mask[:, :-1], **given).logits, expected[:, -3:-1])
    assert_close(ours(ids[:, -1:], mask, **given).logits, expected[:, -1:])


def test_gradients_reach_the_call_of_the_unpatched_model():
    model, ids = tiny_model(), torch.stack(documents([270] * 2))
    ours = copy.deepcopy(model)
    cache = ours(ids[:, :134])[CACHE]
    logits = c128.hf.patch(ours)(ids[:, 134:], **{CACHE: cache}).logits
    (logits.square().mean() + model(ids).logits[:, 134:].square().mean()).backward()
    assert_close(
        *(
            {name: 0 * x if x.grad is None else x.grad for name, x in side.named_parameters()}
            for side in (ours, model)
        )
    )


@pytest.mark.parametrize("options", [{"cache_dtype": torch.float8_e4m3fn}, {"quantize_keys": True}])
@pytest.mark.parametrize("kind", [HEAVY, SPARSE])
@torch.no_grad()
def test_what_is_taken_over_is_rounded_as_the_patched_model_rounds_its_own(options, kind):
    """One layer, so that both caches are made from the same inputs."""
    model = tiny_model(layer_types=[kind], head_dim=128, partial_rotary_factor=0.125)
    ours, ids = c128.hf.patch(copy.deepcopy(model), **options), documents([140])[0][None]
    caches = [x(ids[:, :131])[CACHE] for x in (model, ours)]
    assert_close(*(ours(ids[:, 131:], **{CACHE: cache}).logits for cache in caches))


@torch.no_grad()
def test_a_cache_that_lacks_some_state_is_refused_and_left_as_it_was():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([150])[0][None]
    cache, expected = model(ids[:, :140])[CACHE], model(ids).logits[:, 140:]
    gap = {"attention_mask": (torch.arange(150) != 100)[None]}
    for other, options, message in [
        (tiny_model(layer_types=[SPARSE] * 2), {}, "has 1 layers, where the model has 2"),
        (tiny_model(layer_types=[SPARSE], head_dim=32), {}, "keys from another model"),
        (tiny_model(layer_types=[HEAVY]), {}, "compressor|entries of other tokens"),
        (model, gap, "dropped keys that are still in a row's window"),
    ]:
        with pytest.raises(ValueError, match=message):
            patched(other)(ids[:, 140:], **options, **{CACHE: cache})
    assert_close(model(ids[:, 140:], **{CACHE: copy.deepcopy(cache)}).logits, expected)

    (ours := patched(model))(ids[:, 140:], **{CACHE: cache})
    with pytest.raises(ValueError, match="its tokens can go only if it recorded"):
        cache.crop(-11)
    cache.crop(-10)
    assert_close(ours(ids[:, 140:], **{CACHE: cache}).logits, expected)


@pytest.mark.parametrize(
    ("kind", "cached", "crops"),
    [
        ("plain", 127, [60, 66]),
        ("plain", 127, [127]),
        ("recording", 500, [400, 90]),
        ("without a config", 500, [200, 290]),
    ],
)
@pytest.mark.parametrize("filled_by", ["patched", "unpatched"])
@torch.no_grad()
def test_a_model_of_sliding_layers_crops_whatever_transformers_can(kind, cached, crops, filled_by):
    model, ids = tiny_model(layer_types=[SLIDING] * 2), documents([cached])[0][None]
    ours, new = patched(model), documents([40])[0][None]
    cache, theirs = new_cache(model, kind), new_cache(model, kind)
    (ours if filled_by == "patched" else model)(ids[:, :-9], logits_to_keep=1, **{CACHE: cache})
    ours(ids[:, -9:], **{CACHE: cache})
    model(ids, **{CACHE: theirs})
    for count in crops:
        cache.crop(-count)
        theirs.crop(-count)
    assert_close(ours(new, **{CACHE: cache}).logits, model(new, **{CACHE: theirs}).logits)


@torch.no_grad()
def test_a_crop_that_needs_dropped_keys_is_refused_with_or_without_the_patch():
    model, ids = tiny_model(layer_types=[SLIDING]), documents([300])[0][None]
    for side in model, patched(model):
        with pytest.raises((RuntimeError, ValueError), match="activate_past_recording"):
            side(ids)[CACHE].crop(-200)


@pytest.mark.skipif(POOLS_PADDING, reason="this transformers records no compressor's inputs")
@pytest.mark.parametrize("dropped", [3, 9, 60, 135])
@pytest.mark.parametrize("kind", ["plain", "static"])
def test_what_an_unpatched_model_recorded_can_be_cropped_after_a_patched_call(
    device, kind, dropped
):
    kinds = [HEAVY, SPARSE] + [SLIDING] * (
        kind == "plain"
    )  # a static sliding layer keeps no record
    model = tiny_model(device, kinds, index_topk=64)
    ours, cache, ids = (
        patched(model),
        new_cache(model, kind),
        torch.stack(documents([270] * 2, device)),
    )
    with torch.no_grad():
        model(ids[:, :121], **{CACHE: cache})
        cache.activate_past_recording()
        for piece in ids[:, 121:259].split([130, 1, 7], dim=1):
            model(piece, **{CACHE: cache})
        ours(ids[:, 259:261], **{CACHE: cache})
        with pytest.raises(ValueError, match="dropping 141 goes further"):
            cache.crop(-141)
        cache.crop(-dropped)
        changed = torch.cat([ids[:, : 261 - dropped], ids[:, :140]], dim=1)
        logits = ours(changed[:, -140:], **{CACHE: cache}).logits
        assert_close(logits, model(changed).logits[:, -140:])


@pytest.mark.parametrize("how", ["rebuilt", "shallow"])
@torch.no_grad()
def test_a_cache_of_sliding_layers_can_be_copied_by_its_parts(how):
    model, ids = tiny_model(layer_types=[SLIDING] * 2, sliding_window=8), documents([30])[0][None]
    ours, cache = patched(model), new_cache(model, "without a config")
    ours(ids[:, :20], **{CACHE: cache})
    if how == "rebuilt":
        clone = transformers.DynamicCache([(x.keys, x.values) for x in cache.layers])
    else:
        clone = copy.copy(cache)
        clone.layers = [*map(copy.copy, cache.layers)]
    for each in clone, cache:
        assert_close(ours(ids[:, 20:], **{CACHE: each}).logits, model(ids).logits[:, 20:])


@pytest.mark.parametrize("where", ["options", "model.layers.1", "lm_head"])
@torch.no_grad()
def test_a_call_that_fails_leaves_an_unpatched_models_cache_to_that_model(where):
    model, ids = tiny_model(), documents([20])[0][None]
    ours, given = patched(model), {CACHE: model(ids[:, :15])[CACHE]}
    is_option = where == "options"
    with pytest.raises(ValueError) if is_option else failing(ours.get_submodule(where)):
        ours(ids[:, 15:], output_attentions=is_option, **given)
    assert_close(model(ids[:, 15:], **given).logits, model(ids).logits[:, 15:])


@pytest.mark.skipif(POOLS_PADDING, reason="this transformers records no compressor's inputs")
@torch.no_grad()
def test_a_recorded_prompt_that_is_shorter_than_the_window_can_be_cropped():
    model, ids = tiny_model(), documents([103])[0][None]
    ours, cache = patched(model), new_cache(model, "recording")
    model(ids[:, :100], **{CACHE: cache})
    ours(ids[:, 100:], **{CACHE: cache})
    cache.crop(-90)
    assert_close(ours(ids[:, 13:], **{CACHE: cache}).logits, model(ids).logits[:, 13:])


@pytest.mark.skipif(POOLS_PADDING, reason="this transformers records no compressor's inputs")
@pytest.mark.parametrize("rows", [[1, 0], [1], [0, 0, 1]])
@pytest.mark.parametrize(
    ("kinds", "later"), [([HEAVY, SPARSE], 0), ([HEAVY, SPARSE], 9), ([HEAVY] * 2, 0)]
)
@torch.no_grad()
def test_what_was_recorded_before_a_change_of_rows_is_not_cropped(rows, kinds, later):
    """At 128 tokens the heavily compressed layers' tails are empty, so they do not show it."""
    model, ids = tiny_model(layer_types=kinds, index_topk=64), torch.stack(documents([140] * 2))
    ours, cache = patched(model), new_cache(model, "recording")
    model(ids[:, :128], **{CACHE: cache})
    cache.batch_select_indices(torch.tensor(rows))
    ids, expected = ids[rows, 128:], model(ids[rows]).logits[:, 128:]
    if later:
        model(ids[:, :later], **{CACHE: cache})
    assert_close(ours(ids[:, later:], **{CACHE: cache}).logits, expected[:, later:])
    with pytest.raises(ValueError, match="recorded them for the present rows"):
        cache.crop(-13)
    cache.crop(-12)
    assert_close(ours(ids, **{CACHE: cache}).logits, expected)


@pytest.mark.parametrize("rows", [slice(1, 3), [1, 2], (1, 2), torch.tensor([False, True, True])])
@torch.no_grad()
def test_rows_are_selected_by_any_index(rows):
    model, ids = tiny_model(), torch.stack(documents([9] * 3))
    cache = (ours := patched(model))(ids[:, :8])[CACHE]
    cache.batch_select_indices(rows)
    assert_close(ours(ids[1:, 8:], **{CACHE: cache}).logits, model(ids[1:]).logits[:, 8:])
