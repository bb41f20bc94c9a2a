"""A cache follows the batches that it hands to exported programs, which count nothing."""

import copy
import io
import pickle

import pytest
import torch
from torch.utils import _pytree

import c128_inductor as c128
from c128_inductor._cache.batch import CachedBatch
from c128_inductor._cache.progress import TokenCounts
from c128_inductor._compat import flatten, map_tensors
from tests.support.serving import SPARSE, Decoder, Server, Stack, failing

ROWS = 16


@pytest.fixture
def server():
    server = Server(Stack([SPARSE] * 2).double(), max_sequences=3, max_tokens=400)
    server.feed({0: 40, 1: 40})
    return server


def plan(server, counts, **options):
    return server.cache.extend([*counts], [*counts.values()], pad_to=ROWS, **options)


def exported(server, counts):
    example = server.draw({}, ROWS), plan(server, counts)
    return torch.export.export(Decoder(server.model, server.cache), example)


@torch.no_grad()
def run(server, step, counts, **options):
    y = step(server.draw(counts, ROWS), plan(server, counts, **options))
    server.check(counts, y)


def program_of_another_cache(server):
    """A program on the buffers of the server's cache, which has had no part in any export."""
    step = exported(Server(server.model, max_sequences=3, max_tokens=400), {}).module()
    buffers = dict(Decoder(server.model, server.cache).named_buffers())
    step.load_state_dict(buffers, assign=True, strict=False)
    return step


def assert_refused(server, step, slot):
    batch = plan(server, {slot: 1})
    for _ in range(2):
        with pytest.raises(ValueError, match=f"slot {slot} had .* an earlier batch never ran"):
            step(server.draw({}, ROWS), batch)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_program_refuses_a_slot_whose_earlier_batch_never_ran(server, is_loaded):
    program, decoder = exported(server, {}), Decoder(server.model, server.cache)
    step = program.module()
    if is_loaded:
        torch.export.save(program, file := io.BytesIO())
        step = torch.export.load(file).module()
        step.load_state_dict(dict(decoder.named_buffers()), assign=True, strict=False)
    run(server, step, {0: 2})
    for slot in 0, 1, 2:  # after the program's tokens, after the layers', and as a first batch
        plan(server, {slot: 2})
        assert_refused(server, step, slot)
        server.cache.rollback([slot], [3])
        run(server, step, {slot: 3})
    plan(server, {0: 1})
    assert_refused(server, decoder, 0)


def test_a_program_refuses_a_slot_whose_batch_failed_between_layers(server):
    step = exported(server, {}).module()
    with failing(server.model[1]):
        server.feed({0: 2})
    assert_refused(server, step, 0)
    run(server, step, {1: 1})


def test_a_programs_tokens_follow_a_fork_a_rollback_and_a_free(server):
    step = exported(server, {}).module()
    run(server, step, {0: 5})
    server.cache.fork([0], [2])
    server.tokens[2] = server.tokens[0]
    run(server, step, {2: 1})
    torch.compile(server.rollback, backend="eager")(2, 4)
    server.free(0)
    for slot in 0, 2:
        plan(server, {slot: 1})
        assert_refused(server, step, slot)


def test_eager_compiled_and_exported_steps_carry_on_from_each_other(server):
    step, decoder = exported(server, {}).module(), Decoder(server.model, server.cache)
    compiled = torch.compile(decoder, backend="aot_eager", fullgraph=True)
    for each in step, compiled, step, decoder, step:
        run(server, each, {0: 2})
    run(server, lambda x, batch: step(x, copy.deepcopy(batch)), {0: 1})
    run(server, step, {0: 1})
    server.feed({0: 20})


@pytest.mark.parametrize("is_new_cache", [False, True])
def test_a_program_that_is_compiled_is_trusted_with_every_batch(server, is_new_cache):
    step = exported(server, {}).module()
    if is_new_cache:
        saved, server.cache = server.cache.state_dict(), c128.Cache(server.model, 3, 400)
        server.cache.load_state_dict(saved, assign=True)
    compiled = torch.compile(step, backend="eager")
    for each in compiled, compiled, step, compiled:
        run(server, each, {0: 2})
    server.feed({0: 20})


