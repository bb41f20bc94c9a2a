"""The two levels of DeepSeek-V4.1's indexer, against a sort for each token."""

import pytest
import torch
from torch.export import Dim
from torch.nested import nested_tensor_from_jagged
from torch.utils.flop_counter import FlopCounterMode

import c128_inductor as c128
from tests.support.harness import assert_same_bits, offsets_of
from tests.support.indexer import RATIO, indexer_inputs, small_integers
from tests.support.packages import Function

LENGTHS, BLOCKS, K = [150, 0, 3, 61], 3, 5


def two_levels(index_q, index_keys, weights, offsets=None, block_size=4, **options):
    given = index_q, index_keys, weights
    options |= {"ratio": RATIO, "offsets": offsets, "block_size": block_size}
    blocks = c128.index_blocks(*given, BLOCKS, **options)
    return blocks, c128.index_topk(*given, K, candidates=blocks, **options)


def by_sorting(lengths, index_q, index_keys, weights, size=4):
    blocks, entries = (torch.full((len(index_q), n), -1, dtype=torch.int32) for n in (BLOCKS, K))
    row = first = 0
    for length in lengths:
        for position in range(length):
            keys = index_keys[first : first + (position + 1) // RATIO].double()
            scores = (weights[row].double() @ (index_q[row].double() @ keys.T).relu()).tolist()
            best = [max(scores[i : i + size]) for i in range(0, len(scores), size)]
            order = sorted(range(len(best)), key=lambda i: (i + 1 < len(best), -best[i]))[:BLOCKS]
            within = [i for i in range(len(scores)) if i // size in order]
            for result, picked in (
                (blocks, order),
                (entries, sorted(within, key=lambda i: -scores[i])[:K]),
            ):
                result[row, : len(picked)] = torch.tensor(sorted(picked))
            row += 1
        first += length // RATIO
    return blocks, entries


def batch_of(lengths, padding=2, dtype=torch.float32):
    inputs = indexer_inputs(sum(lengths) + padding, "cpu", dtype, draw=small_integers)
    return *inputs.values(), offsets_of(lengths, "cpu")


@pytest.mark.parametrize("size", [1, 3, 4, 100])
def test_the_best_blocks_hold_the_last_entry_and_bound_the_search(size):
    batch = batch_of(LENGTHS)
    batch[0][-2:] = batch[1][-2:] = torch.nan
    assert_same_bits(two_levels(*batch, size), by_sorting(LENGTHS, *batch[:3], size))


def test_every_backend_serves_both_levels(target):
    batch = batch_of([700, *LENGTHS], dtype=target.dtype)
    results = two_levels(*[x.to(target.device) for x in batch], 8)
    assert_same_bits([x.cpu() for x in results], by_sorting([700, *LENGTHS], *batch[:3], 8))


def test_every_form_and_the_ops_equal_the_packed_functions():
    q, keys, weights, offsets = batch = batch_of([80, 80], padding=0)
    expected, keys = two_levels(*batch), keys[:40]
    dense = two_levels(*[x.unflatten(0, (2, -1)) for x in (q, keys, weights)])
    assert_same_bits([x.flatten(0, 1) for x in dense], expected)
    pairs = (q, offsets), (keys, offsets // RATIO), (weights, offsets)
    jagged = two_levels(*[nested_tensor_from_jagged(*pair) for pair in pairs])
    assert_same_bits([x.values() for x in jagged], expected)
    blocks = torch.ops.c128.index_blocks(q, keys, weights, BLOCKS, RATIO, 4, offsets)
    entries = torch.ops.c128.index_topk(q, keys, weights, K, RATIO, offsets, False, blocks, 4)
    assert_same_bits((blocks, entries), expected)


def test_fp8_rounds_both_levels_first():
    q, keys, weights = indexer_inputs(200, "cpu", torch.float32).values()
    rounded, offsets = [c128.fake_quantize(x, "fp8", 64) for x in (q, keys)], torch.tensor([0, 200])
    expected = two_levels(*rounded, weights, offsets)
    assert_same_bits(two_levels(q, keys, weights, offsets, fp8=True), expected)


def test_no_candidates_give_no_entries(target):
    *given, offsets = (x.to(target.device) for x in batch_of([60], dtype=target.dtype))
    for blocks in torch.full((62, 2), -1), torch.zeros(62, 0).int(), torch.full((62, 1), 2**62):
        candidates = blocks.to(target.device)
        entries = c128.index_topk(*given, K, ratio=RATIO, offsets=offsets, candidates=candidates)
        assert (entries == -1).all()


def test_the_search_counts_only_the_candidates_flops():
    *given, offsets = batch_of([400], padding=0)
    with FlopCounterMode(display=False) as counter:
        c128.index_topk(
            *given, K, ratio=RATIO, offsets=offsets, candidates=torch.zeros(400, 1).int()
        )
    pairs = sum(min((position + 1) // RATIO, 8) for position in range(400))
    assert counter.get_total_flops() == 2 * pairs * 8 * 64


@pytest.mark.slow
def test_both_levels_compile_and_decompose():
    shapes = (({0: Dim.DYNAMIC},) * 4,)
    program = torch.export.export(Function(two_levels), batch_of(LENGTHS), dynamic_shapes=shapes)
    program = program.run_decompositions(c128.decompositions())
    assert "torch.ops.c128" not in str(program.graph)
    batch = batch_of([7, 90, 33])
    for function in program.module(), torch.compile(two_levels, fullgraph=True):
        assert_same_bits(function(*batch), two_levels(*batch))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"candidates": torch.tensor([[1, 0]] * 6)}, ValueError, "candidates must ascend"),
        ({"candidates": torch.tensor([[0, 0]] * 6)}, ValueError, "candidates must ascend"),
        ({"candidates": torch.tensor([[-1, 0]] * 6)}, ValueError, "candidates must ascend"),
        ({"candidates": torch.zeros(6, 1)}, TypeError, "candidates must have dtype"),
        ({"candidates": torch.zeros(5, 1).int()}, ValueError, "candidates must have shape"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
    ],
)
def test_bad_candidates_are_refused(options, error, message):
    *given, offsets = batch_of([4])
    with pytest.raises(error, match=message):
        c128.index_topk(*given, K, ratio=RATIO, offsets=offsets, **options)
