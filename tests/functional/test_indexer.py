"""`index_topk` and `indexer_loss`."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.indexer.shared.cuda import declines_query
from c128_inductor.kernels.indexer.topk import cuda as hopper
from c128_inductor.kernels.indexer.topk import torch as torch_backend
from c128_inductor.kernels.indexer.topk.inputs import Inputs
from tests.support import reference
from tests.support.harness import (
    LargestTensor,
    assert_matches,
    assert_same_bits,
    deterministic,
    offsets_of,
    random_indices,
    run,
)
from tests.support.indexer import (
    RATIO,
    attention_results,
    indexer_inputs,
    loss,
    plain_loss,
    small_integers,
)

HOPPER_SIZES = [(torch.bfloat16, 64, 128), (torch.float16, 64, 64), (torch.bfloat16, 19, 128)]


@given(lengths=st.lists(st.integers(0, 90), max_size=4), k=st.sampled_from([1, 5, 40]))
def test_the_best_entries_come_in_order_and_a_tie_goes_to_the_lower(target, lengths, k):
    device, rows = target.device, sum(lengths) + 2
    inputs = indexer_inputs(rows, device, target.dtype, draw=small_integers)
    wide = {name: x.double() for name, x in inputs.items()}
    inputs["index_q"][-2:] = inputs["index_keys"][-2:] = torch.nan
    ours = c128.index_topk(**inputs, k=k, ratio=RATIO, offsets=offsets_of(lengths, device))
    assert_same_bits(ours, reference.index_topk(lengths, **wide, k=k, ratio=RATIO))


def test_a_score_of_nan_ranks_last(target):
    inputs = indexer_inputs(12, target.device, target.dtype)
    inputs["index_keys"][1] = torch.nan
    offsets = offsets_of([12], target.device)
    indices = c128.index_topk(**inputs, k=2, ratio=RATIO, offsets=offsets)
    assert indices[[3, 7, 11]].tolist() == [[0, -1], [0, 1], [0, 2]]


def test_the_selection_makes_no_temporary_that_grows_faster_than_the_tokens():
    rows = 8192
    inputs = indexer_inputs(rows, "cpu", torch.float32, heads=2, channels=4)
    table = c128.Batch(offsets_of([rows], "cpu"), rows)._table(RATIO)
    indices = torch.empty(rows, 8, dtype=torch.int32)
    q, keys, weights = inputs.values()
    record = Inputs(q=q, keys=keys, weights=weights, table=table, pages=None, ratio=RATIO, k=8)
    with LargestTensor() as largest:
        torch_backend.forward(record, indices=indices)
    assert 0 < largest.elements < rows * (rows // RATIO) / 8


@pytest.mark.parametrize("lengths", [[37, 0, 3, 60], [2]])
def test_the_loss_and_its_gradients_match_the_formula(target, lengths):
    device, dtype, rows = target.device, target.dtype, sum(lengths) + 3
    constants = attention_results(lengths, rows, random_indices(rows, 6, device), dtype)
    inputs = indexer_inputs(rows, device, dtype)
    inputs["weights"] /= 16
    ours = partial(loss, offsets_of(lengths, device), **constants)
    assert_matches(ours, partial(plain_loss, lengths, constants), inputs)


@pytest.mark.parametrize(("heads", "index_heads"), [(64, 32), (128, 64)])
def test_the_loss_takes_the_shapes_of_latent_attention(target, heads, index_heads):
    device, dtype = target.device, torch.bfloat16
    lengths, k = ([9, 30], 6) if device == "cpu" else ([9, 1100], 2048)
    rows = sum(lengths) + 2
    indices = random_indices(rows, k, device, most=k + 1)
    constants = attention_results(lengths, rows, indices, dtype, heads=heads, channels=576)
    inputs = indexer_inputs(rows, device, dtype, index_heads, 128)
    inputs["weights"] /= (index_heads * 128) ** 0.5
    ours = partial(loss, offsets_of(lengths, device), **constants)
    assert_matches(ours, partial(plain_loss, lengths, constants), inputs)


def test_the_loss_passes_gradcheck_and_trains_the_indexer_alone(device):
    indices = random_indices(18, 3, device, most=4)
    constants = attention_results([17], 18, indices, torch.float64, heads=2, channels=4, pairs=1)
    inputs = indexer_inputs(18, device, torch.float64, heads=2, channels=2)
    with c128.use_backend("torch"):
        function = partial(loss, offsets_of([17], device), **constants)
        for name in "q", "entries", "lse":
            constants[name].requires_grad_()
        assert not function(**inputs).requires_grad
        assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs.values()])


def test_padding_of_nan_reaches_neither_the_loss_nor_a_gradient(target):
    device, dtype = target.device, target.dtype
    constants = attention_results([20], 24, random_indices(24, 4, device, most=5), dtype)
    inputs = indexer_inputs(24, device, dtype)
    for x in inputs["index_q"], inputs["weights"], constants["q"], constants["lse"]:
        x[20:] = torch.nan
    inputs["index_keys"][5:] = constants["entries"][5:] = torch.nan
    results = run(partial(loss, offsets_of([20], device), **constants), inputs)
    for name, result in results.items():
        assert result.isfinite().all(), name
        assert result.any(), name
        assert not result[5 if name == "index_keys" else 20 :].any(), name


@pytest.mark.parametrize("form", ["jagged", "dense"])
def test_the_ops_take_every_form(target, form):
    device, dtype = target.device, target.dtype
    offsets, inputs = offsets_of([22, 22], device), indexer_inputs(44, device, dtype)
    indices = c128.index_topk(**inputs, k=3, ratio=RATIO, offsets=offsets)
    constants = attention_results([22, 22], 44, indices, dtype)

    def wrap(name, x):
        cuts = offsets_of([5, 5] if name in ("index_keys", "entries") else [22, 22], device)
        x = x[: cuts[-1]]
        return nested_tensor_from_jagged(x, cuts) if form == "jagged" else x.unflatten(0, (2, -1))

    def rows(x):
        return x.values() if form == "jagged" else x.flatten(0, 1)

    wrapped, given = ({n: wrap(n, x) for n, x in group.items()} for group in (inputs, constants))
    assert_same_bits(rows(torch.ops.c128.index_topk(**wrapped, k=3, ratio=RATIO)), indices)
    ours = torch.ops.c128.indexer_loss(**wrapped, **given, ratio=RATIO, q_norm_eps=1e-6)
    assert_same_bits(rows(ours), loss(offsets, **inputs, **constants))


@pytest.mark.parametrize(
    "name", ["index_topk", "indexer_loss", "topk", "scores_forward", "scores_backward", "target"]
)
def test_opcheck_passes(target, name):
    device, dtype, backend = target.device, target.dtype, target.backend
    offsets, indices = offsets_of([21, 3], device), random_indices(26, 4, device)
    table = torch.ops.c128.plan(offsets, None, 26, RATIO)
    fixed = indexer_inputs(26, device, dtype).values()
    leaves = [x.detach().requires_grad_() for x in fixed]
    _, q, entries, lse, cos, sin = attention_results([21, 3], 26, indices, dtype).values()
    arguments = {
        "index_topk": (*leaves, 4, RATIO, offsets),
        "indexer_loss": (*leaves, indices, q, entries, lse, RATIO, offsets, None, 1e-6, cos, sin),
        "topk": (*fixed, table, None, RATIO, 4, backend),
        "scores_forward": (*leaves, indices, table, RATIO, backend),
        "scores_backward": (lse[:, :4], *fixed, indices, table, RATIO, backend),
        "target": (q, entries, lse, indices, table, cos, sin, RATIO, 0.1, 1e-6, backend),
    }
    verdicts = torch.library.opcheck(getattr(torch.ops.c128, name).default, arguments[name])
    assert set(verdicts.values()) == {"SUCCESS"}


def assert_selects_as_defined(q, keys, weights, table, pages, k):
    select = partial(torch.ops.c128.topk, q, keys, weights, table, pages, RATIO, k)
    assert_same_bits(select("cuda"), select("torch"))


@pytest.mark.parametrize(("dtype", "heads", "channels"), HOPPER_SIZES)
@pytest.mark.parametrize("scratch", [hopper.SCRATCH_RANKS, 1 << 18])
def test_hopper_selects_in_any_number_of_passes(
    fast_gpu, monkeypatch, dtype, heads, channels, scratch
):
    monkeypatch.setattr(hopper, "SCRATCH_RANKS", scratch)
    q, keys, weights = indexer_inputs(
        5600, fast_gpu, dtype, heads, channels, small_integers
    ).values()
    keys[3], keys[70, 0], q[4000] = torch.nan, torch.inf, 0
    table = torch.ops.c128.plan(offsets_of([1301, 0, 2, 4290], fast_gpu), None, len(q), RATIO)
    for k in 1, 100, 512:
        assert_selects_as_defined(q, keys, weights, table, None, k)


@pytest.mark.parametrize(("dtype", "heads", "channels"), HOPPER_SIZES)
def test_hopper_selects_for_many_tokens_with_short_rows(fast_gpu, dtype, heads, channels):
    q, keys, weights = indexer_inputs(
        9000, fast_gpu, dtype, heads, channels, small_integers
    ).values()
    keys[3], keys[70, 0], q[4000] = torch.nan, torch.inf, 0
    offsets = offsets_of([1301, 0, 2, 5290, 2347], fast_gpu)
    table = torch.ops.c128.plan(offsets, None, len(q), RATIO)
    for k in 1, 100, 512:
        assert_selects_as_defined(q, keys, weights, table, None, k)


@pytest.mark.parametrize("first_entry", [0, 37])
def test_hopper_selects_from_many_pages_for_few_tokens(fast_gpu, first_entry):
    q, _, weights = indexer_inputs(5, fast_gpu, torch.bfloat16, 64, 128, small_integers).values()
    pool = small_integers((400, PAGE_ROWS, 128)).to(q)
    pages = torch.randperm(400, device=fast_gpu, dtype=torch.int32)
    rows = [[0, 1, 80_000, 0, first_entry], [1, 3, 9_000, 0, 320 * PAGE_ROWS + first_entry]]
    table = torch.tensor(rows, device=fast_gpu, dtype=torch.int32)
    assert_selects_as_defined(q, pool, weights, table, pages, 512)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("heads", [19, 64])
@pytest.mark.parametrize("sequences", [3, 20])
def test_hopper_selects_the_same_for_one_token_of_each_sequence(fast_gpu, sequences, heads, fp8):
    q, _, weights = indexer_inputs(2 * sequences, fast_gpu, torch.bfloat16, heads, 128).values()
    pool = torch.randn(400, PAGE_ROWS, 128).to(q)
    pages = torch.randint(400, [200 * sequences], device=fast_gpu, dtype=torch.int32)

    def select(q, weights, length):
        rows = [[i * length, length, 51_000 >> i, 0, i * 200 * PAGE_ROWS] for i in range(sequences)]
        table = torch.tensor(rows, device=fast_gpu, dtype=torch.int32)
        return torch.ops.c128.topk(q, pool, weights, table, pages, RATIO, 512, "cuda", fp8)

    assert_same_bits(select(q[::2].contiguous(), weights[::2], 1), select(q, weights, 2)[::2])


@pytest.mark.parametrize("fp8", [False, True])
def test_hopper_selects_the_same_when_short_sequences_share_its_scratch(fast_gpu, fp8):
    q, _, weights = indexer_inputs(25, fast_gpu, torch.bfloat16, 64, 128).values()
    pool = torch.randn(400, PAGE_ROWS, 128).to(q)
    pages = torch.randperm(400, device=fast_gpu, dtype=torch.int32)
    rows = [
        [0, 1, 81_919, 0, 0],
        [1, 16, 9_000, 0, 320],
        [17, 0, 0, 0, 360],
        [17, 5, 9_990, 0, 360],
    ]
    table = torch.tensor([*rows, [22, 0, 0, 0, 400]], device=fast_gpu, dtype=torch.int32)
    table[:, 4] *= PAGE_ROWS
    select = partial(torch.ops.c128.topk, q, pool, weights, table, pages, RATIO, 512, "cuda", fp8)
    assert_same_bits(select(16), select())


@pytest.mark.parametrize(("dtype", "heads", "channels"), HOPPER_SIZES)
def test_hopper_gives_the_loss_of_long_lists_and_repeats_its_bits(fast_gpu, dtype, heads, channels):
    lengths, rows = [900, 0, 3, 300], 1210
    indices = random_indices(rows, 200, fast_gpu, most=230)
    sizes = {"heads": heads + 8, "channels": 4 * channels}
    constants = attention_results(lengths, rows, indices, dtype, **sizes)
    inputs = indexer_inputs(rows, fast_gpu, dtype, heads, channels)
    inputs["weights"] /= (heads * channels) ** 0.5
    ours = partial(loss, offsets_of(lengths, fast_gpu), **constants)
    assert_matches(ours, partial(plain_loss, lengths, constants), inputs)
    with deterministic():
        assert_matches(ours, partial(plain_loss, lengths, constants), inputs)
        assert_same_bits(run(ours, inputs), run(ours, inputs))


@pytest.mark.parametrize(("heads", "channels"), [(65, 64), (8, 32)])
def test_hopper_declines_other_sizes_with_a_reason(heads, channels):
    q = torch.zeros(4, heads, channels, dtype=torch.bfloat16)
    assert declines_query(q).endswith(f"not {heads} of {channels}")


def test_bad_arguments_are_named():
    inputs = indexer_inputs(20, "cpu", torch.float32)
    select = partial(c128.index_topk, **inputs, k=2, ratio=RATIO, offsets=offsets_of([20], "cpu"))
    with pytest.raises(ValueError, match="k must be at least 1, got 0"):
        select(k=0)
    with pytest.raises(ValueError, match=r"weights must have shape \[20, 8\].*got \[20, 7\]"):
        select(weights=inputs["weights"][:, :7])
    with pytest.raises(ValueError, match=r"index_keys must have shape \[E, 64\]"):
        select(index_keys=inputs["index_keys"][:, :8])
    with pytest.raises(ValueError, match="index_keys has 4 rows, too few for this batch"):
        select(index_keys=inputs["index_keys"][:4])
