"""The layer on its own. `test_transformers.py` judges its results."""

import copy
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from tests.support.harness import (
    SMALL,
    assert_layer_matches,
    assert_same_bits,
    gradient_like,
    offsets_of,
    random_tokens,
    run_layer,
    small_layer,
)


def test_the_forms_of_a_batch_agree(target):
    layer, x = small_layer(target), random_tokens(260, target)
    offsets = offsets_of([130, 130], target.device)
    expected = layer(x, offsets)
    assert_same_bits(layer(x, c128.Batch(offsets, 260)), expected)
    assert_same_bits(layer(nested_tensor_from_jagged(x, offsets)).values(), expected)
    assert_same_bits(layer(x.view(2, 130, -1)).flatten(0, 1), expected)


def test_nan_in_holes_reaches_no_gradient(target):
    layer, x = small_layer(target), random_tokens(135, target)
    offsets, lengths = (torch.tensor(t, device=target.device) for t in ([0, 200, 400], [130, 5]))
    tokens = torch.tensor([*range(130), *range(200, 205)], device=target.device)

    def spread(rows):
        return rows.new_full((400, rows.shape[1]), torch.nan).index_copy(0, tokens, rows)

    def function(x):
        return layer(nested_tensor_from_jagged(x, offsets, lengths)).values()

    ours = run_layer(layer, function, spread(x), lambda _: spread(gradient_like(x)))
    for name in "out", "x":
        assert not ours[name].index_fill(0, tokens, 0).any()
        ours[name] = ours[name][tokens]
    assert_layer_matches(ours, layer, [130, 5], x)


@pytest.mark.parametrize("lengths", [[5, 127], [0, 0]], ids=str)
def test_sequences_without_entries_give_the_compressor_gradients_of_zero(target, lengths):
    layer = small_layer(target)
    layer(random_tokens(sum(lengths), target), offsets_of(lengths, target.device)).sum().backward()
    for parameter in layer.compressor.parameters():
        assert_same_bits(parameter.grad, torch.zeros_like(parameter))


def test_fp32_weights_train_under_autocast(target):
    layer, x = small_layer(target).bfloat16(), random_tokens(300, target).bfloat16()
    forward = partial(layer, offsets=offsets_of([170, 130], target.device))
    layer.float()
    ours = run_layer(layer, torch.autocast(target.device, torch.bfloat16)(forward), x.float())
    assert ours["out"].dtype == torch.bfloat16
    assert_layer_matches(ours, copy.deepcopy(layer).bfloat16(), [170, 130], x)


def test_the_default_initialisation_gives_a_modest_output_and_trains_every_parameter(target):
    layer, x = small_layer(target), random_tokens(300, target)
    results = run_layer(layer, partial(layer, offsets=offsets_of([300], target.device)), x)
    assert 0.01 < results["out"].std() < 1
    assert all(result.isfinite().all() and result.any() for result in results.values())


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_built_on_the_meta_device_can_be_filled_afterwards(device, assign):
    config = c128.nn.AttentionConfig(**SMALL)
    with torch.device(device):
        layer, x = c128.nn.CompressedAttention(config), torch.randn(1, 130, config.hidden_size)
    with torch.device("meta"):
        late = c128.nn.CompressedAttention(config)
    if not assign:
        late.to_empty(device=device)
    late.load_state_dict(layer.state_dict(), assign=assign)
    assert_same_bits(late(x), layer(x))


def test_the_rotary_table_takes_the_positions_of_a_jagged_batch():
    rotary = c128.nn.RotaryEmbedding(c128.nn.AttentionConfig(**SMALL))
    x = nested_tensor_from_jagged(torch.randn(5, SMALL["head_dim"]), torch.tensor([0, 2, 5]))
    turned = c128.apply_rope(x, *rotary(c128.positions(x)))
    expected = c128.apply_rope(x.values(), *rotary(torch.tensor([0, 1, 0, 1, 2])))
    assert_same_bits(turned.values(), expected)


def test_a_training_step_never_makes_the_host_wait(gpu, target):
    if target.device != gpu:
        pytest.skip("only a GPU is waited for")
    layer, x = small_layer(target), random_tokens(300, target)
    step = partial(layer, offsets=offsets_of([170, 130], gpu))
    expected = run_layer(layer, step, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run_layer(layer, step, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(results, expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"head_dim": 0}, "head_dim must be at least 1, got 0"),
        ({"o_groups": 3}, "o_groups must divide num_attention_heads . head_dim = 1024, got 3"),
        ({"partial_rotary_factor": 3 / 128}, "partial_rotary_factor must be even.*got 3"),
        (
            {"layer_type": "compressed_sparse_attention", "index_head_dim": 16},
            "index_head_dim must be at least the 64 rotary channels, got 16",
        ),
        ({"rope_parameters": {"rope_type": "llama3"}}, "'default' or 'yarn', got 'llama3'"),
        ({"compress_rates": {"heavily_compressed_attention": 0}}, "compress_rates.* at least 1"),
    ],
)
def test_a_bad_config_is_named(fields, message):
    with pytest.raises(ValueError, match=message):
        c128.nn.CompressedAttention(c128.nn.AttentionConfig(**SMALL | fields))


@pytest.mark.parametrize(
    "rope", [None, {"rope_type": "yarn", "factor": 16.0}], ids=["plain", "yarn"]
)
def test_it_builds_and_runs_under_fake_tensor_mode(rope):
    config = c128.nn.AttentionConfig(layer_type="compressed_sparse_attention", rope_parameters=rope)
    with FakeTensorMode():
        layer = c128.nn.CompressedAttention(config)
        y = layer(torch.empty(2, 300, config.hidden_size))
    assert all(isinstance(x, FakeTensor) for x in (y, *layer.parameters(), *layer.buffers()))
    assert y.shape == (2, 300, config.hidden_size)
    frequencies = layer.rotary_emb._exact_frequencies
    assert frequencies == c128.nn.RotaryEmbedding(config).inv_freq.tolist()
