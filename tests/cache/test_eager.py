"""An eager step of decodes takes shortcuts, which change no bit of its results or of the cache."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import c128_inductor as c128
from c128_inductor._ops import registry
from c128_inductor.kernels.common.pages import FP8
from tests.support.harness import assert_same_bits
from tests.support.serving import SPARSE, Server, Stack, spoil, twin


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("pages", [None, torch.bfloat16, FP8], ids=str)
@pytest.mark.parametrize("starts", [[0], [1, 7, 1], [124, 64]], ids=str)
def test_decodes_have_the_bits_of_the_general_path(device, starts, pages):
    model, slots = Stack(head_dim=128, index_head_dim=64).to(device), [2, 0, 1][: len(starts)]
    cache = c128.Cache(model, 3, 400, dtype=pages)
    spoil(cache)
    model(torch.randn(sum(starts), 8, device=device), cache.extend(slots, starts), cache=cache)
    general = twin(cache)
    for _ in range(11):  # groups close, and the entries come to outnumber `index_topk`
        x = torch.randn(len(slots), 8, device=device)
        ours, theirs = (x.extend(slots, [1] * len(slots)) for x in (cache, general))
        theirs = copy.copy(theirs)  # the host knows nothing of a copy
        for layer in model:
            options = {"return_indices": layer.config.layer_type == SPARSE}
            results = layer(x, ours, cache=cache, **options)
            assert_same_bits(results, layer(x, theirs, cache=general, **options))
    for x, y in zip(cache.buffers(), general.buffers(), strict=True):
        rest = slice(x.shape[1] >= 64 or x.dtype == torch.int64, None)  # row 0 is for spares
        torch.testing.assert_close(x[rest], y[rest], rtol=0, atol=0, equal_nan=True)


def test_a_decode_that_closes_no_group_and_sees_every_entry_runs_only_attention():
    server = Server(Stack([SPARSE]))
    server.feed({0: 4})
    batch, x = server.cache.extend([0], [1]), server.draw({0: 1})
    with mock.patch.object(registry, "listeners", [listener := mock.Mock()]):
        y = server.model(x, batch, cache=server.cache)
    server.check({0: 1}, y)
    assert [call.args[0].kernel.name for call in listener.call_args_list] == ["decode"]


def test_writing_to_one_layer_s_indices_does_not_reach_the_next_layer():
    server = Server(Stack([SPARSE, SPARSE]))
    server.feed({0: 4})
    batch, x = server.cache.extend([0], [1]), server.draw({0: 1})
    for layer in server.model:
        _, indices = layer(x, batch, cache=server.cache, return_indices=True)
        assert indices.tolist() == [[0, 1, -1, -1]]
        indices.zero_()


def test_a_batch_that_is_overwritten_may_go_from_full_to_padded_and_back():
    server = Server(Stack().double())
    out = server.cache.extend([], [], pad_to=2)
    for counts in {0: 1, 1: 1}, {1: 1}, {1: 1, 0: 1}, {0: 2}, {0: 1, 1: 1}, {0: 1, 1: 1}:
        server.feed(counts, out=out)


def test_steps_keep_their_plans_while_later_ones_are_made_in_any_mode():
    cache, steps = c128.Cache(Stack()), []
    for is_inference in True, True, False, True, False, False:
        with torch.inference_mode(is_inference):
            steps.append(cache.extend([0], [1], pad_to=1))
    assert [int(c128.positions(step)) for step in steps] == [*range(6)]
    assert b"Staging" not in pickle.dumps(cache)
