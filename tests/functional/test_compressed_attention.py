from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import c128_inductor as c128
from c128_inductor.kernels.attention.compressed import torch as torch_backend
from c128_inductor.kernels.attention.compressed.inputs import Inputs
from c128_inductor.kernels.common import formulas
from tests.support import reference
from tests.support.harness import (
    OPTIONS,
    LargestTensor,
    assert_matches,
    assert_results_match,
    assert_same_bits,
    gradient_like,
    offsets_of,
    pick,
    pipeline,
    plain_pipeline,
    random_indices,
    random_inputs,
    run,
)

LENGTHS = [37, 0, 127, 129, 411]
EVERYTHING = ("q", "kv", "entries", "sink", "cos", "sin")


def inputs_for(rows, device, dtype, names=EVERYTHING, ratio=128, **sizes):
    inputs = random_inputs(rows, device, dtype, **sizes)
    entries = torch.randn(rows // ratio + 2, inputs["kv"].shape[1], device=device, dtype=dtype)
    return pick(inputs | {"entries": entries}, *names)


def attend(lengths, q, kv, entries=None, cos=None, sin=None, **options):
    options |= {"offsets": offsets_of(lengths, q.device), "return_lse": True}
    rope = None if cos is None else (cos, sin)
    return c128.compressed_attention(q, kv, entries, rope=rope, **options)


def check(lengths, inputs, keep=slice(None), **options):
    options = OPTIONS | options
    assert_matches(
        lambda **tensors: attend(lengths, **tensors, **options)[keep],
        lambda **tensors: reference.attention(lengths, **tensors, **options)[keep],
        inputs,
    )


@pytest.mark.parametrize(
    ("dtype", "heads", "channels"),
    [
        (torch.bfloat16, 64, 512),
        (torch.bfloat16, 16, 256),
        (torch.bfloat16, 128, 128),
        (torch.bfloat16, 12, 128),
        (torch.float16, 8, 128),
    ],
    ids=str,
)
def test_results_and_gradients_match_the_formula(target, dtype, heads, channels):
    # A CPU takes seconds for each 16-bit product of the plain formula at these sizes.
    lengths = [3, 130] if target.device == "cpu" else LENGTHS
    check(lengths, inputs_for(sum(lengths), target.device, dtype, heads=heads, channels=channels))


@pytest.mark.parametrize(
    ("extras", "options"),
    [
        ((), {"q_norm_eps": None}),
        ((), {"q_norm_eps": 0.5}),
        (("entries",), {"q_norm_eps": None, "scale": 0.05}),
        (("sink",), {"q_norm_eps": None}),
        (("cos", "sin"), {"q_norm_eps": None}),
    ],
    ids=["bare", "norm", "entries", "sink", "rope"],
)
def test_each_option_works_alone(target, extras, options):
    inputs = inputs_for(sum(LENGTHS), target.device, target.dtype, ("q", "kv", *extras))
    check(LENGTHS, inputs, **options)


@pytest.mark.parametrize(("ratio", "window"), [(4, 128), (16, 1), (100, 37), (128, 10**12)])
def test_ratio_and_window_are_parameters(target, ratio, window):
    inputs = inputs_for(sum(LENGTHS), target.device, target.dtype, ratio=ratio)
    check(LENGTHS, inputs, ratio=ratio, window=window)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_late_key_may_outweigh_all_before_it_by_far(target, dtype):
    inputs = inputs_for(300, target.device, dtype, ratio=4)
    inputs["kv"][100::70] *= 12
    inputs["entries"][40:] *= 30
    check([300], inputs, ratio=4)


@pytest.mark.parametrize("keep", [0, 1], ids=["out", "lse"])
def test_either_result_can_be_differentiated_alone(target, keep):
    check([200, 60], inputs_for(260, target.device, target.dtype), keep)


def test_rope_may_be_narrow_and_scaled_as_yarn_scales_it(target):
    inputs = inputs_for(260, target.device, target.dtype, pairs=8)
    check([200, 60], inputs | {name: 1.3 * inputs[name] for name in ("cos", "sin")})


@given(lengths=st.lists(st.integers(0, 300), max_size=4), padding=st.integers(0, 70))
def test_any_lengths_match_the_formula(target, lengths, padding):
    torch.manual_seed(0)
    lengths = [*lengths, 140]  # enough tokens for the two errors to be comparable
    inputs = random_inputs(sum(lengths) + padding, target.device, torch.bfloat16)
    ours = partial(pipeline, offsets=offsets_of(lengths, target.device))
    assert_matches(ours, partial(plain_pipeline, lengths), inputs)


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=6),
    padding=st.integers(0, 5),
    ratio=st.integers(1, 9),
    window=st.integers(1, 12),
    block=st.sampled_from([1, 500, 1 << 20]),
)
def test_the_torch_backend_serves_any_size_in_blocks_of_any_size(
    device, monkeypatch, lengths, padding, ratio, window, block
):
    monkeypatch.setattr(formulas, "_CPU_BLOCK_ELEMENTS", block)
    monkeypatch.setattr(formulas, "_GPU_BLOCK_ELEMENTS", block)
    sizes = {"heads": 3, "channels": 7, "pairs": 2, "ratio": ratio}
    inputs = random_inputs(sum(lengths) + padding, device, torch.float64, **sizes)
    options = {"ratio": ratio, "window": window}
    ours = partial(pipeline, offsets=offsets_of(lengths, device), **options)
    with c128.use_backend("torch"):
        assert_matches(ours, partial(plain_pipeline, lengths, **options), inputs)


