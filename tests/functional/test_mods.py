"""`jagged_attention` with mods, a soft cap, dropout, two-sided windows and narrower values."""

import io
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged
from torch.utils.checkpoint import checkpoint

import c128_inductor as c128
from c128_inductor._ops.attention import jagged_forward
from tests.support import mods
from tests.support.harness import (
    LargestTensor,
    assert_same_bits,
    deterministic,
    offsets_of,
    run,
)
from tests.support.jagged import inputs_for, packed, self_attention
from tests.support.targets import forced, targets_of

LENGTHS, KV_LENGTHS = [37, 0, 200, 5, 1], [150, 9, 70, 0, 1]
HEADS = 8


@pytest.fixture(params=targets_of(jagged_forward), ids=str)
def target(request):
    inputs = self_attention(inputs_on(request.param)["q"])
    with forced(request.config, request.param, jagged_forward, inputs) as target:
        yield target


def inputs_on(target, variant=None, lengths=LENGTHS, kv_lengths=LENGTHS, **sizes):
    sizes = {"channels": 16 if target.device == "cpu" else 128, "sink": False} | sizes
    dtype = torch.float64 if target.device == "cpu" else target.dtype
    inputs = inputs_for(sum(lengths) + 3, sum(kv_lengths) + 3, target.device, dtype, **sizes)
    return inputs | mods.captured_for(variant, HEADS, len(lengths), target.device, dtype)


@pytest.mark.parametrize("variant", mods.VARIANTS)
def test_a_variant_and_its_gradients_match_the_formula(target, variant):
    inputs = inputs_on(target, variant)
    for mask in {}, {"causal": True}, {"window": (30, 9)}:
        if target.backend != "triton" or mask:  # which is compiled anew without a diagonal
            mods.check(LENGTHS, LENGTHS, inputs, variant, **mask)


def test_indices_count_from_each_sides_own_start(target):
    inputs = inputs_on(target, mods.everything, LENGTHS, KV_LENGTHS, sink=True)
    mods.check(LENGTHS, KV_LENGTHS, inputs, mods.everything, causal=True)


@pytest.mark.parametrize("kv_lengths", [LENGTHS, KV_LENGTHS], ids=["self", "cross"])
def test_a_window_may_reach_to_either_side(target, kv_lengths):
    """Without a sink, a window of one key would leave the gradients of q and k all zero."""
    inputs = inputs_on(target, None, LENGTHS, kv_lengths, sink=True)
    for window in (3, 5), (0, 0), (-1, 2), (140, -1), (2**40, 2**40):
        mods.check(LENGTHS, kv_lengths, inputs, dict, window=window)
    mods.check(LENGTHS, kv_lengths, inputs, dict, window=(3, 5), causal=True)


def test_values_may_be_narrower_than_keys(target):
    inputs = inputs_on(target, None, LENGTHS, KV_LENGTHS, channels=(192, 128))
    mods.check(LENGTHS, KV_LENGTHS, inputs, dict, causal=True)


@pytest.mark.parametrize("form", ["jagged", "dense"])
def test_mods_see_the_same_indices_in_every_form(form):
    def attend(lengths, kv_lengths, *tensors, **options):
        offsets = offsets_of(lengths, "cpu")
        if form == "jagged":
            given = [nested_tensor_from_jagged(x, offsets) for x in tensors]
            return c128.jagged_attention(*given, **options).values()
        given = [x.unflatten(0, (3, -1)) for x in tensors]
        return c128.jagged_attention(*given, **options).flatten(0, 1)

    lengths = [4, 20, 9] if form == "jagged" else [11] * 3
    inputs = inputs_for(33, 33, "cpu", torch.float64, channels=(4, 6))
    inputs |= mods.captured_for(mods.everything, HEADS, 3, "cpu", torch.float64)
    mods.check(lengths, lengths, inputs, mods.everything, attend, window=(5, 2))


def test_a_huge_bias_hides_keys_and_overflows_nothing(target):
    def padding(low):
        bias = torch.zeros(200, device=target.device)
        bias[:150] = low
        return {"score_mod": lambda score, b, h, q_idx, kv_idx: score + bias[kv_idx]}

    inputs = inputs_on(target, None, [200], [200])
    hidden = run(lambda **x: packed([200], [200], **x, **padding(-torch.inf))[0], inputs)
    for low in -1e30, torch.finfo(torch.float32).min:
        results = run(lambda low=low, **x: packed([200], [200], **x, **padding(low))[0], inputs)
        assert_same_bits(results, hidden)
    only_low = run(lambda **x: packed([200], [200], **x, **padding(-1e30), causal=True)[0], inputs)
    assert all(x.isfinite().all() for x in only_low.values())


