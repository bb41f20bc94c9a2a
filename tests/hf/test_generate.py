"""A patched model's `generate` and its cache, judged by the unpatched model on each prompt."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import c128_inductor as c128
from tests.support.harness import assert_same_bits
from tests.support.hf_models import (
    CACHE,
    VOCABULARY,
    assert_close,
    documents,
    packed,
    padded,
    patched,
    tiny_model,
    transformers,
    uncached,
    with_gaps,
)
from tests.support.serving import HEAVY, SPARSE, failing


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


@pytest.mark.parametrize("draft", [10, 40])
def test_drafts_that_are_rejected_leave_no_trace(draft):
    model, text = tiny_model(), documents([12])[0].repeat(10)
    if getattr(model, "_is_stateful", False):
        pytest.skip("this release of transformers allows the model no drafts")
    text = torch.cat([torch.arange(1, VOCABULARY), text])  # so that any token has a long draft
    options = {"prompt_lookup_num_tokens": draft, "return_dict_in_generate": True}
    output = patched(model).generate(text[None], max_new_tokens=45, **options)
    ours = output.sequences
    assert output[CACHE].layers[0].reach == 128  # no ring has grown to hold the prompt
    assert_same_bits(ours[:, len(text) :], uncached(model, [text], max_new_tokens=45))


@torch.no_grad()
def test_drafts_continue_a_cache_without_adding_its_tokens_again():
    model, ids = tiny_model(), documents([12])[0].repeat(5)[None]
    if getattr(model, "_is_stateful", False):
        pytest.skip("this release of transformers allows the model no drafts")
    ours, options = patched(model), {"prompt_lookup_num_tokens": 5, "max_new_tokens": 8}
    options |= {CACHE: ours(ids[:, :30])[CACHE], "attention_mask": torch.ones_like(ids)}
    with pytest.raises(ValueError, match="would add the 30 cached tokens a second time"):
        ours.generate(ids, **options)
    tokens = ours.generate(ids[:, 30:], **options)
    assert_same_bits(tokens[:, 30:], uncached(model, [ids[0]], max_new_tokens=8))


@torch.no_grad()
def test_a_cache_is_initialized_while_it_holds_tokens():
    model, ids = tiny_model(), documents([9])[0][None]
    cache = patched(model)(ids)[CACHE]
    cache.layers[0].offload()
    assert cache.is_initialized and cache.get_seq_length() == 9
    cache.reset()
    assert not cache.is_initialized
    with pytest.raises(ValueError, match="serves only patched ones: make a new one"):
        model(ids, **{CACHE: cache})


@torch.no_grad()
def test_prepared_inputs_may_be_edited_in_place_and_given_again_after_a_failure():
    model, ids = tiny_model(), documents([24])[0][None]
    ours, mask = patched(model), torch.ones_like(ids)
    given = {CACHE: ours(ids[:, :20])[CACHE], "attention_mask": mask}
    inputs = ours.prepare_inputs_for_generation(ids[:, 20:], **given)
    inputs.pop("position_ids", None)
    inputs["attention_mask"][:, 18:20] = 0
    with failing(ours.model.layers[1]):
        ours(**inputs)
    expected = model(torch.cat([ids[:, :18], ids[:, 20:]], dim=1)).logits[:, 18:]
    assert_close(ours(**inputs).logits, expected)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_each_chunk_may_be_given_the_whole_prompts_mask(has_gradients):
    model, texts = tiny_model(), documents([40, 30])
    ours, (ids, mask) = patched(model), padded(texts, "left").values()
    given = {CACHE: transformers.DynamicCache()}
    with torch.set_grad_enabled(has_gradients):
        found = torch.cat([ours(x, mask, **given).logits for x in ids.split(16, dim=1)], dim=1)
    assert_close(found[mask == 1], torch.cat([model(x[None]).logits[0] for x in texts]))


@torch.no_grad()
def test_a_users_recording_covers_the_prompts_of_generate():
    model, ids = tiny_model(), documents([70])[0][None]
    ours = patched(model)
    cache = ours.generate(ids[:, :20], max_new_tokens=1, return_dict_in_generate=True)[CACHE]
    cache.activate_past_recording()
    ours.generate(ids, max_new_tokens=4, **{CACHE: cache})
    cache.crop(20 - cache.get_seq_length())
    assert_close(ours(ids[:, 20:], **{CACHE: cache}).logits, model(ids).logits[:, 20:])


def test_accelerate_can_move_the_plan_of_a_first_call_with_gradients():
    utils, ids = pytest.importorskip("accelerate.utils"), documents([9])[0][None]
    ours = patched(tiny_model())
    inputs = ours.prepare_inputs_for_generation(ids, **{CACHE: transformers.DynamicCache()})
    assert_close(ours(**utils.send_to_device(inputs, "cpu")).logits, ours(ids).logits)


@torch.no_grad()
def test_a_returned_cache_can_be_copied_widened_cropped_and_grown():
    model, ids = tiny_model(layer_types=[HEAVY]), torch.stack(documents([4200, 4200]))
    ours = patched(model)
    expected, cache = ours(ids, use_cache=False).logits, ours(ids[:, :130])[CACHE]
    cache = copy.deepcopy(cache)
    with pytest.raises(ValueError, match=r"cropped to 128 tokens under.*dropping 129"):
        cache.crop(-129)
    cache.crop(-4)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 2]))
    rows = [1, 0, 1]
    assert_close(ours(ids[rows, 126:], past_key_values=cache).logits, expected[rows, 126:])
    assert cache.get_seq_length() == 4200
    cache.reset()
    assert_close(ours(ids[:1, :9], past_key_values=cache).logits, expected[:1, :9])


@pytest.mark.parametrize("has_gradients", [False, True])
def test_each_layer_of_a_cache_shows_the_keys_of_its_window(has_gradients):
    model, texts = tiny_model(), documents([200, 9])
    with torch.set_grad_enabled(has_gradients):
        cache = copy.deepcopy(patched(model)(**padded(texts, "left"))[CACHE])
    cache.reorder_cache(torch.tensor([1, 0]))
    assert [cache.get_seq_length(number) for number in range(len(cache))] == [200] * 3
    for row, text in enumerate(reversed(texts)):
        for ours, theirs in zip(cache.layers, model(text[None])[CACHE].layers, strict=True):
            missing = 127 - theirs.keys.shape[2]
            assert_close(ours.keys[row], F.pad(theirs.keys[0], (0, 0, missing, 0)))
            assert_same_bits(ours.values, ours.keys)
    with pytest.raises(ValueError, match="cannot be replaced"):
        cache.layers[1].keys = cache.layers[0].keys


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_cache_passes_between_models_that_have_the_same_layers(checkpoints):
    base, ids = tiny_model(index_topk=64), documents([150])[0][None]
    tuned = copy.deepcopy(base)
    with torch.no_grad():
        for layer in tuned.model.layers:
            layer.self_attn.kv_proj.weight.mul_(-2)

    def results(first, second):
        cache = transformers.DynamicCache(config=first.config)
        logits = [first(ids[:, :100], **{CACHE: cache}).logits]
        with torch.set_grad_enabled(not checkpoints):
            logits.append(second(ids[:, 100:140], **{CACHE: cache}).logits)
        weight = first.model.layers[0].self_attn.kv_proj.weight
        grads = torch.autograd.grad(torch.cat(logits, 1).square().sum(2).mean(), weight)
        with torch.no_grad():
            return *logits, *grads, first.eval()(ids[:, 140:], **{CACHE: cache}).logits

    ours = patched(base)
    if checkpoints:
        ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(results(ours, patched(tuned)), results(base, tuned))


def test_a_cache_that_cannot_be_used_is_refused_by_name():
    model, texts = tiny_model(layer_types=[HEAVY]), documents([9, 4])
    ours, ids = patched(model), texts[0][None]
    with pytest.raises(ValueError, match="no other cache_implementation, got QuantizedCache"):
        ours(ids, past_key_values=object.__new__(transformers.QuantizedCache))
    for mode in torch.no_grad(), torch.enable_grad():
        with mode, pytest.raises(ValueError, match="this cache holds nothing"):
            (cache := ours(**packed(texts))[CACHE]).crop(-1)
            ours(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="filled by a model with other attention layers"):
        ours(ids, past_key_values=patched(tiny_model(layer_types=[SPARSE]))(ids)[CACHE])
    with torch.no_grad():
        with pytest.raises(ValueError, match="packed documents cannot go into a cache"):
            ours(**packed(texts), past_key_values=transformers.DynamicCache())
        with pytest.raises(ValueError, match=r"must mark the \[9, 4\] tokens"):
            ours(ids.expand(2, -1), past_key_values=ours(**padded(texts, "left"))[CACHE])


@torch.no_grad()
def test_turns_with_padding_anywhere_are_cached_and_cropped_as_their_tokens_alone():
    model, turns = tiny_model(), [documents([130, 9]), documents([3, 20])]
    ours, first, second = patched(model), padded(turns[0], "right"), with_gaps(turns[1], 24)
    ids, mask = (torch.cat([first[name], second[name]], dim=1) for name in first)
    whole = [model(torch.cat(texts)[None]).logits[0] for texts in zip(*turns, strict=True)]
    cache = ours(**first)[CACHE]
    for start in 130, 125:
        logits = ours(ids[:, start:], mask, past_key_values=cache).logits
        for row, is_token in enumerate(mask[:, start:] == 1):
            assert_close(logits[row, is_token], whole[row][-is_token.sum() :])
        cache.crop(-29)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_carries_on_from_a_prompt_with_padding_inside_or_after_it(use_cache):
    model, texts = tiny_model(layer_types=[SPARSE]), documents([20, 12])
    ours, options = patched(model), {"max_new_tokens": 4, "use_cache": use_cache}
    inside = with_gaps([text[:-1] for text in texts], 25)["input_ids"]
    inside = torch.cat([inside, torch.stack([text[-1:] for text in texts])], dim=1)
    tokens = ours.generate(inside, attention_mask=(inside != 0).long(), **options)
    assert_same_bits(tokens[:, 26:], uncached(model, texts, max_new_tokens=4))
    # The first new token after right padding is predicted from the padding.
    new = ours.generate(**padded(texts, "right"), **options)[1, 20:]
    assert_same_bits(
        new[1:], uncached(model, [torch.cat([texts[1], new[:1]])], max_new_tokens=3)[0]
    )


@pytest.mark.parametrize("where", ["embedding", "model.layers.1.mlp", "lm_head"])
@pytest.mark.parametrize("cached", [0, 140])
@torch.no_grad()
def test_a_call_that_fails_is_as_if_it_had_not_been_made(where, cached):
    model, ids = tiny_model(), documents([143])[0][None]
    ours, cache = patched(model), transformers.DynamicCache()
    if cached:
        ours(ids[:, :cached], past_key_values=cache)
    if where == "embedding":
        with pytest.raises(IndexError):
            ours(torch.full((1, 100), VOCABULARY), past_key_values=cache)
    else:
        with failing(ours.get_submodule(where)):
            ours(ids[:, :128], past_key_values=cache)
    assert cache.get_seq_length() == cached
    logits = ours(ids[:, cached:], past_key_values=cache).logits
    assert_close(logits, model(ids).logits[:, cached:])


@torch.no_grad()
def test_a_failed_calls_tokens_count_against_the_reach_of_crop():
    model, ids = tiny_model(), documents([300])[0][None]
    ours = patched(model)
    cache = ours(ids[:, :200])[CACHE]
    with failing(ours.lm_head):
        ours(ids[:, :100], past_key_values=cache)
    with pytest.raises(ValueError, match="even in a call that failed, and dropping 29"):
        cache.crop(-29)
    cache.crop(-28)
    assert_close(ours(ids[:, 172:], past_key_values=cache).logits, model(ids).logits[:, 172:])


@torch.no_grad()
def test_a_long_call_that_fails_between_layers_leaves_a_cache_that_refuses():
    ours, ids = patched(tiny_model(layer_types=[HEAVY, HEAVY])), documents([200])[0][None]
    cache = ours(ids)[CACHE]
    with failing(ours.model.layers[1]):
        ours(ids, past_key_values=cache)
    with pytest.raises(ValueError, match="damaged by a call that failed"):
        ours(ids[:, :1], past_key_values=cache)
    cache.reset()
    assert_close(ours(ids, past_key_values=cache).logits, ours(ids, use_cache=False).logits)


@pytest.mark.parametrize(("cached", "new"), [(126, 1), (127, 1), (126, 140)])
def test_a_call_after_a_prefix_without_gradients_has_those_of_its_own_tokens(device, cached, new):
    """The judge runs the whole sequence, and detaches what a cache would hold of the prefix."""
    model = tiny_model(device)
    ours, ids = patched(model), torch.stack(documents([cached + new] * 2, device))
    with torch.no_grad():
        cache = ours(ids[:, :cached])[CACHE]
    logits = ours(ids[:, cached:], past_key_values=copy.deepcopy(cache)).logits

    def hold(module, rows):
        module.register_forward_hook(
            lambda _, __, y: torch.cat([y[:, :rows].detach(), y[:, rows:]], dim=1)
        )

    for attention in (layer.self_attn for layer in model.model.layers):
        hold(attention.kv_norm, cached)
        if (compressor := attention.compressor) is not None:
            hold(compressor.kv_proj, cached)
            hold(compressor.gate_proj, cached)
            hold(compressor.kv_norm, cached // len(compressor.position_bias))
    expected = model(ids, use_cache=False).logits[:, cached:]
    assert_close(logits, expected)
    (logits.square().mean() + expected.square().mean()).backward()
    assert_close(
        *(
            {name: 0 * x if x.grad is None else x.grad for name, x in side.named_parameters()}
            for side in (ours, model)
        )
    )


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn], ids=str)
@torch.no_grad()
def test_a_recording_cache_grows_to_drop_all_since_its_last_crop(dtype):
    model, ids = tiny_model(head_dim=128, partial_rotary_factor=0.125), documents([400])[0][None]
    ours = c128.hf.patch(model, cache_dtype=dtype)
    cache = ours(ids[:, :300])[CACHE]
    assert cache.layers[0].cache.layers[0].window.dtype == (torch.uint8 if dtype else torch.float32)
    expected = ours(ids[:, 300:310], past_key_values=copy.deepcopy(cache)).logits
    cache.activate_past_recording()
    ours(ids[:, 300:].flip(1), past_key_values=cache)
    cache.crop(-100)
    assert_close(ours(ids[:, 300:310], past_key_values=cache).logits, expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_static_cache_generates_the_same_tokens(options):
    model, texts = tiny_model(), documents([126, 30])
    options = options | {"max_new_tokens": 5}
    ours = patched(model).generate(
        **padded(texts, "left"), cache_implementation="static", **options
    )
    assert_same_bits(ours[:, 126:], uncached(model, texts, **options))


@torch.no_grad()
def test_a_mask_that_is_replaced_after_the_inputs_were_prepared_is_obeyed():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([9])[0][None]
    ours, given = patched(model), {CACHE: transformers.DynamicCache()}
    inputs = ours.prepare_inputs_for_generation(ids, attention_mask=torch.ones_like(ids), **given)
    inputs["attention_mask"] = (torch.arange(9) >= 3).long()[None]
    assert_close(ours(**inputs).logits[:, 3:], model(ids[:, 3:]).logits)


@torch.no_grad()
def test_a_cache_that_is_reset_follows_the_models_new_dtype():
    ours, ids = patched(tiny_model()).bfloat16(), documents([20])[0][None]
    (cache := ours(ids)[CACHE]).reset()
    ours.float()(ids[:, :9], **{CACHE: cache})
    assert_close(ours(ids[:, 9:], **{CACHE: cache}).logits, ours(ids).logits[:, 9:])


@torch.no_grad()
def test_a_pickled_cache_holds_no_weights_and_serves_a_model_with_the_same_layers():
    model, ids = tiny_model(layer_types=[HEAVY, SPARSE]), documents([40])[0][None]
    # Asking for hidden states leaves hooks on the layers, which cannot be pickled.
    saved = pickle.dumps(patched(model)(ids[:, :30], output_hidden_states=True)[CACHE])
    assert b"q_a_proj" not in saved
    cache = pickle.loads(pickle.dumps(copy.deepcopy(pickle.loads(saved))))
    with pytest.raises(ValueError, match="filled by a model with other attention layers"):
        patched(tiny_model(layer_types=[SPARSE, HEAVY]))(ids[:, 30:], **{CACHE: cache})
    assert_close(patched(model)(ids[:, 30:], **{CACHE: cache}).logits, model(ids).logits[:, 30:])


def test_no_tokens_and_a_c128_cache_in_generate_are_refused_by_name():
    model, ids = tiny_model(layer_types=[SPARSE]), documents([12])[0][None]
    ours = patched(model)
    with torch.no_grad():
        given, paged = {CACHE: ours(ids[:, :9])[CACHE]}, c128.Cache(ours, 1, 100)
    with pytest.raises(ValueError, match="at least one token"):
        ours(ids[:, :0], **given)
    with pytest.raises(ValueError, match="at least one token"):
        ours(ids[:, :0], offsets=paged.extend([], []), **{CACHE: paged})
    with pytest.raises(TypeError, match="generate takes a DynamicCache or a StaticCache"):
        ours.generate(ids, max_new_tokens=1, **{CACHE: paged})
    assert_close(ours(ids[:, 9:], **given).logits, model(ids).logits[:, 9:])


@pytest.mark.parametrize("ratio", [4, 128])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_sparse_and_heavily_compressed_layers_may_share_a_ratio(device, ratio, has_gradients):
    plain = tiny_model(device, compress_rates={HEAVY: ratio, SPARSE: ratio}, index_topk=128)
    ours, ids = patched(plain), torch.stack(documents([270] * 2, device))
    cache = transformers.DynamicCache(config=plain.config)
    with torch.set_grad_enabled(has_gradients):
        pieces = ids.split([126, 1, 1, 1, 6, 135], dim=1)
        logits = torch.cat([ours(x, **{CACHE: cache}).logits for x in pieces], dim=1)
    assert_close(logits, plain(ids).logits)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@torch.no_grad()
def test_generate_keeps_fp8_pages(device, kind):
    model = tiny_model(device, head_dim=128, partial_rotary_factor=0.125)
    ours = c128.hf.patch(model, cache_dtype=torch.float8_e4m3fn)
    options = {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    ids = documents([126], device)[0][None]
    output = ours.generate(ids, max_new_tokens=5, cache_implementation=kind, **options)
    assert {x.window.dtype for x in output[CACHE].layers[0].cache.layers} == {torch.uint8}
    cache, pieces = transformers.DynamicCache(), output.sequences[:, :-1].split([126] + [1] * 4, 1)
    assert_close([*output.logits], [ours(x, **{CACHE: cache}).logits[:, -1] for x in pieces])
