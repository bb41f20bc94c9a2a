"""The indexer's Triton kernels, interpreted and compiled."""

import contextlib
from functools import partial

import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.common import formulas
from c128_inductor.kernels.indexer.topk import triton as selection
from c128_inductor.kernels.runtime.backends import BackendDeclinedError
from tests.support import reference
from tests.support.accuracy import assert_accurate
from tests.support.harness import (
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
from tests.support.targets import GPUS
from tests.support.triton_harness import ARCHITECTURES, compiled_for, interpreted

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ops = torch.ops.c128


def table_of(*sequences):
    """From a `(query_row, length, position, entry_row)` of each sequence."""
    return torch.tensor([[q, n, p, q, e] for q, n, p, e in sequences], dtype=torch.int32)


def assert_selects_as_torch(q, keys, weights, table, pages, k, **blocks):
    ours, right = (
        ops.topk(q, keys, weights, table, pages, RATIO, k, x, **blocks) for x in ("triton", "torch")
    )
    assert_same_bits(ours, right)
    return ours


@pytest.mark.parametrize(
    ("block_size", "paged"), [(4, False), pytest.param(1, True, marks=pytest.mark.slow), (16, True)]
)
def test_blocks_are_picked_and_searched_in_passes(interpreter, monkeypatch, block_size, paged):
    monkeypatch.setattr(selection, "SCRATCH_RANKS", 200)
    q, _, weights = indexer_inputs(14, "cpu", FP32, 3, 20, small_integers).values()
    keys, pages = small_integers((3, 64, 20)).float(), torch.tensor([2, 0, 1], dtype=torch.int32)
    given = (q, keys, weights) if paged else (q, keys.flatten(0, 1), weights)
    given += table_of((0, 4, 1, 0), (4, 4, 10, 3), (8, 5, 395, 64)), pages if paged else None
    candidates = assert_selects_as_torch(*given, 3, block_size=block_size)
    assert_selects_as_torch(*given, 2, block_size=block_size, candidates=candidates)
    assert_selects_as_torch(*given, 4, block_size=5, candidates=candidates.long())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_86", "sm_90"])
def test_the_two_levels_of_v41_fit_a_card_and_do_not_spill(architecture):
    q, keys, weights = indexer_inputs(9, "cpu", BF16, 32, 128).values()
    given = q, keys, weights, table_of((0, 9, 0, 0)), None, 1
    with compiled_for(architecture) as launches:
        candidates = ops.topk(*given, 2048, "triton", block_size=8)
        ops.topk(*given, 512, "triton", block_size=8, candidates=candidates)
    assert [x.name for x in launches] == ["_rank", "_select", "_rank_candidates", "_select"]
    assert not any(x.spilled for x in launches)


@pytest.mark.parametrize(
    ("dtype", "heads", "channels", "lengths", "k"),
    [(BF16, 16, 32, [9, 0, 39], 5), (FP32, 3, 20, [14], 1), (FP16, 3, 20, [0], 2)],
    ids=str,
)
def test_the_best_entries_come_in_order_and_a_tie_goes_to_the_lower(
    interpreter, dtype, heads, channels, lengths, k
):
    inputs = indexer_inputs(sum(lengths) + 2, "cpu", dtype, heads, channels, small_integers)
    wide = {name: x.double() for name, x in inputs.items()}
    inputs["index_q"][-2:] = inputs["index_keys"][-2:] = torch.nan
    ours = c128.index_topk(**inputs, k=k, ratio=RATIO, offsets=offsets_of(lengths, "cpu"))
    assert_same_bits(ours, reference.index_topk(lengths, **wide, k=k, ratio=RATIO))


@pytest.mark.parametrize(("k", "draw"), [(70, torch.randn), (2100, small_integers)])
def test_long_contexts_are_selected_from_pages_of_another_dtype(k, draw):
    q, weights = small_integers([4, 2, 16]).bfloat16(), draw([4, 2]).bfloat16()
    pool, pages = small_integers([50, 64, 16]).half(), torch.randperm(50)[:42].int()
    table = table_of((0, 2, 4 * 2300 - 2, 0), (2, 1, 4 * 300, 37 * 64))
    with interpreted(GPUS["sm_86"]._replace(multiprocessors=1)):
        assert_selects_as_torch(q, pool, weights, table, pages, k)


def test_passes_may_cut_tiles_and_sequences(interpreter, monkeypatch):
    monkeypatch.setattr(selection, "SCRATCH_RANKS", 7 * 25)
    monkeypatch.setattr(selection, "_TOKENS", 4)
    q, keys, weights = (small_integers(x).half() for x in ([24, 2, 16], [25, 16], [24, 2]))
    table = table_of((3, 9, 20, 0), (12, 0, 0, 7), (13, 10, 50, 8))
    assert_selects_as_torch(q, keys, weights, table, None, 6)


@pytest.mark.parametrize("weight", [1.0, -1.0])
def test_scores_of_nan_infinity_and_zero_rank_as_in_torch(interpreter, weight):
    keys = torch.tensor([torch.nan, -1, torch.inf, 1e-30, 0, torch.nan, 2, torch.inf])[:, None]
    q, weights = torch.ones(1, 1, 1), torch.full([1, 1], weight)
    for k in range(1, 8):
        assert_selects_as_torch(q, keys, weights, table_of((0, 1, 31, 0)), None, k)


@pytest.mark.parametrize(
    ("dtype", "heads", "channels", "mode"),
    [(BF16, 16, 32, contextlib.nullcontext), (FP32, 3, 20, deterministic)],
)
def test_the_loss_and_its_gradients_match_the_formula(interpreter, dtype, heads, channels, mode):
    lengths, rows = [3, 0, 60], 65
    constants = attention_results(lengths, rows, random_indices(rows, 8, "cpu", most=15), dtype)
    inputs = indexer_inputs(rows, "cpu", dtype, heads, channels)
    inputs["weights"] /= 16
    ours = partial(loss, offsets_of(lengths, "cpu"), **constants)
    with mode():
        assert_matches(ours, partial(plain_loss, lengths, constants), inputs)


LONG_LISTS = table_of((1, 2, 600, 0), (3, 1, 90, 151))  # in 5 rows, and 175 rows of entries


def with_nan_padding(per_token, per_entry):
    for x in per_token:
        x[0] = x[4] = torch.nan
    per_entry[150] = per_entry[173:] = torch.nan
    return random_indices(5, 140, "cpu", most=160).long()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, deterministic])
