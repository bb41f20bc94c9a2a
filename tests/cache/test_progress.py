"""A batch that never ran, ran twice or is out of date is refused, in compiled code too."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import c128_inductor as c128
from c128_inductor._cache import progress, transfer
from c128_inductor._compat import flatten
from tests.support.harness import small_layer
from tests.support.serving import HEAVY, SLIDING, SPARSE, Server, Stack, failing
from tests.support.targets import Target


@pytest.fixture
def server():
    server = Server(Stack([SPARSE]).double(), max_sequences=3, max_tokens=400)
    server.feed({0: 40, 1: 40})
    return server


@pytest.fixture(params=["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def run(request, server):
    """Runs a padded batch of `{slot: count}`, and checks the result."""
    is_eager = request.param == "eager"
    model = torch.compile(server.model, backend=request.param, fullgraph=True, disable=is_eager)

    @torch.no_grad()
    def run(batch, counts):
        server.check(counts, model(server.draw(counts, 16), batch, cache=server.cache))

    return run


def plan(server, counts):
    return server.cache.extend([*counts], [*counts.values()], pad_to=16), counts


@torch.no_grad()
def test_an_eager_layer_on_a_gpu_notices_a_batch_that_compiled_code_has_run(gpu, monkeypatch):
    layer = small_layer(Target(gpu, "cuda"))
    cache, checks = c128.Cache(layer, 1, 8), []
    x = torch.randn(1, layer.config.hidden_size).to(gpu, torch.bfloat16)
    batch = cache.extend([0], [1], pad_to=1)
    torch.compile(layer, backend="eager", fullgraph=True)(x, batch, cache=cache)
    monkeypatch.setattr(progress, "require", lambda fits, _: checks.append(bool(fits.all())))
    layer(x, batch, cache=cache)
    assert checks == [False, False]  # of its two rings; a real assertion would end the process


def test_a_slot_whose_batch_never_ran_or_ran_twice_is_refused_until_it_is_freed(server, run):
    plan(server, {0: 2})
    run(*plan(server, {1: 1}))
    with pytest.raises(ValueError, match="never ran"):
        run(*plan(server, {0: 1}))
    server.free(0)
    run(*(step := plan(server, {0: 15})))
    with pytest.raises(ValueError, match=r"has had this batch|ran twice"):
        run(*step)
    server.free(0)
    run(*plan(server, {0: 3, 1: 2}))
    server.feed({0: 1, 1: 30})


def test_a_batch_from_before_a_slot_was_replaced_is_refused(server, run):
    step = plan(server, {0: 1})
    server.free(0)
    server.cache.fork([1], [0])
    with pytest.raises(ValueError, match="out of date"):
        run(*step)
    server.tokens[0] = server.tokens[1]
    run(*plan(server, {0: 1, 1: 1}))


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.load_state_dict(cache.state_dict()),
        lambda cache: cache.rollback([0], [1]),
        lambda cache: cache.reorder([1], [0]),
    ],
)
def test_a_batch_from_before_a_load_a_rollback_or_a_reorder_is_refused(server, change):
    batch = server.cache.extend([0], [1])
    change(server.cache)
    with pytest.raises(ValueError, match="out of date"):
        server.model(server.draw({0: 1}), batch, cache=server.cache)


def test_batches_can_be_planned_ahead_and_other_slots_can_change_meanwhile(server):
    steps = [plan(server, {0: count}) for count in (3, 9)]
    server.free(1)
    for batch, counts in steps:
        server.check(counts, server.model(server.draw(counts, 16), batch, cache=server.cache))


def test_a_batch_outlasts_the_rollback_of_a_later_one(server, run):
    first, second = plan(server, {0: 3}), plan(server, {0: 2})
    server.cache.rollback([0], [2])
    run(*first)
    for batch in second[0], copy.deepcopy(second[0]):
        with pytest.raises(ValueError, match="out of date"):
            run(batch, second[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SLIDING, HEAVY])
@pytest.mark.parametrize("then", ["the same batch", "the next one"])
@torch.no_grad()
def test_a_compiled_step_that_fails_on_a_bad_token_has_counted_nothing(kind, then):
    """Inductor orders a graph's kernels by what they read."""
    server = Server(Stack([kind]).double(), max_sequences=3, max_tokens=400)
    server.feed({0: 40})
    step = torch.compile(lambda x, ids, batch: server.model(x[ids], batch, cache=server.cache))
    (batch, counts), ids = plan(server, {0: 4}), torch.arange(16)
    x = server.draw(counts, 16)
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        step(x, ids + 100, batch)
    if then == "the same batch":
        server.check(counts, step(x, ids, batch))
    else:
        with pytest.raises(ValueError, match="never ran"):
            step(x, ids, plan(server, {0: 4})[0])


