"""A mask hides tokens that a patched model's cache holds, and shows them again."""

import collections
import copy
import pickle
import random

import pytest
import torch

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


@pytest.mark.parametrize("kinds", [[SLIDING] * 2, [HEAVY, SPARSE]])
@torch.no_grad()
def test_a_mask_may_hide_the_latest_tokens_of_each_row(device, kinds):
    model = tiny_model(device, layer_types=kinds, index_topk=64)
    ours, ids, kept = patched(model), torch.stack(documents([140] * 3, device)), [130, 0, 121]
    cache = ours(ids[:, :130])[CACHE]
    columns = torch.arange(140, device=device)
    in_an_entry, too_many = columns == 125, (columns >= 1) & (columns < 130)
    causes = {"may change no compressed entry": in_an_entry, "crop could reach": too_many}
    for cause, hidden in causes.items() if HEAVY in kinds else []:
        with pytest.raises(ValueError, match=cause):
            ours(ids[:, 130:], (~hidden).expand(3, -1), **{CACHE: cache})
    mask = (columns < columns.new_tensor(kept)[:, None]) | (columns >= 130)
    found = [
        ours(ids[:, start:end], mask[:, :end], **{CACHE: cache}).logits
        for start, end in [(130, 131), (131, 140)]
    ]
    expected = [
        model(text[is_token][None]).logits[0, -10:]
        for text, is_token in zip(ids, mask, strict=True)
    ]
    assert_close(torch.cat(found, dim=1), torch.stack(expected))


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("kept", [1, 42])
def test_a_mask_may_hide_any_latest_tokens_of_a_sequence_within_the_window(
    device, has_gradients, kept
):
    model = tiny_model(device, layer_types=[HEAVY, SPARSE], index_topk=64)
    ours, ids = patched(model), documents([140], device)[0][None]
    columns = torch.arange(140, device=device)[None]
    mask = (columns < kept) | (columns >= 127)
    with torch.set_grad_enabled(has_gradients):
        given = {CACHE: ours(ids[:, :127])[CACHE]}
        found = [
            ours(ids[:, a:b], mask[:, :b], **given).logits for a, b in [(127, 128), (128, 140)]
        ]
    assert_close(torch.cat(found, dim=1), model(ids[mask][None]).logits[:, kept:])


@torch.no_grad()
def test_a_mask_that_changes_an_entry_is_refused_though_its_count_is_right(device):
    model, ids = tiny_model(device), documents([13], device)[0][None]
    ours, columns = patched(model), torch.arange(13, device=device)[None]
    cache = ours(ids[:, :10])[CACHE]
    ours(ids[:, 10:12], columns[:, :12] != 9, **{CACHE: cache})
    with pytest.raises(ValueError, match=r"a first difference at \[0, 7\]"):
        ours(ids[:, 12:], columns != 7, **{CACHE: cache})
    logits = ours(ids[:, 12:], columns != 9, **{CACHE: cache}).logits
    assert_close(logits, model(ids[columns != 9][None]).logits[:, -1:])


@pytest.mark.parametrize("kinds", [[SLIDING] * 2, [HEAVY] * 2])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_mask_moves_between_branches(device, has_gradients, kinds):
    model, ids = tiny_model(device, kinds), torch.stack(documents([160] * 2, device))
    ours, cache, columns = patched(model), transformers.DynamicCache(), torch.arange(160)
    spans = {
        "trunk": (0, 140),
        "a": (140, 145),
        "b": (145, 148),
        "aa": (148, 150),
        "bb": (150, 160),
    }
    paths = {"a": [], "b": [], "aa": ["a"], "bb": ["b"]}
    with torch.set_grad_enabled(has_gradients):
        ours(ids[:, :140], **{CACHE: cache})
        for name, earlier in paths.items():
            start, stop = spans[name]
            parts = [columns[slice(*spans[x])] for x in ("trunk", *earlier, name)]
            mask = torch.isin(columns[:stop], path := torch.cat(parts)).to(device).expand(2, -1)
            logits = ours(ids[:, start:stop], mask, **{CACHE: cache}).logits
            assert_close(logits, model(ids[:, path]).logits[:, start - stop :])
            cache.reorder_cache(torch.tensor([1, 0]))
            cache, ids = copy.deepcopy(cache), ids.flip(0)