def test_deterministic_gradients_of_a_table_are_right_and_repeat(target):
    def attend(table, **tensors):
        return packed(LENGTHS, LENGTHS, **tensors, **mods.t5(table), causal=True)

    inputs = inputs_on(target, mods.t5)
    with deterministic():
        mods.check(LENGTHS, LENGTHS, inputs, mods.t5, causal=True)
        assert_same_bits(run(attend, inputs), run(attend, inputs))


def dropout_factors(target, lengths, p):
    """Those of the seed 0. With zero logits and one-hot values they are the output."""
    inputs = inputs_on(target, None, lengths, lengths)
    width, rows = inputs["v"].shape[2], len(inputs["v"])
    places = c128.positions(offsets_of(lengths, target.device), rows).long()
    v = torch.eye(width, device=target.device)[places, None].to(inputs["v"]).expand_as(inputs["v"])
    torch.manual_seed(0)
    out, _ = packed(lengths, lengths, inputs["q"] * 0, inputs["k"], v, dropout_p=p)
    parts = out[: sum(lengths)].split(lengths)
    return [(x[..., : len(x)] != 0) / (1 - p) for x in parts]


def test_dropout_keeps_its_share_and_the_backward_finds_the_same_mask(target):
    def attend(*arguments, sink, keep):
        torch.manual_seed(0)
        return packed(*arguments, dropout_p=0.25)

    lengths = [16, 7, 16] if target.device == "cpu" else [128, 70, 128]
    keep = dropout_factors(target, lengths, 0.25)
    kept = (keep[0] != 0).double()
    assert kept.mean().item() == pytest.approx(0.75, abs=4 * (0.25 * 0.75 / kept.numel()) ** 0.5)
    for other in (keep[2] != 0).double(), *(kept.roll(1, dim) for dim in range(3)):
        correlation = torch.corrcoef(torch.stack([kept.flatten(), other.flatten()]))[0, 1]
        assert correlation.abs() < 4 / kept.numel() ** 0.5
    mods.check(lengths, lengths, inputs_on(target, None, lengths, lengths), dict, attend, keep=keep)


def test_dropout_follows_the_seed_also_under_checkpointing(target):
    def attend(q, k, v):
        return packed(LENGTHS, LENGTHS, q, k, v, dropout_p=0.25)

    inputs, results = inputs_on(target), []
    for function in attend, partial(checkpoint, attend, use_reentrant=False):
        torch.manual_seed(1)
        results.append(run(lambda f=function, **x: f(*x.values()), inputs))
    assert_same_bits(*results)
    assert not run(attend, inputs)["out"].equal(results[0]["out"])


def test_dropping_everything_gives_zero():
    inputs = inputs_for(9, 9, "cpu", torch.float32, sink=False)
    results = run(lambda **x: packed([9], [9], **x, dropout_p=1.0)[0], inputs)
    assert not any(x.any() for x in results.values())


def test_a_cuda_graph_drops_anew_and_reads_new_captured_values(gpu):
    q = torch.randn(243, HEADS, 128, device=gpu, dtype=torch.bfloat16)
    table, offsets = q.new_zeros(16, HEADS), offsets_of(LENGTHS, gpu)

    def step():
        attend = partial(c128.jagged_attention, q, q, q, offsets=offsets)
        return attend(dropout_p=0.25), attend(**mods.t5(table))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dropped, biased = step()
    graph.replay()
    first = dropped.clone()
    table.normal_()
    graph.replay()
    assert not dropped.equal(first)
    assert_same_bits(biased, step()[1])


@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
def test_one_graph_serves_new_lengths_values_and_closures(device, checkpointed):
    def attend(q, k, v, offsets, options):
        return c128.jagged_attention(q, k, v, offsets=offsets, causal=True, **options)

    function = partial(checkpoint, attend, use_reentrant=False) if checkpointed else attend
    backend = "aot_eager" if checkpointed else "inductor"
    compiled = torch.compile(lambda *x: function(*x), fullgraph=True, dynamic=True, backend=backend)

    def ours(lengths, kv_lengths, q, k, v, sink, causal, **options):
        return compiled(q, k, v, offsets_of(lengths, device), options)

    dtype, channels = (torch.float64, 16) if device == "cpu" else (torch.bfloat16, 128)
    for stance, lengths in ("default", LENGTHS), ("fail_on_recompile", [40, 3, 90]):
        inputs = inputs_for(*[sum(lengths)] * 2, device, dtype, channels=channels, sink=False)
        inputs |= mods.captured_for(mods.t5, HEADS, len(lengths), device, dtype)
        with torch.compiler.set_stance(stance):
            mods.check(lengths, lengths, inputs, mods.t5, ours, causal=True)


