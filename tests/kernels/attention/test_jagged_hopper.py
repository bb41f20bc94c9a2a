"""The `tilelang` backend of `jagged_attention`: what `test_jagged.py` is too small to reach."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.attention.jagged import tilelang as backend
from c128_inductor.kernels.attention.jagged.tiling import CONFIGS
from c128_inductor.kernels.runtime.library import _loaded
from tests.support.builds import source_of, why_no_tilelang
from tests.support.harness import assert_same_bits, offsets_of, run
from tests.support.jagged import check, inputs_for, packed, self_attention
from tests.support.targets import skip_backend

BF16 = torch.bfloat16
EDGES = [63, 64, 65, 0, 127, 128, 129, 700]


@pytest.fixture
def toolchain(request):
    if reason := why_no_tilelang():
        skip_backend(request.config, "tilelang", reason)


@pytest.fixture
def hopper(fast_gpu, toolchain):
    with c128.use_backend("tilelang"):
        yield fast_gpu


def inputs_on(device, lengths, kv_lengths, channels=128):
    return inputs_for(sum(lengths), sum(kv_lengths), device, BF16, channels=channels)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("dtype", "channels"),
    [
        pytest.param(dtype, n, marks=() if (dtype, n) == (BF16, (128, 128)) else pytest.mark.slow)
        for dtype in backend.DTYPES
        for n in CONFIGS
    ],
    ids=str,
)
def test_the_kernels_compile_to_tma_loads_and_warpgroup_products(
    toolchain, direction, dtype, channels
):
    q, v = (torch.empty(1, 1, width, dtype=dtype) for width in channels)
    library = backend.library if direction == "forward" else backend.backward_library
    source = source_of(library(replace(self_attention(q), v=v)))
    for instruction in "tma_load", "wgmma_ss", "wgmma_rs", "warpgroup_reg_alloc":
        assert f"tl::{instruction}" in source
    atomics = [line for line in source.splitlines() if "AtomicAdd" in line]
    assert all(re.search(r"plan\[|counts|slots", line) for line in atomics)


@pytest.mark.parametrize(
    ("dtype", "channels", "scale", "reason"),
    [
        (torch.float32, 64, 1.0, "it takes bfloat16 and float16, not torch.float32"),
        (
            BF16,
            96,
            1.0,
            "it takes heads of 64, 128 or 256 channels, or 192 with values of 128, not 96",
        ),
        (BF16, 64, -1.0, "it takes a positive scale, not -1.0"),
    ],
)
def test_it_says_why_it_declines(dtype, channels, scale, reason):
    q = torch.zeros(1, 1, channels, dtype=dtype)
    assert backend.declines(self_attention(q, scale=scale)) == reason


@pytest.mark.parametrize("channels", CONFIGS)
@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, *({"causal": True, "window": n} for n in (2, 128, 200))], ids=str
)
@pytest.mark.parametrize("kv_lengths", [EDGES, EDGES[::-1]], ids=["self", "cross"])
def test_lengths_around_the_tile_sizes_match_the_formula(hopper, channels, mask, kv_lengths):
    check(EDGES, kv_lengths, inputs_on(hopper, EDGES, kv_lengths, channels), **mask)


@pytest.mark.parametrize("channels", [64, 128])
@pytest.mark.parametrize("window", [None, 300, 1024])
def test_many_tiles_add_to_the_gradient_of_q_in_a_fixed_order(hopper, channels, window):
    lengths, kv_lengths = [2100, 1, 1500], [2100, 900, 700]
    inputs, mask = inputs_on(hopper, lengths, kv_lengths, channels), {"window": window}
    check(lengths, kv_lengths, inputs, causal=True, **mask)
    attend = partial(packed, lengths, kv_lengths, causal=True, **mask)
    assert_same_bits(run(attend, inputs, torch.ones_like), run(attend, inputs, torch.ones_like))


@pytest.mark.parametrize("channels", [64, 128])
def test_the_forward_follows_logits_that_rise_from_far_below_zero(hopper, channels):
    inputs = inputs_for(700, 700, hopper, BF16, channels=channels, sink=False)
    inputs["q"][..., 0] = 4
    inputs["k"][..., 0] = torch.linspace(-100, 100, 700, device=hopper)[:, None]
    check([700], [700], inputs, causal=True)


@pytest.mark.parametrize("channels", [64, 128])
def test_the_rows_before_a_partial_tile_of_keys_have_no_weight(hopper, channels):
    """Their dots are zero, so beside logits this low their weights would be infinite."""
    inputs = inputs_for(200, 200, hopper, BF16, channels=channels, sink=False)
    inputs["q"][..., 0], inputs["k"][..., 0] = 4, -600
    results = run(partial(packed, [200], [200]), inputs)
    assert all(x.isfinite().all() and x.any() for x in results.values())


def test_more_sequences_than_the_planner_has_threads_match_the_formula(hopper):
    lengths = [1 + 37 * i % 90 for i in range(1100)]
    check(lengths, lengths, inputs_on(hopper, lengths, lengths), causal=True)


def test_a_sequence_has_the_same_bits_alone_and_between_others_full_of_nan(hopper):
    lengths, own = [70, 900, 30], slice(70, 970)
    inputs = inputs_for(1000, 1000, hopper, BF16, channels=128, sink=False)
    for x in inputs.values():
        x[: own.start] = x[own.stop :] = torch.nan
    among = run(partial(packed, lengths, lengths, causal=True), inputs, torch.ones_like)
    alone = {name: x[own] for name, x in inputs.items()}
    alone = run(partial(packed, [900], [900], causal=True), alone, torch.ones_like)
    assert_same_bits({name: x[own] for name, x in among.items()}, alone)


def test_other_lengths_heads_and_masks_compile_nothing(hopper):
    run(partial(packed, [5], [5]), inputs_on(hopper, [5], [5]))
    compiles = _loaded.cache_info().misses
    inputs = inputs_for(sum(EDGES), sum(EDGES), hopper, BF16, heads=3, kv_heads=1, channels=128)
    run(partial(packed, EDGES, EDGES, causal=True, window=9), inputs)
    assert _loaded.cache_info().misses == compiles


@pytest.mark.slow
def test_the_last_rows_of_more_than_2_to_the_31_elements_are_right(hopper):
    def attend(lengths, q):
        return c128.jagged_attention(q, q, q, offsets=offsets_of(lengths, hopper), causal=True)

    lengths = [256] * 1025
    q = torch.randn(sum(lengths), 64, 128, device=hopper, dtype=BF16)
    whole = run(partial(attend, lengths), {"q": q}, torch.ones_like)
    last = run(partial(attend, [256]), {"q": q[-256:]}, torch.ones_like)
    assert_same_bits({name: x[-256:] for name, x in whole.items()}, last)
