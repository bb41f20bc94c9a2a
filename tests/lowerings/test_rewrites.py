"""The "c128" compile backend, its rewrite of the pooling formula, and `explain`."""

import tomllib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import c128_inductor as c128
from c128_inductor._entry_point import ENTRY_POINT
from c128_inductor.lowerings.backend import rewrite
from tests.support.harness import ROOT, assert_matches, offsets_of, python, run


def pooling(kv, score, ape):
    return (kv * (score + ape).softmax(2)).sum(2)


def groups(device="cpu", dtype=torch.float64, shape=(2, 3, 4, 64)):
    shapes = {"kv": shape, "score": shape, "ape": shape[-2:]}
    return {name: torch.randn(s, device=device, dtype=dtype) for name, s in shapes.items()}


def rewritten(function, **options):
    """`function` with the rewrites and without Inductor, and a list of the graphs that it ran."""
    graphs = []

    def backend(module, _):
        module.rewrites = rewrite(module)
        graphs.append(module)
        return module

    return torch.compile(function, backend=backend, fullgraph=True, **options), graphs


def test_the_graph_holds_the_compressor_in_place_of_the_formula():
    compiled, graphs = rewritten(lambda kv, score, ape: pooling(kv, score, ape).relu())
    compiled(**groups())
    calls = [node for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert_expected_inline(
        "\n".join(f"{getattr(n.target, '__name__', n.target)}{n.args}" for n in calls),
        """\
pool(l_kv_, l_score_, l_ape_, torch.float64, False)
relu(pool,)""",
    )


SPELLINGS = {
    "methods": lambda kv, score, ape: kv.mul(score.add(ape).softmax(dim=2)).sum(dim=2),
    "functions": lambda kv, score, ape: torch.sum(
        torch.mul(kv, torch.softmax(torch.add(score, ape), 2)), 2
    ),
    "swapped": lambda kv, score, ape: (F.softmax(ape + score, dim=2) * kv).sum(2),
    "negative dims": lambda kv, score, ape: (kv * (score + ape).softmax(-2)).sum([-2]),
    "keepdim": lambda kv, score, ape: (kv * (score + ape[None, None]).softmax(2)).sum(-2, True),
    "fp32 softmax": lambda kv, score, ape: (
        kv * (score + ape).softmax(2, dtype=torch.float32).to(kv.dtype)
    ).sum(2),
    "fp32 logits": lambda kv, score, ape: (kv * (score + ape).float().softmax(2).type_as(kv)).sum(
        2
    ),
    "fp32 inputs": lambda kv, score, ape: pooling(kv.float(), score.float(), ape.float()),
    "a view between": lambda kv, score, ape: (
        (score[0] + ape).softmax(1) * kv[0].view(-1, 4, 64)
    ).sum(1),
    "checkpointed": lambda kv, score, ape: checkpoint(pooling, kv, score, ape, use_reentrant=False),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_becomes_the_compressor_in_training(spelling, device):
    function, inputs = SPELLINGS[spelling], groups(device, torch.bfloat16)
    compiled, graphs = rewritten(function)
    assert_matches(compiled, function, inputs)
    assert graphs[0].rewrites == ["pooling"]
    assert compiled(**inputs).dtype == function(**inputs).dtype


def weights_used_again(kv, score, ape):
    weights = (score + ape).softmax(2)
    return (kv * weights).sum(2) + weights[:, :, 0]


def weights_squared(kv, score, ape):
    weights = (score + ape).softmax(2)
    return (weights * weights).sum(2)


def score_changed_on_the_way(kv, score, ape):
    score = score.clone()
    logits = score + ape
    score.mul_(2)
    return (kv * logits.softmax(2)).sum(2)


def weights_without_gradients(kv, score, ape):
    with torch.no_grad():
        weights = (score + ape).softmax(2)
    return (kv * weights).sum(2)


NEAR_MISSES = {
    "softmax over channels": lambda kv, score, ape: (kv * (score + ape).softmax(3)).sum(2),
    "sum over groups": lambda kv, score, ape: (kv * (score + ape).softmax(2)).sum(1),
    "sum over two dims": lambda kv, score, ape: (kv * (score + ape).softmax(2)).sum((1, 2)),
    "sum of all": lambda kv, score, ape: (kv * (score + ape).softmax(2)).sum(),
    "a scaled bias": lambda kv, score, ape: (kv * score.add(ape, alpha=2).softmax(2)).sum(2),
    "a number for a bias": lambda kv, score, ape: pooling(kv, score, 1.0),
    "a bias for each group": lambda kv, score, ape: pooling(kv, score, ape * kv[0]),
    "a score for all channels": lambda kv, score, ape: pooling(kv, score[..., :1], ape[:, :1]),
    "a narrower softmax": lambda kv, score, ape: pooling(kv, score.float(), ape.float()),
    "whole-number scores": lambda kv, score, ape: pooling(kv, score.long(), ape),
    "weights used again": weights_used_again,
    "weights squared": weights_squared,
    "score changed on the way": score_changed_on_the_way,
    "weights without gradients": weights_without_gradients,
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_is_left_as_it_is(miss):
    function, inputs = NEAR_MISSES[miss], groups()
    compiled, graphs = rewritten(function)
    torch.testing.assert_close(run(compiled, inputs), run(function, inputs), rtol=0, atol=0)
    assert graphs[0].rewrites == []


def test_pooling_over_a_varying_length_is_not_compiled_for_each_length():
    def over_the_sequence(kv, score, ape):
        return pooling(kv, score, ape[: kv.shape[2]])

    compiled, graphs = rewritten(over_the_sequence, dynamic=True)
    for length in 5, 7:
        inputs = groups(shape=(2, 3, length, 8)) | {"ape": torch.randn(16, 8).double()}
        assert_matches(compiled, over_the_sequence, inputs)
    assert len(graphs) == 1


def test_the_backend_trains_any_number_of_groups_and_leaves_other_compiles_alone(device):
    compiled = torch.compile(pooling, backend="c128", fullgraph=True, dynamic=True)

    def check(function, *sizes):
        assert_matches(function, pooling, groups(device, torch.float32, (*sizes, 4, 64)))

    _, sources = run_and_get_code(check, compiled, 2, 3)
    assert ["c128_plan" in source for source in sources] == [True, False]
    assert ["softmax" in source for source in sources] == [False, False]
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, 5, 7)

    _, (source,) = run_and_get_code(torch.compile(pooling), **groups(device, torch.float32))
    assert "c128_plan" not in source


def test_the_backend_takes_inductors_modes_and_options():
    seen = []

    def note(graph):
        seen.append((config.triton.cudagraphs, config.size_asserts))

    x = torch.ones(2, 2)
    with config.patch(post_grad_custom_post_pass=note):
        for choice in {"mode": "reduce-overhead"}, {"options": {"size_asserts": False}}, {}:
            assert torch.compile(lambda x: x @ x, backend="c128", **choice)(x).equal(2 * x)
    assert seen == [(True, True), (False, False), (False, True)]
    with pytest.raises(RuntimeError, match="Unexpected optimization option speed"):
        torch.compile(lambda x: x @ x, backend="c128", options={"speed": 11})(x)


def test_a_rewritten_graph_is_cached():
    with c128.use_backend("torch"):
        for _ in range(2):
            torch.compiler.reset()
            counters.clear()
            torch.compile(pooling, backend="c128")(**groups())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_the_rewrite_replays_as_a_cuda_graph(fast_gpu):
    compiled = torch.compile(pooling, backend="c128", mode="reduce-overhead", fullgraph=True)
    counters.clear()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches(compiled, pooling, groups(fast_gpu, torch.bfloat16, (2, 3, 128, 64)))
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_a_gpu_keeps_the_formula_that_no_kernel_serves(gpu):
    assert c128.explain(pooling, **groups(gpu, torch.float64, (2, 3, 4, 5))).rewrites == []


def test_an_installation_declares_the_backend():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert project["entry-points"] == {ENTRY_POINT.group: {"c128": ENTRY_POINT.value}}


@pytest.mark.parametrize(
    "before", ["pass", pytest.param("torch.compiler.list_backends()", marks=pytest.mark.slow)]
)
def test_importing_a_checkout_declares_the_backend(before):
    script = f"import torch; {before}; import c128_inductor; print(torch.compiler.list_backends())"
    assert "'c128'" in python("-c", script).stdout


def test_explain_names_the_ops_their_backends_the_reasons_and_the_rewrites():
    def model(kv, score, ape, offsets):
        q = pooling(kv, score, ape)
        batch = c128.Batch(offsets, len(q))
        for _ in range(2):
            q = c128.compressed_attention(q, q[:, 0], offsets=batch)
        return q

    report = c128.explain(model, **groups(), offsets=offsets_of([2], "cpu"))
    assert_expected_inline(
        str(report),
        """\
plan            torch (not cuda or triton: it needs cuda tensors, and these are on cpu), 2 times
compress        inductor (not cuda or triton: it needs cuda tensors, and these are on cpu)
attention       torch (not cuda or triton: it needs cuda tensors, and these are on cpu), 2 times
rewrite         pooling""",
    )


def test_explain_follows_the_device_and_the_forced_backend(target):
    inputs = groups(target.device, target.dtype)
    report = c128.explain(pooling, **inputs)
    assert [(call.op, call.backend, call.declined) for call in report.calls] == [
        (op, target.backend, {}) for op in ("plan", "compress")
    ]


def test_explain_sees_past_a_graph_break_and_inside_compiled_code():
    @torch.compile
    def model(x):
        x = torch.ops.c128.compress(x, x, x[0, :2])
        torch._dynamo.graph_break()
        return c128.prepare_lens(torch.arange(x.shape[1]))

    for _ in range(2):
        report = c128.explain(model, torch.randn(1, 8, 4))
        assert [call.op for call in report.calls] == ["plan", "compress", "chunks"]


def test_explain_can_be_called_often_and_spends_no_recompiles():
    compiled, graphs = rewritten(pooling)
    with torch._dynamo.config.patch(recompile_limit=2):
        for count in range(2, 6):
            assert c128.explain(pooling, **groups(shape=(1, count, 4, 8))).rewrites == ["pooling"]
        assert_matches(compiled, pooling, groups())
    assert len(graphs) == 1


def test_explain_says_when_there_is_nothing_to_explain():
    assert str(c128.explain(partial(torch.sin, torch.ones(2)))) == "no c128 op is in the graph"
    with pytest.raises(TypeError, match="fn must be a function or a module, got int"):
        c128.explain(3)