def test_a_compiled_mod_may_close_over_sizes_and_numbers():
    def attend(q, offsets, factor, p):
        def score_mod(score, b, h, q_idx, kv_idx):
            score *= factor
            return score + (q.shape[0] - kv_idx) / q.shape[0]

        views = q.chunk(3, dim=2)  # which share their memory
        return c128.jagged_attention(*views, offsets=offsets, score_mod=score_mod, dropout_p=p)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths, factor, p in ([5, 6], 0.5, 0.1), ([7, 9], 0.25, 0.1), ([7, 9], 0.25, 0.5):
        given = torch.randn(sum(lengths), 2, 12), offsets_of(lengths, "cpu"), factor, p
        results = []
        for function in compiled, attend:
            torch.manual_seed(0)
            results.append(function(*given))
        torch.testing.assert_close(*results)


def test_a_mod_that_breaks_the_graph_still_works():
    def score_mod(score, b, h, q_idx, kv_idx):
        torch._dynamo.graph_break()
        return score * 2

    q, counted = torch.randn(2, 5, 2, 4), sum(counters["graph_break"].values())
    attend = partial(c128.jagged_attention, q, q, q)
    out = torch.compile(lambda: attend(score_mod=score_mod), backend="eager")()
    assert sum(counters["graph_break"].values()) > counted
    torch.testing.assert_close(out, attend(scale=1.0))


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning", "ignore:While compiling, we found")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_mod_is_saved_loaded_trained_and_decomposed(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(16, 2))

        def forward(self, q, offsets):
            options = mods.t5(self.table) | {"window": (9, 4), "softcap": 2.0}
            return c128.jagged_attention(q, q, q, offsets=offsets, **options)

    def batch(lengths):
        return torch.randn(sum(lengths), 2, 4), offsets_of(lengths, "cpu")

    model, file, shapes = Model(), io.BytesIO(), [{0: Dim("rows")}, {0: Dim("bounds")}]
    with torch.no_grad():
        program = torch.export.export(model, batch([5, 6, 7]), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    decomposed = program.run_decompositions(c128.decompositions())
    assert "torch.ops.c128" not in str(decomposed.graph)

    def results(module):
        out = module(*inputs)
        return out, *torch.autograd.grad(out.square().sum(), [*module.parameters()])

    inputs = batch([30, 1])
    for module in program.module(), decomposed.module():
        torch.testing.assert_close(results(module), results(model))


def test_opcheck_passes_with_a_learned_and_a_fixed_tensor():
    q, table = torch.randn(9, 2, 4, requires_grad=True), torch.randn(16, 2, requires_grad=True)
    lengths = torch.tensor([3, 2])
    options = mods.t5(table) | {"mask_mod": lambda b, h, q_idx, kv_idx: kv_idx < lengths[b]}
    given = mods.record_of(q, offsets=offsets_of([4, 3], "cpu"), **options)
    arguments = q, q, q, given.table, given.table, None, False, None, 0.5, given.mods
    op = torch.ops.c128.jagged_mod_forward.default
    assert set(torch.library.opcheck(op, (*arguments, [table, lengths])).values()) == {"SUCCESS"}


def test_no_tensor_grows_faster_than_the_tokens():
    q = torch.randn(4096, 1, 4)
    given = mods.record_of(q, offsets=offsets_of([4096], "cpu"), **mods.alibi())
    with LargestTensor() as largest:
        backend = jagged_forward.kernel.module("torch")
        backend.forward(given, out=torch.empty_like(q), lse=torch.empty(4096, 1))
    assert 0 < largest.elements < 4096**2 / 8


def test_autocast_narrows_mixed_dtypes_and_leaves_fp32_alone():
    q = torch.randn(1, 5, 2, 4)
    narrow = q.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        mixed, wide = c128.jagged_attention(q, q, narrow), c128.jagged_attention(q, q, q)
    assert_same_bits(mixed, c128.jagged_attention(narrow, narrow, narrow))
    assert_same_bits(wide, c128.jagged_attention(q, q, q))
