"""The compressor as Inductor's own loops, on the CPU."""

import math
import re
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline
from torch._inductor.utils import run_and_get_code

import c128_inductor as c128
from tests.support import reference
from tests.support.accuracy import assert_accurate
from tests.support.harness import (
    assert_matches,
    assert_results_match,
    offsets_of,
    run,
)


def inputs_of(rows, dtype, ratio=4):
    kv, score = (torch.randn(rows, 16, dtype=dtype) for _ in range(2))
    return {"kv": kv, "score": score, "ape": torch.randn(ratio, 16)}


def test_the_compressor_fuses_with_its_producer_and_its_consumer():
    def model(compress, x, ape):
        return compress(x * 2, x + 1, ape).relu()

    x, _, ape = inputs_of(400, torch.float32, ratio=128).values()
    ours = partial(model, partial(c128.compress, offsets=offsets_of([130, 270], "cpu")))
    out, (source,) = run_and_get_code(torch.compile(ours, fullgraph=True), x, ape)
    torch.testing.assert_close(out, model(partial(reference.compress, [130, 270]), x, ape))
    calls = re.findall(r"^ +(?:buf\d+ = )?(c128_\w+|cpp_fused|torch\.ops\.\w+\.\w+)", source, re.M)
    assert_expected_inline(
        " ".join(calls), """c128_plan_torch cpp_fused torch.ops.aten.searchsorted cpp_fused"""
    )
    shapes = re.findall(r"= empty_strided_cpu\(\(([\d, ]+)\).*float32", source)
    largest = max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)
    assert largest == out.numel()


def test_the_loops_train_any_batch_whatever_its_padding_and_scores_hold():
    compiled = torch.compile(c128.compress, fullgraph=True, dynamic=True)

    def check(lengths, rows):
        inputs = inputs_of(rows, torch.bfloat16)
        inputs["score"][:2, 1:4] = torch.tensor([-math.inf, 1e4, -1e4])
        dirty = {name: x.clone() for name, x in inputs.items()}
        dirty["kv"][sum(lengths) :] = dirty["score"][sum(lengths) :] = math.nan
        ours = run(partial(compiled, offsets=offsets_of(lengths, "cpu")), dirty)
        assert_results_match(ours, partial(reference.compress, lengths), inputs)

    _, sources = run_and_get_code(check, [9, 0, 14, 2], 30)
    assert ["c128_compress" in source for source in sources] == [False, False]
    with torch.compiler.set_stance("fail_on_recompile"):
        check([0, 0], 7)
        check([3, 8, 1, 40], 52)
        unseen = inputs_of(9, torch.bfloat16)
        unseen["score"] = torch.full_like(unseen["score"], -math.inf)
        results = run(partial(compiled, offsets=offsets_of([4, 5], "cpu")), unseen)
    assert not any(x.any() for x in results.values())


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 3, 9])
def test_the_loops_serve_a_dense_batch_with_few_entries_or_none(length):
    inputs = inputs_of(2 * length, torch.float64)
    inputs |= {name: inputs[name].view(2, length, 16) for name in ("kv", "score")}
    inputs["ape"] = inputs["ape"].double()
    assert_matches(torch.compile(c128.compress, fullgraph=True), c128.compress, inputs)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_loops_serve_a_row_count_that_is_unknown_and_may_be_zero(overlap):
    def compress(kv, ape, offsets):
        return c128.compress(kv, kv, ape, offsets=offsets, overlap=overlap)

    compiled = torch.compile(compress, fullgraph=True)

    def unbacked(kv, ape, offsets):
        c128.mark_ragged(kv, offsets)
        return compiled(kv, ape, offsets)

    for turn, lengths in enumerate([[1], [9, 50], [0, 0]]):
        inputs, offsets = inputs_of(sum(lengths), torch.float32), offsets_of(lengths, "cpu")
        del inputs["score"]
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            assert_matches(*(partial(f, offsets=offsets) for f in (unbacked, compress)), inputs)


def test_a_weight_is_as_exact_as_its_logit_however_small_it_is():
    """Each channel pools a 1 and a 0, whose logits differ by `gap`."""
    gap = torch.cat([torch.linspace(0, 16, 4000), torch.linspace(16, 87, 93)])
    gap = torch.cat([gap, torch.tensor([89, 1e30, math.inf, math.nan])])
    kv, score = (torch.stack([x, torch.zeros_like(x)])[None] for x in (torch.ones_like(gap), -gap))
    ours = torch.compile(c128.compress, fullgraph=True)(kv, score, torch.zeros(2, len(gap)))[0, 0]
    error = (ours / torch.sigmoid(-gap.double()) - 1).abs()
    assert (error <= 2e-7 * (1 + gap))[gap <= 16].all()
    assert (error * torch.exp(-gap) <= 1e-12)[(gap > 16) & (gap <= 87)].all()
    torch.testing.assert_close(
        ours[-4:], torch.tensor([0, 0, 0, math.nan]), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    "ratio",
    [6, 128, pytest.param(1, marks=pytest.mark.slow), pytest.param(37, marks=pytest.mark.slow)],
)
def test_the_loops_are_accurate_in_fp32_at_any_ratio(ratio):
    offsets, inputs = offsets_of([130, 270], "cpu"), inputs_of(400, torch.float32, ratio)
    ours = torch.compile(c128.compress, fullgraph=True)(**inputs, offsets=offsets)
    plain = reference.compress([130, 270], **inputs)
    exact = reference.compress([130, 270], **{name: x.double() for name, x in inputs.items()})
    assert_accurate({"out": ours}, {"out": plain}, {"out": exact})


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_row_finds_its_gradient_between_holes_and_short_sequences(overlap):
    def pool(kv, score, ape, offsets, lengths):
        batch = c128.Batch(offsets, kv.shape[0], ratios=[4], lengths=lengths)
        return c128.compress(kv, score, ape, offsets=batch, overlap=overlap)

    compiled = torch.compile(pool, fullgraph=True, dynamic=False)
    for _ in range(30):
        offsets = torch.randint(50, (7,)).sort().values
        lengths = (offsets.diff() - torch.randint(3, (6,))).clamp(min=0)
        inputs, batch = inputs_of(50, torch.float64), {"offsets": offsets, "lengths": lengths}
        ours, eager = (run(partial(function, **batch), inputs) for function in (compiled, pool))
        torch.testing.assert_close(ours, eager)
