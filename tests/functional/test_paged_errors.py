"""What the paged compressor and its planners refuse."""

import re
from functools import partial

import pytest
import torch

import c128_inductor as c128
from tests.support.bad_plans import BAD_PLANS, bad_call
from tests.support.harness import assert_same_bits, python
from tests.support.paged import HEAVY, LAUNCHERS, SPARSE, Ring, columns
from tests.support.paged_reference import COMPRESS, WRITE, pack

eager_and_compiled = pytest.mark.parametrize(
    "wrap",
    [lambda f: f, partial(torch.compile, fullgraph=True, backend="aot_eager")],
    ids=["eager", "compiled"],
)


@eager_and_compiled
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_there_is_no_gradient(wrap, launcher):
    rows, plans = HEAVY.mixed_call(launcher, "cpu")
    kv_buffer, kv_input, ape = HEAVY.random_state(rows, "cpu", torch.float32)
    call = partial(wrap(LAUNCHERS[launcher]), kv_buffer, kv_input, ape.requires_grad_(), *plans)
    with pytest.raises(ValueError, match=r"ape requires a gradient.*torch\.no_grad"):
        call()
    with torch.no_grad():
        assert not call().requires_grad


@eager_and_compiled
def test_more_than_65536_tokens_are_refused(wrap):
    state = HEAVY.random_state(65_537, "cpu", torch.float32, channels=1)
    with pytest.raises(ValueError, match=r"kv_input must be at most 65536.*got 65537: cut"):
        wrap(c128.compress_prefill)(*state, pack(COMPRESS, []), pack(WRITE, []))
    with pytest.raises(ValueError, match=r"num_tokens must be at most 65536.*got 65537"):
        wrap(c128.plan_prefill)(*columns([(1, 1, 0)], 3, "cpu"), num_tokens=65_537)


@pytest.mark.parametrize(("launcher", "groups", "writes", "message"), BAD_PLANS)
def test_a_bad_record_is_named_and_nothing_is_written(launcher, groups, writes, message):
    kv_buffer, *inputs = bad_call(launcher, groups, writes)
    before = kv_buffer.clone()
    with pytest.raises(ValueError, match=message):
        LAUNCHERS[launcher](kv_buffer, *inputs, overlap=True)
    assert_same_bits(kv_buffer, before)


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "groups", "writes", "message"), BAD_PLANS[1::3])
def test_a_bad_record_trips_a_device_assertion(gpu, target, launcher, groups, writes, message):
    """In a process of its own, since the assertion ends the CUDA context."""
    if target.device != gpu:
        pytest.skip("the CPU raises ValueError")
    script = f"""if True:
        import torch, c128_inductor as c128
        from tests.support.bad_plans import bad_call
        call = bad_call("{launcher}", {groups}, {writes}, "cuda")
        with c128.use_backend("{target.backend}"):
            c128.compress_{launcher}(*call, overlap=True)
        torch.cuda.synchronize()"""
    process = python("-c", script)
    assert process.returncode != 0
    assert re.search(f"Assertion.*{message}", process.stdout + process.stderr)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ape": torch.zeros(64, 64)}, ValueError, r"kv_buffer must have shape \[pages, 64, 128\]"),
        ({"ape": torch.zeros(128, 64).half()}, TypeError, "ape must have dtype torch.float32"),
        ({"ape": torch.zeros(128, 3), "overlap": True}, ValueError, "an even column count"),
        ({"kv_input": torch.zeros(5, 64)}, ValueError, r"kv_input must have shape \[N, 128\]"),
        ({"kv_input": torch.zeros(4, 128)}, ValueError, r"plan_d must have shape \[4, 16\]"),
        ({"plan_d": torch.zeros(5, 4).int()}, TypeError, "plan_d must have dtype torch.uint8"),
        ({"out": torch.zeros(4, 64)}, ValueError, r"out must have shape \[5, 64\], got \[4, 64\]"),
        ({"out": torch.zeros(5, 64), "out_dtype": torch.half}, TypeError, "out must have dtype"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be float16"),
        ({"overlap": 1}, TypeError, "overlap must be a bool, got int"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    rows, plans = HEAVY.mixed_call("decode", "cpu")
    tensors = *HEAVY.random_state(rows, "cpu", torch.float32), *plans
    arguments = dict(zip(("kv_buffer", "kv_input", "ape", "plan_d"), tensors, strict=True))
    with pytest.raises(error, match=message):
        c128.compress_decode(**arguments | change)


@eager_and_compiled
@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([(5, 6, 0)], {}, "extend_lens must lie between 0 and seq_lens"),
        ([(5, -1, -1)], {}, "extend_lens must lie between 0 and seq_lens"),
        ([(5, 5, 0), (5, 4, -1)], {}, "extend_lens must add up to num_tokens at most"),
        ([(5, 5, -2)], {}, "slots must be -1, or number a ring"),
        ([(5, 5, 2**24)], {}, "slots must be -1, or number a ring"),
        ([(2**31, 5, 0)], {}, r"seq_lens must be at least 0 and under 2\*\*31"),
        ([(5, 5, 0)], {"ring_size": 200}, "ring_size must be a multiple of 128, got 200"),
        ([(5, 5, 0)], {"ring_size": 128, "overlap": True}, "ring_size must be at least 256"),
    ],
)
def test_the_planner_names_a_bad_value(wrap, sequences, options, message):
    with pytest.raises(ValueError, match=message):
        wrap(c128.plan_prefill)(*columns(sequences, 3, "cpu"), num_tokens=8, **options)


