from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import c128_inductor as c128
from tests.support import reference
from tests.support.harness import (
    assert_matches,
    assert_same_bits,
    offsets_of,
    pick,
    random_inputs,
    run,
)


def inputs_for(rows, device, dtype, **sizes):
    inputs = random_inputs(rows, device, dtype, heads=1, **sizes)
    return pick(inputs, "kv", "score", "ape")


def check(lengths, inputs, overlap=False):
    offsets = offsets_of(lengths, inputs["kv"].device)
    ours = partial(c128.compress, offsets=offsets, overlap=overlap)
    assert_matches(ours, partial(reference.compress, lengths, overlap=overlap), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("channels", "ratio"), [(512, 128), (192, 4), (128, 4), (64, 37)])
def test_entries_and_gradients_match_the_formula(target, dtype, channels, ratio):
    lengths = [37, 0, 128, 129, 255, 640]
    check(lengths, inputs_for(1200, target.device, dtype, channels=channels, ratio=ratio))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("channels", "ratio"), [(512, 4), (128, 3), (64, 37), (64, 128)])
def test_overlapping_groups_match_the_formula(target, dtype, channels, ratio):
    inputs = inputs_for(1200, target.device, dtype, channels=2 * channels, ratio=ratio)
    check([37, 0, 3, 4, 128, 129, 255, 640], inputs, overlap=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ratio", "overlap"), [(128, False), (4, False), (4, True)])
def test_the_paged_compressor_gives_the_same_bits(fast_gpu, dtype, ratio, overlap):
    rows, width = 512, 128 * (1 + overlap)
    kv, score, ape = inputs_for(rows, fast_gpu, dtype, channels=width, ratio=ratio).values()
    lengths, slots = torch.tensor([[rows], [0]], device=fast_gpu)
    plans = c128.plan_prefill(
        lengths, lengths, slots, num_tokens=rows, ratio=ratio, overlap=overlap
    )
    pages, tokens = kv.new_zeros(2, ratio, 2 * width), torch.cat([kv, score], 1)
    paged = c128.compress_prefill(pages, tokens, ape, *plans, overlap=overlap)
    entries = c128.compress(kv[None], score[None], ape, overlap=overlap)[0]
    assert_same_bits(entries, paged[: rows // ratio])


def test_there_may_be_more_entries_than_a_grid_has_rows(target):
    inputs = inputs_for(4 * 66_000, target.device, torch.float32, channels=64, ratio=4)
    entries = c128.compress(**{name: x if name == "ape" else x[None] for name, x in inputs.items()})
    weights = (inputs["score"].view(-1, 4, 64) + inputs["ape"]).softmax(1)
    torch.testing.assert_close(entries[0], (weights * inputs["kv"].view(-1, 4, 64)).sum(1))


def test_ape_may_have_the_dtype_of_the_inputs(target):
    inputs = inputs_for(400, target.device, torch.bfloat16)
    check([130, 270], inputs | {"ape": inputs["ape"].bfloat16()})


@given(lengths=st.lists(st.integers(0, 400), min_size=1, max_size=6), padding=st.integers(0, 200))
def test_any_lengths_match_the_formula(target, lengths, padding):
    torch.manual_seed(0)
    check(lengths, inputs_for(sum(lengths) + padding, target.device, target.dtype))


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=6),
    ratio=st.integers(1, 9),
    channels=st.integers(2, 7),
)
def test_the_torch_backend_serves_any_size_in_fp64(device, lengths, ratio, channels):
    inputs = inputs_for(sum(lengths), device, torch.float64, channels=channels, ratio=ratio)
    with c128.use_backend("torch"):
        check(lengths, inputs)


def test_out_dtype_spares_the_result_its_rounding(target):
    inputs = inputs_for(300, target.device, torch.bfloat16)
    offsets = offsets_of([300], target.device)
    wide = run(partial(c128.compress, offsets=offsets, out_dtype=torch.float32), inputs)
    expected = run(partial(reference.compress, [300]), {k: x.float() for k, x in inputs.items()})
    torch.testing.assert_close(wide["out"], expected["out"])
    torch.testing.assert_close(wide["kv"], expected["kv"].bfloat16())


def test_two_halves_of_one_projection_give_the_same_entries(target):
    kv, score, ape = inputs_for(300, target.device, target.dtype).values()
    compress = partial(c128.compress, ape=ape, offsets=offsets_of([170, 130], target.device))
    assert_same_bits(compress(*torch.cat([kv, score], 1).chunk(2, 1)), compress(kv, score))


def test_scores_of_ten_thousand_stay_finite(target):
    inputs = inputs_for(256, target.device, target.dtype)
    inputs["score"] = inputs["score"].sign() * 1e4
    check([256], inputs)


def test_scores_of_minus_infinity_get_no_weight(target):
    inputs = inputs_for(256, target.device, target.dtype)
    inputs["score"][:100] = inputs["score"][130::3] = -torch.inf
    check([256], inputs)


def test_a_channel_whose_scores_are_all_minus_infinity_gives_zero(target):
    inputs = inputs_for(128, target.device, target.dtype)
    inputs["score"][:, 5] = -torch.inf
    results = run(partial(c128.compress, offsets=offsets_of([128], target.device)), inputs)
    for name, result in results.items():
        assert result.isfinite().all(), name
        assert not result[:, 5].any(), name
        assert result[:, 4].any(), name


def test_a_table_may_start_a_sequence_inside_a_group(target):
    """Tokens 200..399 of a sequence, behind the 72 of their open group, close entries 1 and 2."""
    table = torch.tensor([[0, 200, 200, 72, 0]], device=target.device).int()

    def ours(kv, score, ape):
        options = (5, str(kv.dtype).removeprefix("torch."), False, target.backend)
        return torch.ops.c128.compress_forward(kv[128:], score[128:], ape, table, *options)

    def plain(**tensors):
        entries = reference.compress([400], **tensors)
        return torch.cat([torch.zeros_like(entries[:1]), entries[1:]])

    assert_matches(ours, plain, inputs_for(400, target.device, target.dtype))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_slice_has_gradients_for_its_earlier_rows(target, overlap):
    """As on a rank: tokens 10..29, behind seven earlier rows and among empty sequences."""
    rows = [[0, 0, 0, 7, 0]] * 3 + [[0, 20, 10, 7, 0], [20, 0, 0, 27, 7]]
    table = torch.tensor(rows, device=target.device).int()

    def ours(kv, score, ape):
        options = (9, str(kv.dtype).removeprefix("torch."), overlap, target.backend)
        return torch.ops.c128.compress_forward(kv[3:], score[3:], ape, table, *options)

    def plain(**tensors):
        entries = reference.compress([30], **tensors, overlap=overlap)
        return torch.cat([torch.zeros_like(entries[:2]), entries[2:]])

    width = 128 * (1 + overlap)
    assert_matches(
        ours, plain, inputs_for(30, target.device, target.dtype, channels=width, ratio=4)
    )
