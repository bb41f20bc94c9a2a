"""An exported decode step counts its tokens, in the cache's buffers or in its own."""

import copy
import io
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import aoti_load_package

import c128_inductor as c128
from c128_inductor._compat import flatten
from tests.support.serving import HEAVY, SPARSE, Decoder, Server, Stack


@pytest.fixture
def server():
    server = Server(Stack([SPARSE]).double(), max_sequences=3, max_tokens=400)
    server.feed({0: 40, 1: 40})
    return server


def plan(server, counts):
    return server.cache.extend([*counts], [*counts.values()], pad_to=16), counts


def refused():
    return pytest.raises((ValueError, RuntimeError), match=r"never ran|has had this|API call fail")


def exported(server, counts):
    example = server.draw({}, 16), plan(server, counts)[0]
    return torch.export.export(Decoder(server.model, server.cache), example)


def test_eager_calls_carry_on_from_those_of_an_exported_program(server):
    step = exported(server, {}).module()
    batch, counts = plan(server, {0: 2})
    server.check(counts, step(server.draw(counts, 16), batch))
    server.feed({0: 20})


def test_eager_compiled_and_exported_steps_may_take_turns(server):
    step = exported(server, {}).module()
    eager = partial(server.model, cache=server.cache)
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True)
    for each in step, compiled, step, eager, step:
        batch, counts = plan(server, {0: 2})
        with torch.no_grad():
            server.check(counts, each(server.draw(counts, 16), batch))


def test_a_cache_that_is_saved_after_a_programs_steps_carries_on(server):
    step = exported(server, {}).module()
    batch, counts = plan(server, {0: 2})
    server.check(counts, step(server.draw(counts, 16), batch))
    saved, server.cache = server.cache.state_dict(), c128.Cache(server.model, 3, 400)
    server.cache.load_state_dict(saved)
    server.feed({0: 3})


def test_an_exported_program_refuses_a_batch_that_is_out_of_date_but_keeps_its_example(server):
    program = exported(server, {2: 1})
    batch, _ = plan(server, {0: 2})
    server.cache.free([0, 2])
    with pytest.raises(ValueError, match="out of date"):
        program.module()(server.draw({}, 16), batch)
    assert flatten(program.example_inputs)[0]


def test_exporting_an_empty_batch_does_not_turn_the_checks_off(server):
    exported(server, {})
    plan(server, {0: 1})
    with pytest.raises(ValueError, match="never ran"):
        server.feed({0: 1})


def test_eager_calls_carry_on_from_a_program_that_holds_an_overwritten_batch(server):
    step, (batch, _) = exported(server, {}).module(), plan(server, {})
    tensors, spec = flatten(batch)
    server.cache.extend([0], [2], out=batch)
    server.check({0: 2}, step(server.draw({0: 2}, 16), spec.unflatten(tensors)))
    server.feed({0: 3})


@pytest.mark.parametrize("slot", [0, 1, 2])
@pytest.mark.parametrize("copier", ["none", "deepcopy", "state_dict"])
def test_an_eager_step_notices_a_skipped_batch_after_a_programs_steps(server, slot, copier):
    step = exported(server, {}).module()
    batch, counts = plan(server, {0: 4})
    server.check(counts, step(server.draw(counts, 16), batch))
    server.rollback(0, 2)
    server.cache.fork([0], [2])
    server.tokens[2] = server.tokens[0]
    plan(server, {slot: 1})
    if copier == "deepcopy":
        server.cache = copy.deepcopy(server.cache)
    elif copier == "state_dict":
        server.cache.load_state_dict(server.cache.state_dict())
    with pytest.raises(ValueError, match="never ran"):
        server.feed({slot: 1})
    server.feed({x: 1 for x in range(3) if x != slot})


def test_eager_layers_and_a_program_may_share_a_step():
    server = Server(Stack([HEAVY, SPARSE]).double())
    first, last = server.model
    rest = SimpleNamespace(
        model=lambda x, batch, cache: x + last(x, batch, cache=cache),
        cache=server.cache,
        draw=server.draw,
    )
    step, (batch, counts) = exported(rest, {}).module(), plan(server, {0: 5})
    x = server.draw(counts, 16)
    with torch.no_grad():
        server.check(counts, step(x + first(x, batch, cache=server.cache), batch))
    server.feed({0: 3})


