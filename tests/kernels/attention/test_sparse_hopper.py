"""`sparse_attention` on the Hopper kernels, with a tail and without."""

from functools import partial

import pytest
import torch

from c128_inductor.kernels.attention.sparse import cuda
from tests.support import sparse
from tests.support.harness import assert_same_bits, deterministic, random_indices, run

LENGTHS, KV_LENGTHS, ROWS, KV_ROWS = [37, 0, 5, 300], [190, 4, 0, 260], 345, 460
BF16 = torch.bfloat16


@pytest.fixture(params=[512, 576])
def channels(request):
    return request.param


def case(device, channels, k=150, heads=64, dtype=BF16):
    inputs = sparse.inputs_for(ROWS, KV_ROWS, device, dtype, heads, channels)
    return random_indices(ROWS, k, device, most=270), inputs


def attend(indices):
    return partial(sparse.packed, LENGTHS, KV_LENGTHS, indices, value_dim=512)


@pytest.mark.parametrize(
    ("dtype", "width", "value_dim"),
    [*((BF16, *widths) for widths in cuda.WIDTHS), (torch.float16, 576, 512)],
    ids=str,
)
def test_every_head_size_matches_masked_dense_attention(fast_gpu, dtype, width, value_dim):
    sparse.check(LENGTHS, KV_LENGTHS, *case(fast_gpu, width, dtype=dtype), value_dim=value_dim)


@pytest.mark.parametrize(("heads", "k"), [(8, 7), (24, 49), (64, 1), (64, 81), (128, 256)])
def test_tiles_and_blocks_may_end_inside_a_token_or_a_list(fast_gpu, channels, heads, k):
    sparse.check(LENGTHS, KV_LENGTHS, *case(fast_gpu, channels, k, heads), value_dim=512)


def test_full_lists_of_int64_need_no_sink(fast_gpu, channels):
    inputs = sparse.inputs_for(ROWS, KV_ROWS, fast_gpu, BF16, 64, channels)
    del inputs["sink"]
    indices = torch.rand(ROWS, KV_ROWS, device=fast_gpu).argsort()[:, :384]
    sparse.check([ROWS], [KV_ROWS], indices, inputs, value_dim=512, scale=0.3)


@pytest.mark.parametrize(("k", "kv_rows"), [(0, 3), (2, 3), (2, 0)])
def test_a_token_that_sees_no_key_gives_zero_and_no_gradient(fast_gpu, channels, k, kv_rows):
    inputs = sparse.inputs_for(2, kv_rows, fast_gpu, BF16, 64, channels)
    del inputs["sink"]
    indices = torch.tensor([[-1, 3], [2**40, -7]], device=fast_gpu)[:, :k]
    results = run(partial(sparse.packed, [2], [kv_rows], indices, value_dim=512), inputs)
    assert (results.pop("lse") == -torch.inf).all()
    assert all((x == 0).all() for x in results.values())


def test_padding_and_keys_that_are_not_listed_may_hold_nan(fast_gpu, channels):
    indices, inputs = case(fast_gpu, channels, heads=24)
    indices[indices == 2] = -1
    with deterministic():
        expected = run(attend(indices), inputs)
        inputs["q"][sum(LENGTHS) :] = inputs["kv"][[2, 190, 196, 459]] = torch.nan
        assert_same_bits(run(attend(indices), inputs), expected)


def test_the_deterministic_backward_is_right_and_repeats_its_bits(fast_gpu, channels):
    indices, inputs = case(fast_gpu, channels)
    with deterministic():
        sparse.check(LENGTHS, KV_LENGTHS, indices, inputs, value_dim=512)
        assert_same_bits(run(attend(indices), inputs), run(attend(indices), inputs))


def test_the_backward_orders_lists_of_many_keys_and_keeps_its_blocks_in_step(fast_gpu, channels):
    inputs = sparse.inputs_for(ROWS, 40_000, fast_gpu, BF16, 24, channels)
    indices = random_indices(ROWS, 300, fast_gpu, most=36_000)
    sparse.check([ROWS - 40, 3, 30], [35_000, 0, 4_999], indices, inputs, value_dim=512)


def test_a_short_sequence_keeps_its_bits_beside_one_whose_lists_are_ordered(fast_gpu, channels):
    inputs = sparse.inputs_for(60, 20_300, fast_gpu, BF16, 64, channels)
    indices = random_indices(60, 150, fast_gpu, most=320)

    def results(lengths, kv_lengths):
        own = inputs | {"q": inputs["q"][: sum(lengths)], "kv": inputs["kv"][: sum(kv_lengths)]}
        lists = indices[: sum(lengths)]
        found = run(
            partial(sparse.packed, lengths, kv_lengths, lists, value_dim=512), own, torch.ones_like
        )
        return {name: found[name][:40] for name in ("out", "q")}

    assert_same_bits(results([40, 20], [300, 20_000]), results([40], [300]))


@pytest.mark.parametrize("rows", [1024, 1025, 1500])
def test_the_tiles_that_the_scheduler_defers_are_served_too(fast_gpu, channels, rows):
    inputs = sparse.inputs_for(rows, 200, fast_gpu, BF16, 64, channels)
    indices = torch.rand(rows, 200, device=fast_gpu).argsort()[:, :150]
    sparse.check([rows], [200], indices, inputs, value_dim=512)


def test_the_keys_may_be_part_of_a_wider_projection(fast_gpu, channels):
    indices, inputs = case(fast_gpu, channels)
    wider = torch.cat([inputs["kv"], inputs["kv"]], dim=1)
    apart = inputs | {"kv": wider[:, channels:]}
    assert_same_bits(attend(indices)(**apart), attend(indices)(**inputs))
