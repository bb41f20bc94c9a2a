"""`sparse_attention`, against masked dense attention on each sequence alone."""

from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged
from torch.utils.flop_counter import FlopCounterMode

import c128_inductor as c128
from c128_inductor._ops.attention import sparse_forward
from c128_inductor.kernels.attention.sparse import torch as backend
from tests.support import sparse
from tests.support.harness import (
    LargestTensor,
    assert_results_match,
    assert_same_bits,
    offsets_of,
    random_indices,
    run,
    small_layer,
)
from tests.support.packages import Function
from tests.support.targets import Target

LENGTHS, KV_LENGTHS, ROWS, KV_ROWS = [7, 0, 3, 12], [15, 4, 0, 20], 24, 41
FP32, FP64 = torch.float32, torch.float64


def case(dtype=FP64):
    return random_indices(ROWS, 9, "cpu"), sparse.inputs_for(ROWS, KV_ROWS, "cpu", dtype, 32)


@pytest.mark.parametrize("dtype", [FP64, FP32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"value_dim": 16, "scale": -0.3}], ids=str)
def test_it_matches_masked_dense_attention(dtype, options):
    sparse.check(LENGTHS, KV_LENGTHS, *case(dtype), **options)


def test_triton_serves_latent_attention_on_a_gpu(gpu):
    inputs = sparse.inputs_for(100, 310, gpu, torch.bfloat16, heads=64, channels=576)
    indices = random_indices(100, 160, gpu, most=200)
    with c128.use_backend("triton"):
        sparse.check([37, 0, 60], [190, 4, 110], indices, inputs, value_dim=512)


@pytest.mark.parametrize("k", [0, 2])
def test_a_token_that_sees_no_key_gives_zero_and_no_gradient(k):
    inputs = sparse.inputs_for(2, 3, "cpu", FP32)
    del inputs["sink"]
    indices = torch.tensor([[-1, 3], [2**40, -7]])[:, :k]
    results = run(partial(sparse.packed, [2], [3], indices), inputs)
    assert (results.pop("lse") == -torch.inf).all()
    assert all((x == 0).all() for x in results.values())


def test_padding_and_keys_that_are_not_listed_may_hold_nan():
    indices, inputs = case()
    attend = partial(sparse.packed, LENGTHS, KV_LENGTHS, indices.where(indices != 2, -1))
    expected = run(attend, inputs)
    inputs["q"][sum(LENGTHS) :] = inputs["kv"][[2, 15, 21, 40]] = torch.nan
    assert_same_bits(run(attend, inputs), expected)


@pytest.mark.parametrize("form", ["dense", "jagged", "op"])
def test_every_form_equals_the_packed_one(form):
    lengths, kv_lengths = ([5, 5], [9, 9]) if form == "dense" else ([3, 7], [14, 4])
    indices, inputs = random_indices(10, 6, "cpu", 10), sparse.inputs_for(10, 18, "cpu", FP64)
    offsets, kv_offsets = offsets_of(lengths, "cpu"), offsets_of(kv_lengths, "cpu")

    def attend(q, kv, sink):
        if form == "op":
            return torch.ops.c128.sparse_attention(q, kv, indices, offsets, kv_offsets, 8, sink)
        pairs = (q, offsets), (kv, kv_offsets), (indices, offsets)
        dense = form == "dense"
        given = [
            x.unflatten(0, (2, -1)) if dense else nested_tensor_from_jagged(x, o) for x, o in pairs
        ]
        results = c128.sparse_attention(*given, value_dim=8, sink=sink, return_lse=True)
        return tuple(x.flatten(0, 1) if dense else x.values() for x in results)

    packed = partial(sparse.packed, lengths, kv_lengths, indices, value_dim=8)
    assert_same_bits(run(attend, inputs), run(packed, inputs))


def test_the_keys_have_the_offsets_of_the_queries_by_default():
    indices, (q, kv, _) = case()[0], sparse.inputs_for(ROWS, ROWS, "cpu", FP64).values()
    out = c128.sparse_attention(q, kv, indices, offsets=offsets_of(LENGTHS, "cpu"))
    assert_same_bits(out, sparse.packed(LENGTHS, LENGTHS, indices, q, kv)[0])


def test_inductor_compiles_it_once_for_every_batch():
    compiled = torch.compile(c128.sparse_attention, fullgraph=True)
    for lengths, kv_lengths in (LENGTHS, KV_LENGTHS), ([2, 9, 1], [30, 5, 8]):
        inputs = sparse.inputs_for(sum(lengths), sum(kv_lengths), "cpu", FP32)
        indices = random_indices(sum(lengths), 9, "cpu")
        offsets, kv_offsets = offsets_of(lengths, "cpu"), offsets_of(kv_lengths, "cpu")

        def attend(q, kv, sink, indices=indices, offsets=offsets, kv_offsets=kv_offsets):
            for x in q, kv, indices, offsets, kv_offsets:
                torch._dynamo.mark_dynamic(x, 0)
            given = {"offsets": offsets, "kv_offsets": kv_offsets, "sink": sink}
            return compiled(q, kv, indices, **given, value_dim=16, return_lse=True)

        with torch.compiler.set_stance("default" if lengths is LENGTHS else "fail_on_recompile"):
            ours = run(attend, inputs)
        plain = partial(sparse.plain, lengths, kv_lengths, indices, value_dim=16)
        assert_results_match(ours, plain, inputs)