@torch.no_grad()
def test_with_only_sliding_layers_a_mask_evicts_keys_as_it_does_unpatched(device):
    model, ids = tiny_model(device, [SLIDING] * 2), documents([60], device)[0][None]
    mask = (torch.arange(60, device=device) % 7 != 3).index_fill(0, ids.new_tensor([52, 59]), 1)[
        None
    ]

    def steps(side):
        given = {CACHE: side(ids[:, :50])[CACHE]}
        return [side(ids[:, a:b], mask[:, :b], **given).logits for a, b in [(50, 51), (51, 60)]]

    assert_close(steps(patched(model)), steps(model))
    cache = patched(model)(ids[:, :50], mask[:, :50])[CACHE]
    with pytest.raises(ValueError, match="show only tokens that crop could reach"):
        patched(model)(ids[:, 50:], **{CACHE: cache})  # this shows what was padding


@pytest.mark.parametrize("hides", [False, True])
@torch.no_grad()
def test_a_mask_that_changes_outside_the_window_moves_no_position(hides):
    model, texts = tiny_model(layer_types=[SLIDING] * 2, sliding_window=8), documents([40, 45])
    ours, (ids, mask) = patched(model), padded(texts, "left").values()
    given = {CACHE: ours(ids[:, :40], mask[:, :40])[CACHE]}
    mask = (torch.arange(45) >= 10 * hides).expand(2, -1)
    found = [ours(ids[:, a:b], mask[:, :b], **given).logits for a, b in [(40, 41), (41, 45)]]
    expected = [model(x[None]).logits[0, -5:] for x in texts]
    assert_close(torch.cat(found, dim=1), torch.stack(expected))


@torch.no_grad()
def test_a_mask_may_move_the_cached_padding_to_the_left(device):
    model, ids = tiny_model(device), documents([9], device)[0][None]
    ours, columns = patched(model), torch.arange(9, device=device)[None]
    cache = ours(ids[:, :8], columns[:, :8] < 5)[CACHE]
    logits = ours(ids[:, 8:], columns >= 3, **{CACHE: cache}).logits
    assert_close(logits, model(ids[:, [0, 1, 2, 3, 4, 8]]).logits[:, -1:])


