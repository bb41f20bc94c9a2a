"""`index_topk(fp8=True)`, and a cache that keeps the indexer's keys in FP8."""

from functools import partial

import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.common import fp8
from tests.support import reference
from tests.support.harness import assert_same_bits, offsets_of
from tests.support.indexer import RATIO, indexer_inputs, small_integers
from tests.support.serving import SPARSE, Server, Stack, spoil

LENGTHS = [301, 0, 2, 1290]


def rounded_by_definition(x):
    scale = (x.double().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scale).float().to(fp8.FP8).double() * scale


def clean_and_noisy(rows, target, heads, channels):
    """Inputs whose scores are exact and often tie, and others that FP8 rounds to those."""
    clean = indexer_inputs(rows, target.device, target.dtype, heads, channels, small_integers)
    noisy = dict(clean)
    for name in "index_q", "index_keys":
        x = clean[name]
        x *= 2 ** torch.randint_like(x[..., :1], 3)
        noisy[name] = x * (1 + torch.randint_like(x, 3) / 32)
    return clean, noisy


def test_a_row_is_rounded_with_the_least_power_of_two_that_fits_it():
    x = torch.randn(200, 32) * torch.logspace(-9, 30, 200)[:, None]
    x[:3, 0] = torch.tensor([448.0, 448.001, 1e-4])
    assert_same_bits(fp8.rounded(x).double(), rounded_by_definition(x))


@pytest.mark.parametrize(("heads", "channels"), [(64, 128), (19, 128), (40, 128), (8, 64)])
def test_the_rounded_inputs_decide_the_selection(target, heads, channels):
    clean, noisy = clean_and_noisy(sum(LENGTHS) + 3, target, heads, channels)
    offsets = offsets_of(LENGTHS, target.device)
    select = partial(c128.index_topk, k=40, ratio=RATIO, offsets=offsets)
    wide = {name: x.double() for name, x in clean.items()}
    expected = reference.index_topk(LENGTHS, **wide, k=40, ratio=RATIO)
    assert_same_bits(select(**noisy, fp8=True), expected)
    assert not select(**noisy).equal(expected)


def test_random_inputs_select_as_the_rounded_formula_does(target):
    inputs = indexer_inputs(sum(LENGTHS), target.device, target.dtype, 64, 128)
    inputs["index_keys"] *= 2 + torch.rand_like(inputs["index_keys"][:, :1])
    offsets = offsets_of(LENGTHS, target.device)
    ours = c128.index_topk(**inputs, k=40, ratio=RATIO, offsets=offsets, fp8=True)
    q, keys, weights = inputs.values()
    tensors = rounded_by_definition(q), rounded_by_definition(keys), weights.double()
    expected = reference.index_topk(LENGTHS, *tensors, k=40, ratio=RATIO)
    # Hopper adds FP8 products with about 14 bits, which may swap the entries around the k-th.
    # Without the rounding, about 3% of the entries would differ.
    assert (ours[:, :, None] == expected[:, None]).any(2).float().mean() > 0.998


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_key_that_is_not_finite_ranks_last(target, value):
    inputs = indexer_inputs(12, target.device, target.dtype, channels=128)
    inputs["index_keys"][1, 5] = value
    offsets = offsets_of([12], target.device)
    indices = c128.index_topk(**inputs, k=2, ratio=RATIO, offsets=offsets, fp8=True)
    assert indices[11].tolist() == [0, 2]


@pytest.mark.parametrize("index_dtype", [None, fp8.FP8], ids=["rounded when read", "FP8 pages"])
def test_a_cache_selects_as_the_whole_sequences_do(target, index_dtype):
    sizes = {"index_head_dim": 128, "compress_rates": {SPARSE: RATIO}}
    (layer,) = model = Stack([SPARSE], **sizes).to(target.device, target.dtype)
    cache = c128.Cache(model, 2, 2000, index_dtype=index_dtype)
    spoil(cache)
    inputs = [clean_and_noisy(700, target, 16, 128)[1] for _ in range(2)]
    select = partial(c128.index_topk, k=20, ratio=RATIO)
    whole = [select(**x, offsets=offsets_of([700], target.device), fp8=True) for x in inputs]

    for start, stop in (0, 401), (401, 690), (690, 691), (691, 692):
        batch = cache.extend([0, 1], [stop - start] * 2)
        q, weights = (torch.cat([x[n][start:stop] for x in inputs]) for n in ("index_q", "weights"))
        new = torch.cat([x["index_keys"][start // RATIO : stop // RATIO] for x in inputs])
        keys = new.new_zeros(len(c128.entry_positions(batch, RATIO)), 128)
        keys[: len(new)] = new
        memory = cache[layer].indexer
        ours = select(q, keys, weights, offsets=batch, cache=memory, fp8=index_dtype is None)
        assert_same_bits(ours, torch.cat([x[start:stop] for x in whole]))


def test_a_layer_decodes_from_fp8_index_keys_compiled_and_after_a_fork():
    model = Stack([SPARSE]).requires_grad_(False)
    eager, compiled = (Server(model, index_dtype=fp8.FP8) for _ in range(2))
    step = torch.compile(model, fullgraph=True)
    prompt, token = torch.randn(150, model.width), torch.randn(2, model.width)
    results = []
    for server, forward in (eager, model), (compiled, step):
        cache = server.cache
        model(prompt, cache.extend([0], [150]), cache=cache)
        cache.fork([0], [1])
        results.append(forward(token, cache.extend([1], [2]), cache=cache))
        torch.testing.assert_close(results[-1], model(token, cache.extend([0], [2]), cache=cache))
    torch.testing.assert_close(*results)


def test_an_exported_selection_decomposes():
    class Select(torch.nn.Module):
        def forward(self, q, keys, weights, offsets):
            return c128.index_topk(q, keys, weights, 5, ratio=RATIO, offsets=offsets, fp8=True)

    inputs = *indexer_inputs(90, "cpu", torch.float32).values(), offsets_of([90], "cpu")
    program = torch.export.export(Select(), inputs).run_decompositions(c128.decompositions())
    assert "c128" not in program.graph_module.code
    assert_same_bits(program.module()(*inputs), Select()(*inputs))


def test_other_index_dtypes_are_refused():
    with pytest.raises(TypeError, match=r"index_dtype must be None or torch\.float8_e4m3fn"):
        c128.Cache(Stack([SPARSE]), index_dtype=torch.float16)