def test_an_exported_program_decomposes_and_takes_other_sizes():
    def model(q, kv, indices, offsets):
        return c128.sparse_attention(q, kv, indices, offsets=offsets, value_dim=16)

    def batch(lengths):
        q, kv, _ = sparse.inputs_for(*[sum(lengths)] * 2, "cpu", FP32).values()
        return q, kv, random_indices(len(q), 9, "cpu"), offsets_of(lengths, "cpu")

    shapes = (({0: Dim.DYNAMIC},) * 4,)
    program = torch.export.export(Function(model), batch(LENGTHS), dynamic_shapes=shapes)
    program = program.run_decompositions(c128.decompositions())
    assert "torch.ops.c128" not in str(program.graph)
    other = batch([30, 1, 4])
    torch.testing.assert_close(program.module()(*other), model(*other))


def test_opcheck_passes():
    indices, inputs = case(FP32)
    ops, tables = torch.ops.c128, []
    for lengths, rows in (LENGTHS, ROWS), (KV_LENGTHS, KV_ROWS):
        tables.append(ops.plan(offsets_of(lengths, "cpu"), None, rows, 128))

    def arguments(q, kv, sink):
        return q, kv, indices, *tables, sink, 16, 0.2

    out, lse = ops.sparse_forward(*arguments(**inputs))
    calls = {
        ops.sparse_forward: arguments(*[x.clone().requires_grad_() for x in inputs.values()]),
        ops.sparse_backward: (out.clone(), None, out, lse, *arguments(**inputs)),
    }
    for op, given in calls.items():
        assert set(torch.library.opcheck(op.default, given).values()) == {"SUCCESS"}


def test_flops_count_the_keys_that_are_seen():
    indices = torch.tensor([[0, 2, -1], [3, 1, -1]])
    with FlopCounterMode(display=False) as counter:
        attend = partial(sparse.packed, [2], [3], indices, value_dim=16)
        run(attend, sparse.inputs_for(2, 3, "cpu", FP32))
    assert counter.get_total_flops() == 2 * 3 * 3 * (4 * 24 + 3 * 16)  # 3 pairs, and 3 heads


def test_the_keys_of_all_tokens_are_never_gathered_at_once():
    q, kv, _ = sparse.inputs_for(2000, 2000, "cpu", FP32, heads=1, channels=32).values()
    table = torch.ops.c128.plan(offsets_of([2000], "cpu"), None, 2000, 128)
    tensors = {"q": q, "kv": kv, "table": table, "kv_table": table, "sink": None}
    indices = torch.arange(128).expand(2000, -1)
    inputs = sparse_forward.record(**tensors, indices=indices, value_dim=32, scale=1.0)
    with LargestTensor() as largest:
        backend.forward(inputs, out=torch.empty_like(q), lse=torch.empty(2000, 1))
    assert 0 < largest.elements < indices.numel() * 32 / 4


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"value_dim": 25}, ValueError, "value_dim must be at most the 24 channels of kv, got 25"),
        ({"value_dim": 0}, ValueError, "value_dim must be at least 1"),
        ({"value_dim": 8.0}, TypeError, "value_dim must be an int"),
        ({"kv": torch.zeros(2, 5, 16)}, ValueError, r"kv must have shape \[2, 5, 24\]"),
        ({"kv": torch.zeros(2, 5, 1, 24)}, ValueError, r"kv must have shape \[B, T, D\]"),
        ({"kv": torch.zeros(3, 5, 24)}, ValueError, "kv must have the 2 sequences of q, got 3"),
        ({"kv": torch.zeros(2, 5, 24).half()}, TypeError, "kv must have dtype torch.float32"),
        ({"indices": torch.zeros(2, 4, 1)}, TypeError, "indices must have dtype torch.int32"),
        ({"indices": torch.zeros(2, 5, 1).int()}, ValueError, "indices must have shape"),
        ({"sink": torch.zeros(4)}, ValueError, r"sink must have shape \[3\]"),
        ({"scale": torch.nan}, ValueError, "scale must be finite"),
        ({"kv_offsets": torch.tensor([0, 5])}, ValueError, "kv_offsets must be None unless"),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, message):
    good = {"q": torch.zeros(2, 4, 3, 24), "kv": torch.zeros(2, 5, 24)}
    with pytest.raises(error, match=message):
        c128.sparse_attention(**good | {"indices": torch.zeros(2, 4, 1).int()} | changes)


def test_a_batch_of_a_cache_is_refused():
    step = c128.Cache(small_layer(Target("cpu", "torch")), 1, 8).extend([0], [2])
    q, kv, _ = sparse.inputs_for(2, 2, "cpu", FP32).values()
    with pytest.raises(ValueError, match="sparse_attention takes no batch of a cache"):
        c128.sparse_attention(q, kv, torch.zeros(2, 1).int(), offsets=step)