def test_a_decoded_sequence_has_a_token():
    with pytest.raises(ValueError, match="seq_lens must be at least 1"):
        HEAVY.plan_decode([(0, 0)], "cpu")


def plan_and_run(launcher, planned, ring, device="cpu", copy=lambda plan: plan):
    """Plan with the settings of `planned`, and run on the state of `ring`."""
    if launcher == "decode":
        rows, plans = 2, planned.plan_decode([(264, 1), (264, 0)], device)
    else:
        rows, plans = 264, planned.plan_prefill([(264, 264, 0)], device)
    state = ring.random_state(rows, device, torch.float32)
    return LAUNCHERS[launcher](*state, *map(copy, plans), overlap=ring.overlap)


PLAIN = Ring(4, 4, False)
MISMATCHES = [  # the launcher, what it was planned for, what it runs on, and what is named
    ("prefill", PLAIN, SPARSE, "overlap=True"),
    ("prefill", SPARSE, Ring(4, 8, False), "overlap=False"),
    ("prefill", HEAVY, PLAIN, "ratio=4, the row count of ape, got ratio=128"),
    ("prefill", PLAIN, HEAVY, "ratio=128"),
    ("decode", PLAIN, SPARSE, "overlap=True"),
    ("decode", HEAVY, Ring(4, 128, False), "ratio=4"),
    ("decode", PLAIN, HEAVY, "ratio=128"),
]


@pytest.mark.parametrize(("launcher", "planned", "ring", "message"), MISMATCHES)
def test_a_plan_for_other_settings_is_refused_on_the_host(device, launcher, planned, ring, message):
    with pytest.raises(ValueError, match=f"must be planned with {message}"):
        plan_and_run(launcher, planned, ring, device)


@pytest.mark.parametrize(("launcher", "planned", "ring", "_"), MISMATCHES[:2] + MISMATCHES[3:])
def test_a_copy_of_such_a_plan_is_refused_if_its_records_show_it(launcher, planned, ring, _):
    with pytest.raises(
        ValueError, match=r"was made (for another|without)|closes a group in a page"
    ):
        plan_and_run(launcher, planned, ring, copy=torch.clone)


@pytest.mark.parametrize("compiled", ["the planner", "the compressor", "both"])
def test_compiled_code_refuses_a_plan_for_another_ratio(compiled):
    def call(plan, run):
        return run(*state, plan(*sequences))

    state, sequences = PLAIN.random_state(1, "cpu", torch.float32), columns([(1, 0)], 2, "cpu")
    wrap = partial(torch.compile, fullgraph=True, backend="aot_eager")
    plan = wrap(c128.plan_decode) if compiled == "the planner" else c128.plan_decode
    run = wrap(c128.compress_decode) if compiled == "the compressor" else c128.compress_decode
    with pytest.raises(ValueError, match="plan_d must be planned with ratio=4"):
        (wrap(call) if compiled == "both" else call)(plan, run)


def test_a_plan_that_has_the_right_bytes_is_served_whatever_it_was_made_with():
    state = SPARSE.random_state(1, "cpu", torch.float32)
    (right,), (overwritten,) = (ring.plan_decode([(8, 1)], "cpu") for ring in (SPARSE, HEAVY))
    (roomy,) = Ring(4, 8, False).plan_decode([(8, 1)], "cpu")
    expected = c128.compress_decode(*state, right, overlap=True)
    for plan in roomy, overwritten.copy_(right):
        assert_same_bits(c128.compress_decode(*state, plan, overlap=True), expected)


@eager_and_compiled
def test_a_slot_may_repeat_only_as_padding(wrap):
    prefill, decode = partial(wrap(c128.plan_prefill), num_tokens=8), wrap(c128.plan_decode)
    with pytest.raises(ValueError, match="slots must not repeat"):
        prefill(*columns([(5, 2, 3), (5, 2, 0), (5, 2, 3)], 3, "cpu"))
    with pytest.raises(ValueError, match="slots must not repeat"):
        decode(*columns([(5, 0), (5, 3), (5, 0)], 2, "cpu"))
    _, plan_w = prefill(*columns([(5, 2, 0), (0, 0, 0), (5, 2, -1), (5, 2, -1)], 3, "cpu"))
    assert_same_bits(plan_w[:2], pack(WRITE, [(0, 3), (1, 4)]))
    assert (decode(*columns([(5, -1), (5, 0), (5, -1)], 2, "cpu"))[::2] == 255).all()