def loaded(server, kind, folder, shares):
    """A step from a file, which has buffers of its own unless it `shares` the cache's."""
    program = exported(server, {})
    buffers = {f"cache.{name}": x for name, x in server.cache.named_buffers()}
    if kind == "package":
        step = aoti_load_package(c128.package(program, folder / "step.pt2"))
        if shares:
            step.load_constants(buffers, check_full_update=False, user_managed=True)
        return step
    if kind == "decomposed":
        program = program.run_decompositions(c128.decompositions())
    torch.export.save(program, file := io.BytesIO())
    step = torch.export.load(file).module()
    step.load_state_dict(buffers if shares else {}, assign=True, strict=False)
    return step


def run(server, step, batch, counts):
    with torch.no_grad():
        server.check(counts, step(server.draw(counts, 16), batch))


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize(
    "kind", ["saved", "decomposed", pytest.param("package", marks=pytest.mark.slow)]
)
def test_a_program_follows_its_cache_and_notices_a_skipped_or_repeated_batch(
    server, tmp_path, kind, shares
):
    feed = partial(run, server, loaded(server, kind, tmp_path, shares))
    feed(*plan(server, {0: 9, 1: 1}))
    server.rollback(0, 8)
    server.free(1)
    feed(*(first := plan(server, {0: 1, 1: 3, 2: 1})))
    feed(*(second := plan(server, {1: 1})))
    plan(server, {2: 1})
    for step in first, second, plan(server, {2: 1}):
        with refused():
            feed(*step)
    for slot in range(3):
        server.free(slot)
    feed(*plan(server, {0: 5, 1: 2, 2: 1}))
    feed(*plan(server, {0: 1}))


def test_a_program_with_its_own_buffers_takes_another_caches_batches(server, tmp_path):
    feed, earlier = partial(run, server, loaded(server, "saved", tmp_path, False)), server.cache
    for cache in copy.deepcopy(earlier), c128.Cache(server.model, 3, 400), earlier:
        server.cache, server.tokens = cache, {}
        cache.free([*cache.lengths])
        feed(*plan(server, {0: 3}))
        feed(*plan(server, {0: 1}))


@pytest.mark.parametrize("then", ["program", "eager", "compiled"])
@pytest.mark.parametrize("fails", ["at once", "in its write"])
def test_the_slots_of_a_program_that_raised_are_refused(server, monkeypatch, fails, then):
    program, eager = exported(server, {}).module(), partial(server.model, cache=server.cache)
    compiled = torch.compile(eager, backend="aot_eager", fullgraph=True)
    feed = partial(run, server, {"program": program, "eager": eager, "compiled": compiled}[then])
    run(server, program, *plan(server, {0: 1}))
    x = server.draw({0: 2}, 15 if fails == "at once" else 16)
    with monkeypatch.context() as patch, pytest.raises((AssertionError, RuntimeError, TypeError)):
        patch.setattr("c128_inductor.kernels.attention.decode.torch.forward", None)
        program(x, plan(server, {0: 2})[0])
    with pytest.raises(ValueError, match=r"never ran|was damaged|has had this"):
        feed(*plan(server, {0: 1}))
    server.free(0)
    feed(*plan(server, {0: 2, 1: 1}))


def test_a_batch_that_is_out_of_date_may_be_a_programs_example(server):
    batch, _ = plan(server, {2: 1})
    server.cache.free([2])
    example = server.draw({}, 16), batch
    step = torch.export.export(Decoder(server.model, server.cache), example).module()
    run(server, step, *plan(server, {0: 2}))


def test_a_program_with_its_own_buffers_refuses_a_batch_that_is_out_of_date(server, tmp_path):
    step, planned = loaded(server, "saved", tmp_path, False), plan(server, {2: 1})
    flatten(planned[0])
    server.cache.free([2])
    with refused():
        run(server, step, *planned)


def test_a_program_notices_a_batch_that_eager_layers_have_run(server):
    step, planned = exported(server, {}).module(), plan(server, {0: 2})
    run(server, partial(server.model, cache=server.cache), *planned)
    with refused():
        run(server, step, *planned)