def test_gradients_reach_tokens_that_were_hidden_for_a_while():
    model, ids = tiny_model(layer_types=[HEAVY, SPARSE], index_topk=64), documents([30])[0][None]
    ours, columns = patched(model), torch.arange(30)[None]
    given = {CACHE: ours(ids[:, :11])[CACHE]}
    ours(ids[:, 11:12], (columns[:, :12] - 9) // 2 != 0, **given)
    ours(ids[:, 12:], columns != 11, **given).logits.square().sum().backward()
    model(ids[columns != 11][None]).logits[:, 11:].square().sum().backward()
    for name, x in model.named_parameters():
        if x.grad is not None:
            torch.testing.assert_close(ours.get_parameter(name).grad, x.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("how", ["crop", "call"])
def test_hidden_tokens_leave_the_graph_with_the_others(how):
    model, ids = tiny_model(layer_types=[HEAVY]), documents([14])[0][None]
    ours, columns = patched(model), torch.arange(14)[None]
    given = {CACHE: ours(ids[:, :11])[CACHE]}
    ours(ids[:, 11:12], columns[:, :12] != 10, **given).logits.sum().backward()
    with torch.no_grad():
        if how == "crop":
            given[CACHE].crop(0)
        else:
            ours(ids[:, 12:13], columns[:, :13] != 10, **given)
    start = given[CACHE].get_seq_length()
    logits = ours(ids[:, start:], (columns < 11) | (columns >= start), **given).logits
    logits.sum().backward()  # this would raise if it reached the graph that has been freed
    assert_close(logits, model(torch.cat([ids[:, :11], ids[:, start:]], dim=1)).logits[:, 11:])


def changed_mask(rng, mask, columns, ratio):
    """Whether it changes an entry and whether it shows a token, and the mask."""
    marked, row = mask.clone(), rng.randrange(len(mask))
    for _ in range(rng.randint(0, 3)):
        marked[row, columns - rng.randint(1, 4)] ^= True
    common = (mask & ((mask != marked).cumsum(1) == 0))[row, :columns].sum()
    changes_entry = marked[row, :columns].sum() // ratio > common // ratio
    return (bool(changes_entry), bool((marked > mask).any())), marked


@pytest.mark.parametrize("kind", [HEAVY, SPARSE])
@pytest.mark.parametrize(
    "how", ["pages", "tensors", "mixed", pytest.param("one graph", marks=pytest.mark.slow)]
)
def test_any_mask_that_changes_no_entry_is_followed(device, kind, how):
    """With one layer a key depends only on its token and position, so a whole call can judge."""
    model, rng = tiny_model(device, [kind], index_topk=64), random.Random(0)
    ours, ids, start = patched(model), torch.stack(documents([250] * 2, device)), 129
    ratio, step = {HEAVY: 128, SPARSE: 4}[kind], lambda *x, **options: ours(*x, **options).logits
    if how == "one graph":
        step = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    with torch.no_grad():
        given = {CACHE: ours(ids[:, :start])[CACHE]}
    mask, positions = torch.ones_like(ids, dtype=torch.bool), torch.ones_like(ids).cumsum(1) - 1
    tried = collections.Counter()
    for _ in range(40):
        stop = start + (1 if how == "one graph" else rng.randint(1, 2))
        choices = dict(changed_mask(rng, mask, start, ratio) for _ in range(30))
        tried[effect := min(choices, key=tried.__getitem__)] += 1
        changes_entry, marked = effect[0], choices[effect]
        with torch.set_grad_enabled(how == "tensors" or (how == "mixed" and rng.random() < 0.5)):
            if changes_entry:
                with pytest.raises(ValueError, match="may change no compressed entry"):
                    step(ids[:, start:stop], marked[:, :stop], **given)
                continue
            logits = step(ids[:, start:stop], marked[:, :stop], **given)
        for row, is_token in enumerate(marked[:, :stop]):
            last = positions[row, :start][is_token[:start]][-1]
            positions[row, start:stop] = last + 1 + torch.arange(stop - start, device=device)
            # transformers 5.17 takes a position for the count, and would show it later entries.
            for end in range(start + 1, stop + 1):
                text, places = (x[row, :end][is_token[:end]][None] for x in (ids, positions))
                expected = model(text, torch.ones_like(text), places, use_cache=False).logits
                assert_close(logits[row, end - start - 1], expected[0, -1])
        mask, start = marked, stop
        if how == "mixed":
            given = pickle.loads(pickle.dumps(given))
    assert {(True, False), (False, False), (False, True)} <= {*tried}


@pytest.mark.parametrize("kind", [HEAVY, SLIDING])
@torch.no_grad()
def test_padding_that_moves_to_the_left_does_not_show_rejected_drafts(kind):
    model, ids = tiny_model(layer_types=[kind]), documents([7])[0][None]
    ours, mask = patched(model), torch.tensor([[1, 1, 1, 0, 0, 1, 1]])
    given = {CACHE: ours(ids[:, :5])[CACHE]}
    ours(ids[:, 5:6], mask[:, :6], **given)
    logits = ours(ids[:, 6:], mask.sort().values, **given).logits
    assert_close(logits, model(ids[mask == 1][None]).logits[:, -1:])


@torch.no_grad()
def test_sliding_layers_show_what_was_hidden_when_an_unpatched_models_cache_was_converted():
    model, ids = tiny_model(layer_types=[SLIDING] * 2), documents([12])[0][None]
    ours, columns = patched(model), torch.arange(12)[None]
    given = {CACHE: model(ids[:, :10])[CACHE]}
    for stop, mask in (11, (columns < 8) | (columns > 9)), (12, columns != 10):
        position = mask[:, :stop].sum(1, keepdim=True) - 1
        logits = ours(ids[:, stop - 1 : stop], mask[:, :stop], position, **given).logits
        assert_close(logits, model(ids[mask & (columns < stop)][None]).logits[:, -1:])
