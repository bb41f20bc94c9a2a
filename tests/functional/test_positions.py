"""`positions`, `entry_offsets` and `apply_rope`."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from tests.support import reference
from tests.support.harness import assert_matches, assert_same_bits, offsets_of, pick, random_inputs


@given(
    lengths=st.lists(st.integers(0, 300), max_size=40),
    ratio=st.sampled_from([1, 4, 128]),
    padding=st.integers(0, 9),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_positions_and_entry_offsets_count_within_each_sequence(
    target, lengths, ratio, padding, dtype
):
    offsets, rows = offsets_of(lengths, target.device, dtype), sum(lengths) + padding
    counted = [position for length in lengths for position in range(length)] + [0] * padding
    starts = offsets_of([length // ratio for length in lengths], target.device, dtype)
    for batch in offsets, c128.Batch(offsets, rows):
        assert_same_bits(c128.positions(batch, rows), offsets.new_tensor(counted))
        assert_same_bits(c128.entry_offsets(batch, ratio), starts)


def test_a_hundred_thousand_sequences_are_planned(target):
    lengths = torch.randint(0, 9, (100_000,), device=target.device)
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    assert_same_bits(c128.entry_offsets(offsets, 4).diff(), lengths // 4)


def test_a_nested_tensor_stands_for_its_offsets_and_holes(target):
    starts, lengths = (torch.tensor(x, device=target.device) for x in ([1, 0], [3, 4]))
    padded = torch.zeros(2, 5, 1, device=target.device)
    x = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    assert [row.tolist() for row in c128.positions(x).unbind()] == [[0, 1, 2], [0, 1, 2, 3]]
    assert c128.entry_offsets(x, 2).tolist() == [0, 1, 3]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_apply_rope_turns_the_last_channels_in_adjacent_pairs(device, dtype, sign):
    def ours(q, cos, sin):
        return c128.apply_rope(q, cos[:, None], sin[:, None], inverse=sign < 0)

    def plain(q, cos, sin):
        return reference.rope(q, cos[:, None], sign * sin[:, None])

    assert_matches(ours, plain, pick(random_inputs(20, device, dtype), "q", "cos", "sin"))


def test_apply_rope_takes_jagged_and_dense_batches(device):
    x, cos, sin = pick(random_inputs(20, device, torch.float32), "kv", "cos", "sin").values()
    expected = c128.apply_rope(x, cos, sin)
    nest = partial(nested_tensor_from_jagged, offsets=offsets_of([7, 13], device))
    assert_same_bits(c128.apply_rope(nest(x), nest(cos), nest(sin)).values(), expected)
    assert_same_bits(c128.apply_rope(x.expand(2, -1, -1), cos[None], sin[None])[1], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("pairs", [0, 3, 8])
def test_rope_gives_the_same_bits_with_and_without_a_gradient(device, dtype, pairs):
    x = torch.randn(16, 5, 7, device=device, dtype=dtype).permute(2, 1, 0)
    angles, before = torch.randn(7, 1, pairs, device=device), x.clone()
    rope = angles.cos(), angles.sin()
    plain = c128.apply_rope(x, *rope, inverse=True)
    assert torch.equal(x, before)
    assert torch.equal(plain, c128.apply_rope(x.requires_grad_(), *rope, inverse=True))
