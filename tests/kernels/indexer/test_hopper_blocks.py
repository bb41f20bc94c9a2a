"""Hopper picks blocks and searches within them as the `torch` backend does."""

from functools import partial

import pytest
import torch

from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.indexer.shared import key_pages
from c128_inductor.kernels.indexer.topk import cuda as hopper
from tests.support.harness import assert_same_bits, offsets_of
from tests.support.indexer import RATIO, indexer_inputs, small_integers

BF16 = torch.bfloat16
topk = torch.ops.c128.topk


def selected(given, k, **options):
    """Hopper's result, once it is found equal to that of `torch`."""
    ours, right = (topk(*given, k, backend, **options) for backend in ("cuda", "torch"))
    assert_same_bits(ours, right)
    return ours


def scaled_rows(x):
    """FP8 then gives the rows different scales, and still holds them exactly."""
    return x * 2 ** torch.randint_like(x[..., :1], 3)


@pytest.mark.parametrize(
    ("dtype", "heads", "channels", "fp8"),
    [
        (BF16, 64, 128, False),
        (BF16, 19, 128, False),
        (torch.float16, 64, 64, False),
        (BF16, 64, 128, True),
        (BF16, 19, 128, True),
    ],
    ids=str,
)
@pytest.mark.parametrize("scratch", [hopper.SCRATCH_RANKS, 1 << 19])
def test_both_levels_run_in_any_number_of_passes(
    fast_gpu, monkeypatch, dtype, heads, channels, fp8, scratch
):
    monkeypatch.setattr(hopper, "SCRATCH_RANKS", scratch)
    inputs = indexer_inputs(7600, fast_gpu, dtype, heads, channels, small_integers)
    q, keys, weights = map(scaled_rows, inputs.values())
    keys[3], keys[70, 0], keys[-2:], q[4000], q[-2:] = torch.nan, torch.inf, torch.nan, 0, torch.nan
    table = torch.ops.c128.plan(offsets_of([1301, 0, 2, 6290], fast_gpu), None, len(q), RATIO)
    given = q, keys, weights, table, None, RATIO
    for size, blocks, k in (8, 150, 100), (3, 20, 1), (100, 2, 512):
        candidates = selected(given, blocks, fp8=fp8, block_size=size)
        selected(given, k, fp8=fp8, block_size=size, candidates=candidates)


@pytest.mark.parametrize("keys", ["bf16", "rounded when read", "FP8 pages"])
def test_long_contexts_are_searched_in_pages(fast_gpu, keys):
    q, _, weights = indexer_inputs(5, fast_gpu, BF16, 32, 128, small_integers).values()
    pool = scaled_rows(small_integers((900, PAGE_ROWS, 128)).to(q))
    if keys == "FP8 pages":
        rows, pool = pool.flatten(0, 1), q.new_empty(900, key_pages.page_bytes(128)).byte()
        key_pages.write(pool, torch.arange(len(rows), device=fast_gpu), rows)
    pages = torch.randperm(900, device=fast_gpu, dtype=torch.int32)
    sequences = [[0, 1, 50_000, 0, 0], [1, 3, 5_000, 0, 800 * PAGE_ROWS + 37]]
    given = q, pool, weights, pages.new_tensor(sequences), pages, 1
    options = {"fp8": keys != "bf16", "longest": 16, "block_size": 8}
    candidates = selected(given, 2048, **options)
    for k in 512, 2048:
        selected(given, k, candidates=candidates, **options)
    selected(given, 2048, fp8=options["fp8"])


def test_candidates_that_are_not_a_selection_spoil_only_their_own_token(fast_gpu):
    q, keys, weights = indexer_inputs(2000, fast_gpu, BF16, 32, 128, small_integers).values()
    table = torch.ops.c128.plan(offsets_of([2000], fast_gpu), None, len(q), RATIO)
    select = partial(topk, q, keys, weights, table, None, RATIO, backend="cuda", block_size=8)
    candidates = select(20)
    expected = select(30, candidates=candidates)
    wild = candidates.new_tensor([-(2**31), -1, 0, 0, 5, 62, 63, 2**28, 2**29, 2**31 - 1])
    candidates[::2] = wild[torch.randint_like(candidates[::2], len(wild))]
    assert_same_bits(select(30, candidates=candidates)[1::2], expected[1::2])


def test_the_scratch_for_candidates_does_not_grow_with_the_context():
    def scratch(entries):
        q, keys = torch.empty(10_000, 32, 128, device="meta"), torch.empty(entries, 0)
        unused = dict.fromkeys(["weights", "table", "pages"])
        options = {"ratio": 1, "k": 512, "block_size": 8, "candidates": q.new_empty(len(q), 2048)}
        return hopper._scratch(hopper.Inputs(q=q, keys=keys, **unused, **options))["ranks"].shape

    assert scratch(2**15) == scratch(2**22)
