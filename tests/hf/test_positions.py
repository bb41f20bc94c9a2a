"""`position_ids` that do not count the tokens from 0, and `is_causal=False`, in a patched model."""

import contextlib
import warnings

import pytest
import torch

import c128_inductor as c128
from c128_inductor.hf import _forward
from tests.support.harness import assert_same_bits
from tests.support.hf_models import (
    CACHE,
    assert_close,
    documents,
    packed,
    padded,
    patched,
    tiny_model,
    transformers,
)
from tests.support.serving import HEAVY, SLIDING, SPARSE

OTHER = "position_ids do not count"


def span(start, stop):
    return torch.arange(start, stop)[None]


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "position_ids")
        yield


def test_positions_that_jump_are_warned_of_once_and_those_that_restart_are_not():
    model, ids = patched(tiny_model(layer_types=[HEAVY])), documents([8])[0][None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for start, count in (0, 0), (500, 1), (500, 1):
            positions = torch.cat([torch.arange(4), torch.arange(4) + start])[None]
            model(ids, torch.ones_like(ids), positions)
            assert sum("position_ids jump" in str(x.message) for x in caught) == count
    assert not any(OTHER in str(x.message) for x in caught)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("gradients", [False, True])
def test_positions_from_above_0_give_the_answer_for_the_count_and_one_warning(use_cache, gradients):
    """The unpatched model shifts the tokens and not the entries, so its answer is no right one."""
    model, ids = tiny_model(layer_types=[SPARSE]), documents([30])[0][None]
    ours, expected = patched(model), model(ids).logits
    call = {"input_ids": ids, "position_ids": span(500, 530), "use_cache": use_cache}
    assert not torch.allclose(model(**call).logits, expected, atol=0.01)
    with torch.set_grad_enabled(gradients):
        with pytest.warns(UserWarning, match=OTHER) as caught:
            assert_close(ours(**call).logits, expected)
        with no_warning():
            ours(**call)
    assert sum(OTHER in str(x.message) for x in caught) == 1


@pytest.mark.parametrize("how", ["model", "forward", "in place", "no hook"])
@pytest.mark.parametrize(("first", "message"), [(5, OTHER), (0, "position_ids jump")])
def test_a_call_without_a_cache_warns_however_it_is_made(how, first, message):
    model, ids = tiny_model(layer_types=[HEAVY]).model, documents([8])[0][None]
    ours, options = patched(model), {"backend": "eager", "fullgraph": True}
    if how == "model":
        ours = torch.compile(ours, **options)
    elif how == "forward":
        ours.forward = torch.compile(ours.forward, **options)
    elif how == "in place":
        ours.compile(**options)
    else:
        ours = ours.forward
    with pytest.warns(UserWarning, match=message):
        output = ours(ids, None, torch.cat([span(first, first + 4), span(9, 13)], dim=1))
    start = 0 if first else 4
    assert_close(output[0][:, start:], model(ids[:, start:])[0])


@pytest.mark.parametrize(("start", "count"), [(500, 1), (500, 5), (0, 5), (19, 1)])
@pytest.mark.parametrize("is_compiled", [False, True])
@torch.no_grad()
def test_positions_that_disagree_with_the_cache_are_warned_of(start, count, is_compiled):
    model, ids = tiny_model(layer_types=[SPARSE]), documents([20 + count])[0][None]
    ours = patched(model)
    with no_warning():
        cache = ours(ids[:, :20], position_ids=span(0, 20))[CACHE]
    if is_compiled:
        ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match=OTHER):
        output = ours(ids[:, 20:], position_ids=span(start, start + count), **{CACHE: cache})
    assert_close(output.logits, model(ids).logits[:, 20:])


@torch.no_grad()
def test_other_positions_are_warned_of_in_generate_and_beside_a_c128_cache():
    model, ids = tiny_model(layer_types=[HEAVY]), documents([9])[0][None]
    with pytest.warns(UserWarning, match=OTHER):
        patched(model).generate(ids, position_ids=span(5, 14), max_new_tokens=2)
    cache = c128.Cache(ours := patched(model))
    with no_warning():
        ours(ids, position_ids=span(0, 9), offsets=cache.extend([0], [9]), **{CACHE: cache})
    with pytest.warns(UserWarning, match=OTHER):
        ours(ids, position_ids=span(0, 9), offsets=cache.extend([0], [9]), **{CACHE: cache})


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=str)
def test_generate_reads_only_the_prompts_positions_and_warns_of_nothing(options, monkeypatch):
    ours, texts, widths = patched(tiny_model(layer_types=[SPARSE])), documents([20, 7]), []
    warn = _forward.check_step

    def record(body, plan, arguments):
        widths.append(arguments["position_ids"].shape[1])
        warn(body, plan, arguments)

    monkeypatch.setattr(_forward, "check_step", record)
    with no_warning():
        ours.generate(**padded(texts, "left"), max_new_tokens=4, **options)
        ours(**packed(texts))
    assert widths == [20]