def test_long_lists_are_scored_among_padding_of_nan(interpreter, monkeypatch, mode):
    monkeypatch.setattr(formulas, "_CPU_BLOCK_ELEMENTS", 2 * 140 * 24)
    inputs = {
        "q": torch.randn(5, 5, 24),
        "keys": torch.randn(175, 24),
        "weights": torch.randn(5, 5),
    }
    indices = with_nan_padding([inputs["q"], inputs["weights"]], inputs["keys"])

    def results(backend, dtype):
        def scores(q, keys, weights):
            ours = ops.scores_forward(q, keys, weights, indices, LONG_LISTS, RATIO, backend)
            return ours.where(ours != -torch.inf, 7)

        return run(scores, {name: x.to(dtype) for name, x in inputs.items()})

    with mode():
        ours = results("triton", FP32)
    torch.testing.assert_close(ours, results("torch", torch.float64), check_dtype=False)


@pytest.mark.parametrize(
    ("heads", "channels", "pairs", "eps"), [(70, 75, 20, 1e-6), (1, 8, 4, None), (3, 40, 0, 0.1)]
)
def test_the_target_takes_any_sizes_among_padding_of_nan(interpreter, heads, channels, pairs, eps):
    q, entries = torch.randn(5, heads, channels), torch.randn(175, channels)
    lse, angles = torch.randn(5, heads), torch.rand(5, pairs) * 6
    indices = with_nan_padding([q, lse, angles], entries)
    lse[2, 0] = torch.inf  # from a sink
    rope = (angles.cos(), angles.sin()) if pairs else (None, None)

    def target(backend, dtype):
        tensors = q.to(dtype), entries.to(dtype), lse, indices, LONG_LISTS, *rope
        return {"weights": ops.target(*tensors, RATIO, 0.1, eps, backend).exp()}

    assert_accurate(target("triton", FP32), target("torch", FP32), target("torch", torch.float64))


def test_too_few_keys_trip_an_assertion(interpreter):
    inputs = indexer_inputs(20, "cpu", FP32)
    inputs["index_keys"] = inputs["index_keys"][:4].clone()
    with pytest.raises(AssertionError, match="too few rows"):
        c128.index_topk(**inputs, k=2, ratio=RATIO, offsets=offsets_of([20], "cpu"))


def test_a_query_too_large_for_shared_memory_is_declined(interpreter):
    inputs = indexer_inputs(4, "cpu", FP32, heads=65, channels=128)
    with pytest.raises(BackendDeclinedError, match=r"topk: .* not 65 heads of 128"):
        c128.index_topk(**inputs, k=2, ratio=RATIO, offsets=offsets_of([4], "cpu"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(
    ("dtype", "heads", "channels"),
    [
        (BF16, 64, 128),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(FP32, 64, 128), (FP32, 32, 256), (FP16, 64, 256), (BF16, 512, 20)]
        ),
    ],
    ids=str,
)
def test_each_kernel_compiles_once_for_all_batches(architecture, dtype, heads, channels):
    with compiled_for(architecture) as launches:
        for lengths in [1], [16] * 16, [30, 3]:
            rows, offsets = sum(lengths), offsets_of(lengths, "cpu")
            inputs, indices = (
                indexer_inputs(rows, "cpu", dtype, heads, channels),
                torch.zeros(rows, 2),
            )
            constants = attention_results(
                lengths, rows, indices.int(), dtype, heads=64, channels=512
            )
            c128.index_topk(**inputs, k=512, ratio=RATIO, offsets=offsets)
            run(partial(loss, offsets, **constants), inputs)
    kernels = {launch.key: launch for launch in launches}.values()
    names = sorted(kernel.name for kernel in kernels)
    assert names == ["_backward", "_forward", "_plan", "_rank", "_select", "_target"]
    assert not any("tf32" in kernel.ptx for kernel in kernels)
    on_tensor_cores = {
        kernel.name for kernel in kernels if "mma" in kernel.ptx.replace("comma", "")
    }
    assert on_tensor_cores == (set() if dtype == FP32 else set(names) - {"_plan", "_select"})
