"""`jagged_attention`."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor._ops.attention import jagged_forward
from c128_inductor.kernels.attention.jagged import torch as torch_backend
from c128_inductor.kernels.common import formulas
from c128_inductor.kernels.runtime.backends import BackendDeclinedError
from tests.support.harness import (
    LargestTensor,
    assert_matches,
    assert_same_bits,
    gradient_like,
    offsets_of,
    run,
)
from tests.support.jagged import check, inputs_for, packed, plain, self_attention
from tests.support.targets import forced, targets_of

LENGTHS, KV_LENGTHS = [37, 0, 130, 5, 1], [150, 9, 70, 0, 1]
MASKS = [{}, {"causal": True}, {"causal": True, "window": 20}]


@pytest.fixture(params=targets_of(jagged_forward), ids=str)
def target(request):
    """In place of the usual one, whose backends are those of compressed attention."""
    inputs = self_attention(inputs_on(request.param, 1, 1)["q"])
    with forced(request.config, request.param, jagged_forward, inputs) as target:
        yield target


def inputs_on(target, rows=180, kv_rows=240, **sizes):
    channels = 64 if target.backend == "tilelang" else 16
    return inputs_for(rows, kv_rows, target.device, target.dtype, channels=channels, **sizes)


@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.parametrize("kv_heads", [8, 2, 1])
def test_self_attention_matches_the_formula(target, mask, kv_heads):
    check(LENGTHS, LENGTHS, inputs_on(target, 180, 180, kv_heads=kv_heads, sink=False), **mask)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_cross_attention_aligns_the_ends_of_the_sequences(target, mask):
    scale = 0.3 if target.backend == "tilelang" else -0.3
    check(LENGTHS, KV_LENGTHS, inputs_on(target), scale=scale, **mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("channels", [40, 64, 128, 256])
def test_every_dtype_and_head_size_is_served(target, dtype, channels):
    lengths = [3, 70] if target.device == "cpu" else [3, 700]
    rows = sum(lengths)
    inputs = inputs_for(rows, rows, target.device, dtype, channels=channels, sink=False)
    if target.backend == "tilelang" and (dtype == torch.float32 or channels == 40):
        with pytest.raises(BackendDeclinedError):
            check(lengths, lengths, inputs, causal=True)
    else:
        check(lengths, lengths, inputs, causal=True)


@given(
    pairs=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=5),
    mask=st.sampled_from([*MASKS[:2], {"causal": True, "window": 3}]),
    block=st.sampled_from([1, 200, 1 << 20]),
)
def test_the_torch_backend_serves_any_lengths_in_any_blocks(
    device, monkeypatch, pairs, mask, block
):
    monkeypatch.setattr(formulas, "_CPU_BLOCK_ELEMENTS", block)
    monkeypatch.setattr(formulas, "_GPU_BLOCK_ELEMENTS", block)
    lengths, kv_lengths = map(list, zip(*pairs, strict=True))
    inputs = inputs_for(sum(lengths) + 2, sum(kv_lengths) + 1, device, torch.float64, channels=3)
    with c128.use_backend("torch"):
        check(lengths, kv_lengths, inputs, **mask)


def test_the_torch_backend_makes_no_temporary_that_grows_faster_than_the_tokens():
    q, table = torch.randn(4096, 1, 4), c128.Batch(offsets_of([4096], "cpu"), 4096)._table()
    out, lse = torch.empty_like(q), torch.empty(4096, 1)
    with LargestTensor() as largest:
        torch_backend.forward(self_attention(q, table=table, causal=True), out=out, lse=lse)
    assert 0 < largest.elements < 4096**2 / 8


def test_a_query_that_sees_no_key_gives_zero_and_no_gradient(target):
    results = run(partial(packed, [5, 3], [2, 0], causal=True), inputs_on(target, 8, 2, sink=False))
    blind = [0, 1, 2, 5, 6, 7]
    assert not results["out"][blind].any() and not results["q"][blind].any()
    assert results.pop("lse")[blind].isneginf().all()
    assert all(x.isfinite().all() and x.any() for x in results.values())


@pytest.mark.parametrize(
    ("sink", "weight"), [(-torch.inf, 1), (-1e4, 1), (1e4, 0), (torch.inf, 0)], ids=str
)
def test_an_extreme_sink_takes_all_the_weight_or_none(target, sink, weight):
    inputs = inputs_on(target, 1, 1, kv_heads=8)
    inputs["sink"].fill_(sink)
    results = run(lambda **tensors: packed([1], [1], **tensors)[0], inputs)
    torch.testing.assert_close(results["out"], weight * inputs["v"])
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("causal", [False, True])
def test_a_query_without_keys_gives_its_sink_all_the_weight(target, causal):
    inputs = inputs_on(target, 208, 70)
    inputs["sink"].fill_(-torch.inf)
    results = run(partial(packed, [5, 200, 3], [0, 70, 0], causal=causal), inputs)
    blind = [*range(135 if causal else 5), 205, 206, 207]
    torch.testing.assert_close(results["sink"], gradient_like(results["lse"])[blind].sum(0))


@pytest.mark.parametrize(("lengths", "rows"), [([], 0), ([0, 0], 0), ([], 3), ([0], 3)])
def test_a_batch_without_tokens_gives_zeros(target, lengths, rows):
    inputs = inputs_on(target, rows, rows)
    results = run(partial(packed, lengths, lengths), inputs)
    assert results["out"].shape == inputs["q"].shape
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_nan_reaches_its_own_sequence_and_no_other(target, name):
    attend, inputs = partial(packed, [20, 20], [20, 20]), inputs_on(target, 40, 40, sink=False)
    before = run(attend, inputs)
    inputs[name][20:] = torch.nan
    after = run(attend, inputs)
    assert after["out"][20:].isnan().all()
    assert_same_bits(*({n: x[:20] for n, x in results.items()} for results in (after, before)))


def test_jagged_batches_with_holes_full_of_nan_match_the_formula(target):
    lengths, kv_lengths = [30, 5], [9, 40]
    layouts = ([3, 40, 50], lengths), ([0, 20, 70], kv_lengths)
    of_q, of_kv = ([torch.tensor(x, device=target.device) for x in pair] for pair in layouts)
    rows, kv_rows = [*range(3, 33), *range(40, 45)], [*range(9), *range(20, 60)]

    def spread(x, places, layout):
        values = x.new_full((int(layout[0][-1]), *x.shape[1:]), torch.nan)
        values[places] = x
        return nested_tensor_from_jagged(values, *layout)

    def ours(q, k, v, sink):
        q, k, v = spread(q, rows, of_q), spread(k, kv_rows, of_kv), spread(v, kv_rows, of_kv)
        out, lse = c128.jagged_attention(q, k, v, causal=True, sink=sink, return_lse=True)
        assert out.shape == q.shape
        assert not out.values()[sorted({*range(50)} - {*rows})].any()
        return out.values()[rows], lse.values()[rows]

    assert_matches(
        ours, partial(plain, lengths, kv_lengths, causal=True), inputs_on(target, 35, 49)
    )


def test_a_dense_batch_matches_the_formula(target):
    def ours(q, k, v, sink):
        q, k, v = (x.unflatten(0, (3, -1)) for x in (q, k, v))
        results = c128.jagged_attention(q, k, v, causal=True, sink=sink, return_lse=True)
        return tuple(x.flatten(0, 1) for x in results)

    assert_matches(ours, partial(plain, [10] * 3, [25] * 3, causal=True), inputs_on(target, 30, 75))


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: torch.stack([x, x, x], 1)[:, 1],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x[..., :1]], -1).roll(1, -1)[..., 1:],
    ],
    ids=["fused", "heads first", "channels apart", "unaligned"],
)
def test_strides_and_alignment_do_not_matter(target, layout):
    lengths = [30, 20]

    def ours(q, k, v, sink):
        return packed(lengths, lengths, layout(q), layout(k), layout(v), sink=sink)

    assert_matches(ours, partial(plain, lengths, lengths), inputs_on(target, 50, 50))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_trains_on_any_lengths(target, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def compiled(q, k, v, sink, offsets, kv_offsets):
        return torch.ops.c128.jagged_attention(q, k, v, offsets, kv_offsets, True, 20, sink)

    def ours(lengths, kv_lengths, q, k, v, sink):
        offsets, kv_offsets = (offsets_of(x, target.device) for x in (lengths, kv_lengths))
        for x, bounds in (q, offsets), (k, kv_offsets), (v, kv_offsets):
            c128.mark_ragged(x, bounds)
        return compiled(q, k, v, sink, offsets, kv_offsets)

    for stance, *batch in ("default", LENGTHS, KV_LENGTHS), ("fail_on_recompile", [40], [50]):
        inputs = inputs_on(target, *map(sum, batch))
        with torch.compiler.set_stance(stance):
            theirs = partial(plain, *batch, causal=True, window=20)
            assert_matches(partial(ours, *batch), theirs, inputs)


def test_only_one_side_may_have_a_dynamic_count_of_sequences():
    q, offsets, kv_offsets = torch.randn(9, 2, 4), *(offsets_of(x, "cpu") for x in ([4, 5], [6, 3]))
    torch._dynamo.maybe_mark_dynamic(offsets, 0)
    attend = partial(c128.jagged_attention, offsets=offsets, kv_offsets=kv_offsets, causal=True)
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    assert_same_bits(compiled(q, q, q), attend(q, q, q))


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_an_exported_program_and_its_decomposition_run_on_other_lengths():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, offsets, kv_offsets):
            return torch.ops.c128.jagged_attention(q, k, v, offsets, kv_offsets, True, 20)

    def batch(lengths, kv_lengths):
        q, k, v = inputs_for(
            sum(lengths), sum(kv_lengths), "cpu", torch.float64, sink=False
        ).values()
        return q, k, v, offsets_of(lengths, "cpu"), offsets_of(kv_lengths, "cpu")

    keys, bounds = {0: Dim("keys")}, {0: Dim("bounds")}
    shapes = {0: Dim("queries")}, keys, keys, bounds, bounds
    program = torch.export.export(Model(), batch([5, 6, 7], [8, 9, 4]), dynamic_shapes=shapes)
    decomposed = program.run_decompositions(c128.decompositions())
    assert "torch.ops.c128" not in str(decomposed.graph)
    inputs = batch(LENGTHS, KV_LENGTHS)
    inputs[2][-1] = torch.nan
    for module in program.module(), decomposed.module():
        torch.testing.assert_close(module(*inputs), Model()(*inputs), equal_nan=True)


def check_a_slices_tables(inputs, mask):
    """A rank has rows 100 to 280 of sequences [60, 90, 200, 30], and the keys of them all."""
    device = inputs["q"].device
    columns = [[0, 0, 0], [0, 50, 40], [50, 130, 0], [180, 0, 0]]  # row, length and position
    table = torch.tensor([[*x, x[0], 0] for x in columns], dtype=torch.int32, device=device)
    lengths = [60, 90, 200, 30]
    kv_table = c128.Batch(offsets_of(lengths, device), 380)._table()

    def ours(q, k, v):
        options = {"causal": False, "window": None, "scale": q.shape[2] ** -0.5} | mask
        return jagged_forward(q=q, k=k, v=v, sink=None, table=table, kv_table=kv_table, **options)

    def whole(q, **others):
        q = torch.nn.functional.pad(q, (0, 0, 0, 0, 100, 100))
        return tuple(x[100:280] for x in plain(lengths, lengths, q=q, **others, **mask))

    assert_matches(ours, whole, inputs)


@pytest.mark.parametrize("mask", MASKS, ids=str)
def test_every_backend_serves_the_queries_of_a_slice(target, mask):
    check_a_slices_tables(inputs_on(target, 180, 380, sink=False), mask)


def test_the_triton_kernels_serve_the_queries_of_a_slice(interpreter):
    inputs = inputs_for(180, 380, interpreter, torch.float32, heads=2, kv_heads=1, sink=False)
    check_a_slices_tables(inputs, MASKS[2])


def test_opcheck_passes(target):
    q, k, v, sink = (x.requires_grad_() for x in inputs_on(target, 9, 9).values())
    table = c128.Batch(offsets_of([4, 3], target.device), 9)._table()
    arguments = (q, k, v, table, table, sink, True, 3, 0.2, target.backend)
    verdicts = torch.library.opcheck(torch.ops.c128.jagged_forward.default, arguments)
    assert set(verdicts.values()) == {"SUCCESS"}


Q, OFFSETS = torch.zeros(6, 4, 8), torch.tensor([0, 2, 6])


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (TypeError, {"v": Q.double()}, "v must have dtype torch.float32, got torch.float64"),
        (TypeError, {"causal": 1}, "causal must be a bool, got int"),
        (TypeError, {"k": nested_tensor_from_jagged(Q, OFFSETS)}, "k must be no NestedTensor"),
        (ValueError, {"window": 4}, "window must be None unless causal is set, got 4"),
        (ValueError, {"window": 0, "causal": True}, "window must be at least 1, got 0"),
        (ValueError, {"k": Q[:, :3], "v": Q[:, :3]}, "divides the 4 of q, got 3"),
        (ValueError, {"v": Q[:, :2]}, r"v must have shape \[6, 4, D_v\]"),
        (ValueError, {"window": (1, 2, 3)}, r"an int or \(left, right\), got 3 numbers"),
        (ValueError, {"window": (-2, 2)}, "each side of window must be at least -1, got -2"),
        (ValueError, {"k": Q[:5]}, r"k must have shape \[6, H_kv, 8\]"),
        (ValueError, {"sink": torch.zeros(3)}, r"sink must have shape \[4\]"),
        (ValueError, {"kv_offsets": OFFSETS[:2]}, "k must have the 2 sequences of q, got 1"),
        (ValueError, {"kv_offsets": OFFSETS, "offsets": None}, "kv_offsets must be None"),
        (ValueError, {"kv_offsets": OFFSETS * 2}, "must end within the batch's 6 rows"),
    ],
)
def test_bad_input_is_named(kind, change, message):
    with pytest.raises(kind, match=message):
        c128.jagged_attention(**{"q": Q, "k": Q, "v": Q, "offsets": OFFSETS} | change)