def test_a_load_that_is_interrupted_leaves_layers_that_refuse():
    server = Server(Stack([HEAVY, HEAVY]).double())
    server.feed({0: 20})
    saved = copy.deepcopy(server.cache.state_dict())
    server.rollback(0, 1)
    server.feed({0: 1})
    server.cache.layers[1].register_load_state_dict_pre_hook(mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        server.cache.load_state_dict(saved)
    with pytest.raises(ValueError, match="slot 0 was damaged"):
        server.feed({0: 1})


@pytest.mark.parametrize("place", ["_cache.model.clamp_each", "_cache.allocator.page_count"])
def test_a_free_that_is_interrupted_can_be_repeated_and_loses_no_page(server, monkeypatch, place):
    interrupts = mock.Mock(side_effect=[KeyboardInterrupt, 0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"c128_inductor.{place}", interrupts)
        server.cache.free([0])
    server.free(0)
    server.free(1)
    server.feed({0: 134, 1: 133, 2: 133})


def test_tokens_that_never_ran_are_noticed_in_a_fork_a_copy_and_a_saved_cache(server):
    server.cache.extend([0], [2])
    server.cache.fork([0], [2])
    loaded = c128.Cache(server.model, max_sequences=3, max_tokens=400)
    loaded.load_state_dict(server.cache.state_dict())
    for cache in copy.deepcopy(server.cache), loaded:
        server.cache = cache
        with pytest.raises(ValueError, match="slot 2 had 42 tokens before this batch"):
            server.feed({2: 1})
    server.feed({1: 1})


def test_a_layer_that_failed_after_its_compressor_does_not_compress_again(server):
    batch, x = server.cache.extend([0], [30]), server.draw({0: 30})
    with failing(server.model[0].compressor.kv_norm):
        server.model(x, batch, cache=server.cache)
    with pytest.raises(ValueError, match="has had this batch"):
        server.model(x, batch, cache=server.cache)


def test_a_write_that_is_interrupted_damages_its_slots_alone(device, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    server = Server(Stack([HEAVY]).to(device, torch.float64))
    server.feed({0: 20, 1: 20})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("c128_inductor._cache.batch.decode", interrupt)
        server.feed({0: 1})
    with pytest.raises(ValueError, match="slot 0 was damaged"):
        server.feed({0: 1})
    server.free(0)
    server.feed({0: 5, 1: 1})


@pytest.mark.parametrize("place", ["_cache.model.row_copier", "_cache.allocator.PagePool.resize"])
def test_a_reorder_that_is_interrupted_damages_the_slots_that_change(monkeypatch, place):
    server = Server(Stack([HEAVY]).double())
    server.feed({0: 20, 1: 20, 2: 20})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"c128_inductor.{place}", mock.Mock(side_effect=KeyboardInterrupt))
        server.cache.reorder([1, 0, 2])
    for slot in 0, 1:
        with pytest.raises(ValueError, match=f"slot {slot} was damaged"):
            server.feed({slot: 1})
    server.feed({2: 1})


@pytest.mark.parametrize("change", ["none", "rollback", "reorder", "load"])
def test_a_copy_of_a_batch_is_checked_on_the_device(server, run, change):
    """Each change leaves the slot as long as it was."""
    saved = copy.deepcopy(server.cache.state_dict())
    batch, counts = plan(server, {0: 1})
    if change == "none":
        run(copy.deepcopy(batch), counts)
    elif change == "rollback":
        server.cache.rollback([0], [1])
    elif change == "reorder":
        server.cache.reorder([1], [0])
    else:
        server.cache.load_state_dict(saved)
    with pytest.raises(ValueError, match="ran twice or is out of date"):
        run(copy.deepcopy(batch), counts)


def test_a_copy_of_a_batch_runs_again_on_a_snapshot_that_was_taken_for_it(server):
    batch, x = server.cache.extend([0], [30]), server.draw({0: 30})
    saved = copy.deepcopy(server.cache.state_dict())
    for _ in range(2):
        server.check({0: 30}, server.model(x, copy.copy(batch), cache=server.cache))
        server.cache.load_state_dict(saved)


def test_a_tool_that_flattens_a_batch_does_not_turn_the_checks_off(server):
    with torch.no_grad(), FlopCounterMode(display=False):
        server.feed({0: 1})
    batch = server.cache.extend([0], [1])
    server.model(server.draw({0: 1}), batch, cache=server.cache)
    flatten(batch)
    flatten(plan(server, {0: 1})[0])
    flatten(batch := server.cache.extend([0], [1]))
    with pytest.raises(ValueError, match="never ran"):
        server.model(server.draw({0: 1}), batch, cache=server.cache)


def test_threads_that_extend_one_cache_each_get_their_own_batch(server, monkeypatch):
    def slow_copy(x, target):
        target.copy_(x)
        time.sleep(0.01)

    server.feed({0: 1})  # the next steps reuse this one's buffer
    monkeypatch.setattr(transfer, "copy_to_device", slow_copy)
    with ThreadPoolExecutor(2) as pool:
        batches = [*pool.map(lambda slot: server.cache.extend([slot], [1]), [0, 1])]
    for slot, batch in enumerate(batches):
        server.check({slot: 1}, server.model(server.draw({slot: 1}), batch, cache=server.cache))


@pytest.mark.parametrize("how", ["deepcopy", "pickle", "cast"])
def test_a_cache_that_was_copied_in_inference_mode_works_outside_it(server, how):
    with torch.inference_mode():
        if how == "deepcopy":
            server.cache = copy.deepcopy(server.cache)
        elif how == "pickle":
            server.model, server.cache = pickle.loads(pickle.dumps((server.model, server.cache)))
        else:
            server.cache._apply(torch.clone)  # as `to` does
    with torch.no_grad():
        server.forward = server.model
        server.feed({0: 1, 1: 20})
    server.free(0)


def test_a_compiled_function_may_manage_the_cache_between_its_graphs(server):
    @torch.compile(backend="eager")
    def step(x):
        server.cache.fork([0], [2])
        y = server.model(x, server.cache.extend([2], [3], pad_to=4), cache=server.cache)
        server.cache.rollback([2], [1])
        server.cache.free([2])
        return y

    for _ in range(2):
        server.tokens[2] = server.tokens[0]
        with torch.no_grad():
            server.check({2: 3}, step(server.draw({2: 3}, 4)))
