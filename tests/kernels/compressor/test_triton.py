"""The Triton kernels of the compressor and of the paged one, interpreted and compiled."""

import itertools
from functools import partial

import pytest
import torch

import c128_inductor as c128
from tests.support import reference
from tests.support.bad_plans import BAD_PLANS, bad_call
from tests.support.harness import assert_matches, assert_same_bits, offsets_of, run
from tests.support.paged import HEAVY, LAUNCHERS, SPARSE, Ring, assert_follows_the_formats
from tests.support.targets import GPUS
from tests.support.triton_harness import ARCHITECTURES, compiled_for, interpreted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def inputs_for(rows, dtype, ratio, channels, overlap):
    """kv and score are halves of one projection."""
    width = channels * (1 + overlap)
    kv, score = torch.randn(rows, 2 * width).to(dtype).chunk(2, 1)
    return {"kv": kv, "score": score, "ape": torch.randn(ratio, width)}


def check(lengths, inputs, overlap):
    ours = partial(c128.compress, offsets=offsets_of(lengths, "cpu"), overlap=overlap)
    assert_matches(ours, partial(reference.compress, lengths, overlap=overlap), inputs)


@pytest.mark.parametrize(
    ("dtype", "ratio", "channels", "overlap", "lengths"),
    [
        (BF16, 128, 128, False, [37, 0, 128, 300]),
        (BF16, 4, 600, True, [3, 0, 4, 9, 35]),
        (FP32, 37, 5, True, [80, 36, 38]),
        (FP16, 1, 20, False, [7, 1]),
        (FP32, 300, 8, True, [610]),
        (FP32, 4, 8, True, [0]),
    ],
    ids=str,
)
def test_entries_and_gradients_match_the_formula(
    interpreter, dtype, ratio, channels, overlap, lengths
):
    inputs = inputs_for(sum(lengths) + 5, dtype, ratio, channels, overlap)
    inputs["kv"][-5:] = inputs["score"][-5:] = torch.nan
    check(lengths, inputs, overlap)


def test_a_program_of_the_backward_serves_many_entries():
    with interpreted(GPUS["sm_86"]._replace(multiprocessors=1)):
        check([41, 3, 50], inputs_for(94, FP32, 4, 16, True), overlap=True)


def test_scores_may_be_huge_or_minus_infinity(interpreter):
    inputs = inputs_for(16, FP32, 8, 16, False)
    inputs["score"] = inputs["score"].sign() * 1e4
    inputs["score"][:5] = -torch.inf
    check([16], inputs, overlap=False)
    inputs["score"][:, 5] = -torch.inf
    for result in run(partial(c128.compress, offsets=offsets_of([16], "cpu")), inputs).values():
        assert result.isfinite().all()
        assert not result[:, 5].any()


@pytest.mark.parametrize("overlap", [False, True])
def test_a_table_may_start_sequences_inside_a_group(interpreter, overlap):
    """Each has its earlier tokens before it. There are holes, and one closes no group."""
    rows = [[0, 7, 10, 9, 1], [7, 1, 5, 23, 6], [8, 0, 3, 28, 7], [8, 9, 2, 31, 8]]
    table, inputs = torch.tensor(rows, dtype=torch.int32), inputs_for(43, FP32, 4, 8, overlap)

    def pooled(backend, **tensors):
        return torch.ops.c128.compress_forward(
            *tensors.values(), table, 12, "float32", overlap, backend
        )

    torch.testing.assert_close(*(run(partial(pooled, x), inputs) for x in ("triton", "torch")))


def test_too_few_entry_rows_trip_an_assertion(interpreter):
    table = c128.Batch(offsets_of([8, 8], "cpu"), 16)._table(4)
    inputs = inputs_for(16, FP32, 4, 8, False).values()
    with pytest.raises(AssertionError, match="too few rows"):
        torch.ops.c128.compress_forward(*inputs, table, 3, "float32", False, "triton")


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    ("ring", "channels", "buffer_dtype", "dtype", "out_dtype"),
    [
        (HEAVY, 64, BF16, BF16, BF16),
        (SPARSE, 600, FP32, BF16, FP32),
        (Ring(5, 15, False), 7, FP16, FP32, BF16),
        (Ring(130, 260, True), 4, BF16, FP16, FP16),
    ],
    ids=str,
)
def test_a_paged_call_follows_the_formats(
    interpreter, launcher, ring, channels, buffer_dtype, dtype, out_dtype
):
    rows, plans = ring.mixed_call(launcher, "cpu")
    state = ring.random_state(rows, "cpu", dtype, buffer_dtype, channels)
    assert_follows_the_formats(launcher, state, plans, ring.overlap, out_dtype=out_dtype)


def test_decodes_into_nan_give_the_bits_of_a_prefill_and_keep_the_rest_of_out(interpreter):
    kv_buffer, tokens, ape = SPARSE.random_state(12, "cpu", FP32, channels=16)
    plans = SPARSE.plan_prefill([(12, 12, 1)], "cpu")
    whole = c128.compress_prefill(kv_buffer.fill_(torch.nan), tokens, ape, *plans, overlap=True)
    kv_buffer, out = kv_buffer.fill_(torch.nan).mT.contiguous().mT, torch.ones(16, 12).T
    for i in range(12):
        inputs = kv_buffer, tokens[i : i + 1], ape, *SPARSE.plan_decode([(i + 1, 3)], "cpu")
        c128.compress_decode(*inputs, overlap=True, out=out[i : i + 1])
    expected = torch.ones(12, 16)
    expected[3::4] = whole[:3]
    assert_same_bits(out, expected)


@pytest.mark.parametrize(("launcher", "groups", "writes", "message"), BAD_PLANS)
def test_a_bad_record_trips_an_assertion(interpreter, launcher, groups, writes, message):
    with pytest.raises(AssertionError, match=message):
        LAUNCHERS[launcher](*bad_call(launcher, groups, writes), overlap=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "ring"),
    [
        (BF16, SPARSE),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(BF16, HEAVY), (FP32, HEAVY), (FP16, Ring(300, 600, True))]
        ),
    ],
    ids=str,
)
def test_each_kernel_compiles_once_for_all_batches_and_strides(architecture, dtype, ring):
    with compiled_for(architecture) as launches:
        for lengths, contiguous in itertools.product(([1], [16] * 16, [300, 3]), (False, True)):
            inputs = inputs_for(sum(lengths), dtype, ring.ratio, 512, ring.overlap)
            inputs = {name: x.contiguous() if contiguous else x for name, x in inputs.items()}
            offsets = offsets_of(lengths, "cpu")
            run(partial(c128.compress, offsets=offsets, overlap=ring.overlap), inputs)
            for launcher, function in LAUNCHERS.items():
                _, plans = ring.mixed_call(launcher, "cpu")
                plans = [plan[: len(lengths)] for plan in plans]
                state = ring.random_state(len(plans[0]), "cpu", dtype, channels=512)
                function(*state, *plans, overlap=ring.overlap)
    names = sorted({launch.key: launch.name for launch in launches}.values())
    assert names == ["_backward", "_forward", "_plan", "_pool", "_store", "_store", "_zero_tails"]
    assert not any("atom." in launch.ptx for launch in launches)