def test_the_torch_backend_makes_no_temporary_that_grows_faster_than_the_tokens():
    rows = 16384
    inputs = inputs_for(rows, "cpu", torch.float32, EVERYTHING[:3], ratio=4, heads=1, channels=4)
    table = c128.Batch(offsets_of([rows], "cpu"), rows)._table(4)
    out, lse = torch.empty(rows, 1, 4), torch.empty(rows, 1)
    with LargestTensor() as largest:
        unused = dict.fromkeys(["sink", "cos", "sin", "q_norm_eps", "indices"])
        record = Inputs(**inputs, **unused, table=table, ratio=4, window=128, scale=1.0)
        torch_backend.forward(record, out=out, lse=lse)
    assert 0 < largest.elements < rows * (rows // 4) / 32


@pytest.mark.parametrize(
    ("sink", "weight"), [(-torch.inf, 1), (-1e4, 1), (1e4, 0), (torch.inf, 0)], ids=str
)
def test_an_extreme_sink_takes_all_the_weight_or_none(target, sink, weight):
    inputs = inputs_for(1, target.device, target.dtype, ("q", "kv", "sink"))
    inputs["sink"].fill_(sink)
    results = run(lambda **tensors: attend([1], **tensors)[0], inputs)
    torch.testing.assert_close(results["out"], weight * inputs["kv"].expand_as(inputs["q"]))
    assert all(result.isfinite().all() for result in results.values())
    assert results["kv"].any() == weight


@pytest.mark.parametrize("sink", [1e7, 1e30, 3e38])
def test_a_huge_sink_is_the_lse_and_takes_its_gradient(target, sink):
    inputs = inputs_for(70, target.device, target.dtype, ("q", "kv", "sink"))
    inputs["sink"] = sink / torch.linspace(1, 2, 8, device=target.device)
    results = run(partial(attend, [70]), inputs)
    assert_same_bits(results["lse"], inputs["sink"].expand(70, -1))
    torch.testing.assert_close(results["sink"], gradient_like(results["lse"]).sum(0))


@pytest.mark.parametrize("listed", [False, True], ids=["all entries", "listed"])
@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_the_norm_keeps_fp16_gradients_accurate_for_any_size_of_q(target, size, listed):
    inputs = inputs_for(sum(LENGTHS), target.device, torch.float16)
    inputs["q"] *= size
    indices = random_indices(sum(LENGTHS), 3, target.device, most=3) if listed else None
    options = OPTIONS | {"indices": indices}
    # The formula itself overflows in fp16, so the bound is two roundings of the exact result.
    plain = partial(reference.attention, LENGTHS, **options)
    exact = run(plain, {name: x.double() for name, x in inputs.items()})
    results = run(partial(attend, LENGTHS, **options), inputs)
    for name, right in exact.items():
        assert (results[name] - right).norm() <= torch.finfo(torch.float16).eps * right.norm(), name


def test_autocast_does_not_narrow_the_arithmetic(target):
    inputs = inputs_for(200, target.device, target.dtype)
    expected = attend([200], **inputs, **OPTIONS)
    with torch.autocast(target.device, torch.bfloat16):
        assert_same_bits(attend([200], **inputs, **OPTIONS), expected)


def test_a_table_may_start_a_sequence_in_its_middle(target):
    """Queries 300..399 of one sequence, with the 127 keys before them, behind a whole one."""
    inputs = inputs_for(450, target.device, target.dtype)
    queries = [*range(50), *range(350, 450)]
    keys = [*range(50), *range(350 - 127, 450)]
    table = torch.tensor([[0, 50, 0, 0, 0], [50, 100, 300, 177, 0]], device=target.device).int()

    def ours(q, kv, entries, sink, cos, sin):
        tensors = (q[queries], kv[keys], entries, table, sink, cos[queries], sin[queries])
        return torch.ops.c128.attention_forward(*tensors, 128, 128, 0.1, 1e-6, None, target.backend)

    def plain(**tensors):
        results = reference.attention([50, 400], **tensors, **OPTIONS, scale=0.1)
        return tuple(result[queries] for result in results)

    assert_matches(ours, plain, inputs)


@pytest.mark.slow
def test_the_last_rows_are_right_beyond_two_to_the_31_elements(fast_gpu):
    lengths, tail = [65_536, 300], slice(65_536, None)
    inputs = inputs_for(sum(lengths), fast_gpu, torch.bfloat16, heads=64, channels=512)

    def gradient(x):
        return torch.cat([x.new_zeros(lengths[0], *x.shape[1:]), gradient_like(x[tail])])

    def last(tensors):
        starts = {"entries": lengths[0] // 128, "sink": 0}
        return {name: x[starts.get(name, lengths[0]) :] for name, x in tensors.items()}

    ours = last(run(partial(attend, lengths, **OPTIONS), inputs, gradient))
    assert_results_match(ours, partial(reference.attention, lengths[1:], **OPTIONS), last(inputs))
