"""Every integer that reaches a kernel gives the right result, or is refused."""

from functools import partial

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import assert_same_bits, offsets_of, random_inputs
from tests.support.serving import HEAVY, SLIDING, SPARSE, Stack

MOST = 2**31 - 1
Q, KV, OFFSETS = torch.ones(9, 2, 8), torch.ones(9, 8), torch.tensor([0, 4, 9])
WEIGHTS, LISTS, ONE = Q[..., 0], torch.zeros(9, 2, dtype=torch.int32), torch.tensor([1])
Config = c128.nn.AttentionConfig

# Each takes the integer, whose name in the error is the key's last word.
CALLS = {
    "attention ratio": lambda n: c128.compressed_attention(Q, KV, KV, ratio=n, offsets=OFFSETS),
    "topk ratio": lambda n: c128.index_topk(Q, KV, WEIGHTS, 2, ratio=n, offsets=OFFSETS),
    "topk k": lambda n: c128.index_topk(Q, KV, WEIGHTS, n, ratio=2, offsets=OFFSETS),
    "loss ratio": lambda n: c128.indexer_loss(
        Q, KV, WEIGHTS, LISTS, Q, KV, WEIGHTS, ratio=n, offsets=OFFSETS
    ),
    "entry_offsets ratio": lambda n: c128.entry_offsets(OFFSETS, n),
    "entry_positions ratio": lambda n: c128.entry_positions(c128.Batch(OFFSETS, 9), n),
    "Batch ratio": lambda n: c128.Batch(OFFSETS, 9, ratios=[n]).offsets + 1,
    "chunks chunk_size": lambda n: c128.prepare_chunk_indices(OFFSETS, n),
    "chunks num_tokens": lambda n: c128.prepare_chunk_indices(OFFSETS, 4, num_tokens=n),
    "plan ratio": lambda n: c128.plan_decode(ONE, ONE, ratio=n),
    "plan ring_size": lambda n: c128.plan_decode(ONE, -ONE, ring_size=n),
}
EAGER_CALLS = {
    "positions rows": lambda n: c128.positions(OFFSETS, n),
    "config index_topk": lambda n: Config(index_topk=n),
    "config head_dim": lambda n: Config(head_dim=n),
    "config compress_rates": lambda n: Config(compress_rates={HEAVY: n}),
    "cache max_tokens": lambda n: c128.Cache(Stack(), max_tokens=n),
    "cache max_sequences": lambda n: c128.Cache(Stack(), max_sequences=n),
    "cache max_rollback": lambda n: c128.Cache(Stack(), max_rollback=n),
    "cache sliding_window": lambda n: c128.Cache(Stack(sliding_window=n)),
}


@pytest.mark.parametrize("number", [2**31, 2**32, 2**64])
@pytest.mark.parametrize("call", CALLS | EAGER_CALLS)
def test_an_integer_past_32_bits_is_refused_by_name(call, number):
    with pytest.raises(ValueError, match=rf"\b{call.split()[-1]}\b.*{number}"):
        (CALLS | EAGER_CALLS)[call](number)


@pytest.mark.parametrize("call", CALLS)
def test_compiled_code_refuses_it_too(call):
    with pytest.raises(ValueError, match=f"{call.split()[-1]} must be at most"):
        torch.compile(CALLS[call], fullgraph=True, dynamic=True, backend="eager")(2**32)


def test_the_largest_ratio_leaves_no_entries(target):
    inputs, offsets = (
        random_inputs(70, target.device, target.dtype),
        offsets_of([3, 67], target.device),
    )
    q, kv, batch = inputs["q"], inputs["kv"], {"ratio": MOST, "offsets": offsets}
    plain = c128.compressed_attention(q, kv, offsets=offsets)
    torch.testing.assert_close(c128.compressed_attention(q, kv, kv, **batch), plain)
    assert c128.entry_offsets(offsets.int(), MOST).tolist() == [0, 0, 0]
    with c128.use_backend("torch"):
        assert (c128.index_topk(q, kv, q[..., 0], 2, **batch) == -1).all()


@pytest.mark.parametrize("window", [2**31, 2**32, 2**64])
def test_a_window_of_any_size_sees_the_whole_sequence(window):
    q, kv = torch.randn(9, 2, 8), torch.randn(9, 8)
    for attend in (
        partial(c128.compressed_attention, q, kv, offsets=OFFSETS),
        partial(c128.jagged_attention, q, q, q, offsets=OFFSETS, causal=True),
    ):
        torch.testing.assert_close(attend(window=window), attend(window=9))
    wide, exact = Stack([SLIDING], sliding_window=window), Stack([SLIDING], sliding_window=9)
    exact.load_state_dict(wide.state_dict())
    torch.testing.assert_close(wide(kv, OFFSETS), exact(kv, OFFSETS))


def test_an_index_past_32_bits_is_no_entry(target):
    inputs = random_inputs(40, target.device, target.dtype)
    q, kv = inputs["q"][None], inputs["kv"][None]
    attend = partial(c128.compressed_attention, q, kv, kv, ratio=4)
    lists = torch.tensor([[1, 2**32, -(2**32)], [1, -1, -1]], device=target.device)
    assert_same_bits(*(attend(indices=x.expand(1, 40, 3)) for x in lists))


def test_a_cache_refuses_a_ratio_or_a_padding_that_its_plans_cannot_hold():
    with torch.device("meta"):
        model = Stack([SPARSE], compress_rates={SPARSE: 2**15 + 1})
    with pytest.raises(ValueError, match="ratio must be at most 32768, got 32769"):
        c128.Cache(model)
    cache = c128.Cache(Stack())
    with pytest.raises(ValueError, match=f"pad_to must be at most {MOST}"):
        cache.extend([0], [1], pad_to=2**40)
    assert cache.lengths == {}