@pytest.mark.parametrize("gradients", [False, True])
def test_a_model_of_sliding_layers_follows_any_positions(device, gradients):
    model, ids = tiny_model(device, [SLIDING] * 2), torch.stack(documents([150] * 2, device))
    ours, rows = patched(model), torch.tensor([[0], [7]])
    jumping = torch.cat([span(720, 723), span(800, 803)], dim=1)
    calls = [span(500, 640) + rows, span(700, 701) - rows, jumping, span(790, 793)]
    calls = [x.to(device) for x in calls]
    caches = [transformers.DynamicCache(config=model.config) for _ in range(2)]
    with no_warning(), torch.set_grad_enabled(gradients):
        for piece, positions in zip(ids.split([140, 1, 6, 3], dim=1), calls, strict=True):
            pairs = zip((ours, model), caches, strict=True)
            assert_close(*(x(piece, None, positions, **{CACHE: y}).logits for x, y in pairs))
        call = {"input_ids": ids, "position_ids": span(500, 650).to(device), "use_cache": False}
        assert_close(ours(**call).logits, model(**call).logits)


def test_a_model_of_sliding_layers_generates_from_any_position_with_no_break():
    model, ids = tiny_model(layer_types=[SLIDING]), documents([20])[0][None]
    ours, options = patched(model), {"position_ids": span(500, 520), "max_new_tokens": 6}
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    with no_warning():
        assert_same_bits(ours.generate(ids, **options), model.generate(ids, **options))


@pytest.mark.parametrize("positions", [None, span(50, 52)], ids=["dropped", "replaced"])
@torch.no_grad()
def test_positions_that_change_after_a_step_is_prepared_are_followed(positions):
    """PEFT's prompt tuning drops those of `generate`, which leave out its virtual tokens."""
    model, ids, logits = tiny_model(layer_types=[SLIDING]), documents([11])[0][None], []
    for side in patched(model), model:
        given = {"position_ids": span(5, 7), CACHE: side(ids[:, :9])[CACHE]}
        inputs = side.prepare_inputs_for_generation(ids[:, 9:], **given)
        logits.append(side(**inputs | {"position_ids": positions}).logits)
    assert_close(*logits)


@pytest.mark.parametrize(
    ("kind", "start", "message"),
    [(SPARSE, 500, "position_ids jump within a row"), (SLIDING, 0, "^packed documents cannot")],
)
@torch.no_grad()
def test_a_second_document_in_a_continued_call_is_refused_by_its_cause(kind, start, message):
    ours, ids = patched(tiny_model(layer_types=[kind])), documents([4])[0][None]
    positions = torch.cat([span(4, 6), span(start, start + 2)], dim=1)
    with pytest.raises(ValueError, match=message):
        ours(ids, position_ids=positions, **{CACHE: ours(ids)[CACHE]})


@pytest.mark.parametrize("form", ["argument", "config", "left", "packed", "compiled"])
@pytest.mark.parametrize("kinds", [[SLIDING] * 2, [HEAVY, SPARSE]])
def test_a_model_attends_both_ways(device, form, kinds):
    model, texts = tiny_model(device, kinds, index_topk=128), documents([300, 140], device)
    batch, options = packed(texts) if form == "packed" else padded(texts, "left"), {}
    if form == "config":
        model.config.is_causal = False
    else:
        options = {"is_causal": False}
    if form == "argument":
        batch, texts = {"input_ids": texts[0][None]}, texts[:1]
    ours = patched(model)
    forward = torch.compile(ours, backend="aot_eager", fullgraph=True, disable=form != "compiled")
    logits = forward(**batch, **options).logits[batch["input_ids"] != 0]
    expected = torch.cat([model(x[None], **options).logits[0] for x in texts])
    (logits.sin().mean() + expected.sin().mean()).backward()
    assert_close(logits, expected)
    assert_close(*({n: x.grad for n, x in side.named_parameters()} for side in (ours, model)))


@torch.no_grad()
def test_a_prefix_that_attends_both_ways_takes_several_more_tokens_only_causally():
    model, ids = tiny_model(layer_types=[SLIDING] * 2), documents([150])[0][None]
    ours = patched(model)
    given, theirs = ({CACHE: x(ids[:, :140], is_causal=False)[CACHE]} for x in (ours, model))
    with pytest.raises(ValueError, match="is_causal=False cannot use"):
        ours(ids[:, 140:], is_causal=False, **given)
    assert_close(ours(ids[:, 140:], **given).logits, model(ids[:, 140:], **theirs).logits)


@torch.no_grad()
def test_generate_attends_both_ways_where_the_cache_holds_only_the_causal_window():
    model, ids = tiny_model(layer_types=[SLIDING] * 2), documents([126])[0][None]
    model.config.is_causal = False
    ours, options = patched(model), {"output_logits": True, "return_dict_in_generate": True}
    assert_close(*(x.generate(ids, max_new_tokens=6, **options).logits for x in (ours, model)))
    recording = transformers.DynamicCache(config=model.config)
    recording.activate_past_recording()
    for cache in (
        recording,
        transformers.DynamicCache(),
        transformers.StaticCache(model.config, 200),
    ):
        ours(ids.repeat(1, 2)[:, :128], **{CACHE: cache})
        with pytest.raises(ValueError, match="is_causal=False cannot use"):
            ours(ids[:, :1], **{CACHE: cache})


@pytest.mark.parametrize("has_gradients", [False, True])
def test_blocks_attend_both_ways_while_the_cache_holds_every_key(device, has_gradients):
    model, ids = tiny_model(device, [SLIDING] * 2), documents([270], device)[0][None]

    def blocks(side):
        given = {CACHE: transformers.DynamicCache(config=model.config), "is_causal": False}
        with torch.set_grad_enabled(has_gradients):
            return [side(x, **given).logits for x in ids.split([100, 1, 26, 143], dim=1)]

    assert_close(blocks(patched(model)), blocks(model))