@pytest.mark.parametrize("how", ["state_dict", "deepcopy"])
def test_a_cache_that_is_saved_after_a_programs_steps_carries_on(server, how):
    run(server, exported(server, {}).module(), {0: 2})
    plan(server, {1: 1})
    if how == "deepcopy":
        server.cache = copy.deepcopy(server.cache)
    else:
        saved, server.cache = server.cache.state_dict(), c128.Cache(server.model, 3, 400)
        server.cache.load_state_dict(saved)
    server.feed({0: 3})
    assert_refused(server, Decoder(server.model, server.cache), 1)


def test_a_cache_that_only_plans_trusts_the_start_of_each_sequence_alone(server):
    step, server.cache = exported(server, {}).module(), c128.Cache(server.model, 3, 400)
    server.cache.extend([0, 1], [40, 40])
    for slot in 0, 1:
        run(server, step, {slot: 1})
    plan(server, {0: 1})
    assert_refused(server, step, 0)


def test_a_program_refuses_a_batch_that_is_out_of_date_but_keeps_its_example(server):
    plan(server, {2: 5})  # an example need not be able to run
    program, batch = exported(server, {2: 1}), plan(server, {0: 2})
    server.cache.free([0, 2])
    with pytest.raises(ValueError, match="out of date"):
        program.module()(server.draw({}, ROWS), batch)
    assert flatten(program.example_inputs)[0]


@pytest.mark.parametrize("send", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("then", ["program", "eager", "compiled"])
def test_a_cache_carries_on_if_its_first_batch_for_a_program_was_a_copy(server, send, then):
    step, decoder = program_of_another_cache(server), Decoder(server.model, server.cache)
    compiled = torch.compile(decoder, backend="eager", fullgraph=True)
    run(server, lambda x, batch: step(x, send(batch)), {0: 1})
    run(server, {"program": step, "eager": decoder, "compiled": compiled}[then], {0: 1})


@pytest.mark.parametrize("how", ["flatten", "copy"])
def test_a_program_may_hold_the_tensors_of_a_batch_that_is_overwritten(server, how):
    step, batch = exported(server, {}).module(), plan(server, {})
    held = copy.copy(batch) if how == "copy" else _pytree.tree_map(lambda x: x, batch)
    run(server, step, {0: 1}, out=batch)
    for _ in range(2):
        run(server, lambda x, _: step(x, held), {0: 1}, out=batch)
    server.feed({0: 20})


def test_an_example_that_is_overwritten_is_still_followed(server):
    example = server.draw({}, ROWS), plan(server, {})
    step = torch.export.export(Decoder(server.model, server.cache), example).module()
    run(server, step, {0: 1}, out=example[1])
    plan(server, {0: 1}, out=example[1])
    assert_refused(server, step, 0)


@torch.no_grad()
def test_a_batch_that_layers_run_does_not_hide_a_later_one_that_a_program_has(server):
    step = exported(server, {}).module()
    first, second = plan(server, {0: 1}), plan(server, {0: 2})
    flatten(first)
    sent = map_tensors(torch.clone, second)
    server.model(server.draw({0: 1}, ROWS), first, cache=server.cache)
    step(server.draw({0: 2}, ROWS), sent)
    server.feed({0: 1})


def test_a_program_refuses_a_damaged_slot_until_it_is_freed(server, monkeypatch):
    step = exported(server, {}).module()
    run(server, step, {0: 2})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CachedBatch, "_decode", lambda *_: 1 / 0)
        server.feed({0: 2})
    server.rollback(0, 2)
    with pytest.raises(ValueError, match="slot 0 was damaged"):
        run(server, step, {0: 1})
    server.free(0)
    run(server, step, {0: 3, 1: 1})


def test_a_program_that_warmed_up_first_does_not_hide_a_batch_that_never_ran():
    server = Server(Stack([SPARSE]).double(), max_sequences=3, max_tokens=400)
    run(server, step := program_of_another_cache(server), {})
    server.feed({0: 40})
    plan(server, {0: 1})
    for each in step, Decoder(server.model, server.cache):
        assert_refused(server, each, 0)


def test_a_program_that_is_captured_does_not_read_the_device(server, monkeypatch):
    step = program_of_another_cache(server)
    run(server, torch.compile(Decoder(server.model, server.cache), backend="eager"), {0: 1})
    monkeypatch.setattr("c128_inductor._cache.plan.runs_once", lambda _: False)
    monkeypatch.delattr(TokenCounts, "read")
    run(server, step, {0: 1})
