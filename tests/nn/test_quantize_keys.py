"""`quantize_keys`, which rounds the layer's keys as a serving engine does."""

import copy
from dataclasses import replace

import pytest
import torch

import c128_inductor as c128
from c128_inductor.kernels.common import pages
from c128_inductor.nn import _attention
from tests.support.harness import SMALL, assert_same_bits, offsets_of, run_layer, small_layer, spy
from tests.support.serving import HEAVY, SLIDING, SPARSE
from tests.support.targets import Target

CPU = Target("cpu", "torch")


def pair(layer_type):
    plain = small_layer(CPU, layer_type=layer_type, train_indexer=True)
    rounding = copy.deepcopy(plain)
    rounding.config = replace(plain.config, quantize_keys=True)
    return plain, rounding


def given_to(function, layer, x):
    with spy(_attention, function) as calls:
        layer(x, offsets_of([len(x)], "cpu"))
    return calls.call_args.args


@pytest.mark.parametrize("layer_type", [HEAVY, SPARSE, SLIDING])
def test_the_plain_channels_of_keys_and_entries_are_rounded_to_fp8(layer_type):
    x = torch.randn(140, 64)
    plain, ours = (given_to("compressed_attention", layer, x) for layer in pair(layer_type))
    assert_same_bits(ours[0], plain[0])
    for keys, rounded in zip(plain[1 : 2 + (layer_type != SLIDING)], ours[1:], strict=False):
        assert_same_bits(rounded[:, :64], c128.fake_quantize(keys[:, :64], "fp8", 64))
        assert_same_bits(rounded[:, 64:], keys[:, 64:])


def test_the_indexers_queries_and_keys_are_rotated_and_rounded_to_mxfp4():
    matrix, x = torch.ones(1, 1, dtype=torch.float64), torch.randn(40, 64).double()
    for _ in range(6):
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    plain, ours = (given_to("index_topk", layer.double(), x) for layer in pair(SPARSE))
    for given, rounded in zip(plain[:2], ours, strict=False):
        assert_same_bits(rounded, c128.fake_quantize(given @ matrix / 8, "mxfp4", 32))


def test_the_stateless_layer_and_an_fp8_cache_hold_the_same_keys():
    x = torch.randn(40, 64).bfloat16()
    for layer in pair(SPARSE):
        layer.bfloat16()
        _, kv, entries = given_to("compressed_attention", layer, x)
        cache = c128.Cache(layer, 1, 64, dtype=pages.FP8)
        layer(x, cache.extend([0], [40]), cache=cache)
        for keys, pool in (kv, cache[layer].window), (entries[:10], cache[layer].entries):
            held = pages.read(pool, pages.rows_of(torch.arange(len(pool))), 128, x.dtype)
            is_held = (keys[:, None] == held).all(2).any(1)
            assert (is_held == layer.config.quantize_keys).all()


@pytest.mark.slow
def test_every_parameter_still_trains_in_one_graph():
    layer, x, offsets = pair(SPARSE)[1], torch.randn(60, 64), offsets_of([40, 20], "cpu")

    def forward(x):
        return layer(x, offsets, return_indexer_loss=True)

    expected = run_layer(layer, forward, x)
    compiled = torch.compile(forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run_layer(layer, compiled, x), expected)
    assert all(parameter.grad.any() for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"index_head_dim": 96}, ValueError, "index_head_dim must be a power of two .* got 96"),
        ({"quantize_keys": "fp8"}, TypeError, "quantize_keys must be a bool"),
    ],
)
def test_a_config_that_cannot_be_rounded_is_refused(fields, error, message):
    with pytest.raises(error, match=message):
        c128.nn.AttentionConfig(**SMALL | {"layer_type": SPARSE, "quantize_keys": True} | fields)
