"""Under deterministic algorithms, a decoded token has the bits that training gives it."""

import itertools

import pytest
import torch

import c128_inductor as c128
from tests.support.harness import (
    assert_same_bits,
    deterministic,
    offsets_of,
    random_indices,
    random_inputs,
)
from tests.support.serving import HEAVY, spoil

RATIO = 4


@pytest.fixture
def kernels(target):
    """The device, with each backend forced that makes this promise."""
    if target.backend == "torch":
        pytest.skip("the shapes of PyTorch's products decide the order of their sums")
    return target.device


def attend(inputs, rows, window, **batch):
    q, kv, values, score, cos, sin, indices = (
        None if (x := inputs.get(name)) is None else x[rows]
        for name in ("q", "kv", "values", "score", "cos", "sin", "indices")
    )
    entries = c128.compress(values, score, inputs["ape"], **batch)
    options = {"sink": inputs["sink"], "q_norm_eps": 1e-6, "rope": (cos, sin), "indices": indices}
    return c128.compressed_attention(
        q, kv, entries, ratio=RATIO, window=window, return_lse=True, **options, **batch
    )


def check(device, cuts, heads, channels, window, listed):
    """One sequence is fed in `cuts`, beside a copy that is a step behind, in padded batches."""
    length, sizes = (
        sum(cuts),
        {"heads": heads, "channels": channels, "pairs": min(channels // 8, 32)},
    )
    inputs = random_inputs(length, device, torch.bfloat16, ratio=RATIO, **sizes)
    inputs["q"][..., :8] *= 30  # so that the softmax's maximum rises from block to block
    if listed:
        inputs["indices"] = random_indices(length, listed, device, length // RATIO + listed)
    layer = torch.nn.ParameterList([inputs["kv"][0]])
    layer.cache_config = c128.nn.AttentionConfig(
        head_dim=channels, sliding_window=window, compress_rates={HEAVY: RATIO}
    )
    spoil(cache := c128.Cache(layer, max_sequences=2, max_tokens=2 * length))

    pieces = torch.arange(length, device=device).split(cuts)
    with deterministic():
        trained = attend(inputs, slice(None), window, offsets=offsets_of([length], device))
        for behind, ahead in itertools.pairwise([pieces[0][:0], *pieces]):
            rows = torch.cat([behind, ahead])
            batch = cache.extend([1, 0], [len(behind), len(ahead)], pad_to=len(rows) + 1)
            padded = torch.cat([rows, rows[:1]])
            decoded = attend(inputs, padded, window, offsets=batch, cache=cache[layer])
            assert_same_bits([x[:-1] for x in decoded], [x[rows] for x in trained])


@pytest.mark.parametrize(
    ("heads", "channels", "window", "listed"),
    [
        (64, 512, 128, 0),
        (64, 512, 128, 192),
        (128, 128, 9, 0),
        (8, 128, 128, 0),
        (8, 128, 40, 75),
    ],
)
def test_a_decoded_token_has_the_bits_of_the_training_forward(
    kernels, heads, channels, window, listed
):
    check(kernels, [1, 3, 16, 2, *[1] * 3, 13], heads, channels, window, listed)
    check(kernels, [1010, *[1] * 19, 16, 5, 1], heads, channels, window, listed)


def test_so_has_a_prompt_that_is_continued_at_a_multiple_of_128(kernels):
    check(kernels, [256, 128, 300, 1], heads=8, channels=128, window=128, listed=0)


@pytest.mark.parametrize(("heads", "listed"), [(8, 0), (24, 0), (2, 5)])
def test_the_triton_kernels_sum_a_decoded_tokens_keys_as_in_training(interpreter, heads, listed):
    check(interpreter, [35 if listed else 203, 1, 2], heads, 16, 100, listed)
