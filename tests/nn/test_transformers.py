"""The layer, judged by transformers' `DeepseekV4Attention` on one sequence at a time."""

import copy
from functools import partial

import pytest
import torch

import c128_inductor as c128
from tests.support.accuracy import assert_accurate
from tests.support.harness import SMALL, offsets_of, run_layer, small_layer

transformers = pytest.importorskip("transformers")
modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

HEAVY, SLIDING = "heavily_compressed_attention", "sliding_attention"
SPARSE = "compressed_sparse_attention"
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
THETA = {"rope_theta": 50_000.0, "partial_rotary_factor": 0.5}
ROPES = {
    "plain": None,
    "flat yarn": YARN,
    "nested yarn": {"main": {"rope_type": "default", **THETA}, "compress": YARN | THETA},
}


def hf_config(layer_type, rope=None, sizes=SMALL):
    config = transformers.DeepseekV4Config(
        num_hidden_layers=1, layer_types=[layer_type], rope_parameters=copy.deepcopy(rope), **sizes
    )
    config._attn_implementation = "eager"
    return config


def hf_attention(config, device):
    with torch.device(device):
        attention = modeling.DeepseekV4Attention(config, 0)
    for name, parameter in attention.named_parameters():
        if "proj" not in name:
            torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.3)
    return attention


def cast(attention, dtype):
    """A copy whose parameters alone are cast: `to` would round the rotary frequencies too."""
    attention = copy.deepcopy(attention)
    for parameter in attention.parameters():
        parameter.data = parameter.data.to(dtype)
    return attention


def hf_forward(attention, lengths, x):
    config, results = attention.config, []
    rotary = modeling.DeepseekV4RotaryEmbedding(config).to(x.device)
    for sequence in x[None].split(lengths, dim=1):
        token = torch.arange(sequence.shape[1], device=x.device)
        hidden = (token > token[:, None]) | (token <= token[:, None] - config.sliding_window)
        mask = x.new_zeros(1, 1, *hidden.shape).masked_fill(hidden, -torch.inf)
        if not hasattr(modeling, "DeepseekV4HCACompressor"):  # 5.17 has it, and takes one mask
            counts = torch.arange(len(token) + 1, device=x.device)[None]
            mask = {SLIDING: mask, "compression": counts}
        rope = {kind: rotary(sequence, token[None], kind) for kind in ("main", "compress")}
        results.append(attention(sequence, rope, token[None], mask)[0][0])
    return torch.cat(results)


def check(attention, lengths, dtype, make_layer=c128.nn.CompressedAttention.from_hf):
    device = attention.sinks.device
    x = torch.randn(sum(lengths), attention.config.hidden_size, device=device, dtype=dtype)
    attention = cast(attention, dtype)
    double = cast(attention, torch.float64)
    exact = run_layer(double, partial(hf_forward, double, lengths), x.double())
    plain = run_layer(attention, partial(hf_forward, attention, lengths), x)
    layer = make_layer(attention)
    ours = run_layer(layer, partial(layer, offsets=offsets_of(lengths, device)), x)
    rounding_picks = attention.config.layer_types == [SPARSE] and dtype.itemsize == 2
    assert_accurate(ours, plain, exact, each_row=not rounding_picks)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("layer_type", [HEAVY, SPARSE, SLIDING])
def test_from_hf_equals_transformers(target, layer_type, rope):
    attention = hf_attention(hf_config(layer_type, ROPES[rope]), target.device)
    check(attention, [37, 128, 300], target.dtype)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("layer_type", [HEAVY, SPARSE, SLIDING])
def test_a_layer_built_from_a_config_loads_transformers_weights_and_equals_it(
    target, layer_type, rope
):
    # In bf16 both sides select some other entries than fp64 does, and chance sets their errors.
    top = {} if target.dtype == torch.float32 else {"index_topk": 128}

    def load(attention):
        layer = small_layer(target, layer_type=layer_type, rope_parameters=ROPES[rope], **top)
        layer.load_state_dict(attention.state_dict())
        return layer

    attention = hf_attention(hf_config(layer_type, ROPES[rope], SMALL | top), target.device)
    check(attention, [260, 5], target.dtype, load)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_flash_layer_equals_transformers_in_bf16(fast_gpu, compiled):
    def make_layer(attention):
        layer = c128.nn.CompressedAttention.from_hf(attention)
        if compiled:
            layer.compile(fullgraph=True)
        return layer

    attention = hf_attention(hf_config(HEAVY, YARN, sizes={}), fast_gpu)
    check(attention, [37, 128, 411, 1000], torch.bfloat16, make_layer)


@pytest.mark.parametrize("layer_type", [HEAVY, SPARSE])
def test_from_hf_shares_and_calls_the_models_own_submodules(layer_type):
    attention = hf_attention(hf_config(layer_type), "cpu")
    layer = c128.nn.CompressedAttention.from_hf(attention)
    assert list(layer.state_dict()) == list(attention.state_dict())
    assert set(layer.parameters()) == set(attention.parameters())

    weighted = {module for module in attention.modules() if hasattr(module, "weight")}
    called = set()
    for module in weighted:
        module.register_forward_hook(lambda module, *_: called.add(module))
    layer(torch.randn(1, 5, SMALL["hidden_size"]))
    assert called == weighted


@pytest.mark.parametrize("rope", [*ROPES, "mscale"])
def test_the_rotary_table_equals_transformers_at_a_million_positions_after_a_cast(rope):
    mscale = YARN | THETA | {"mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16.0}
    parameters = ROPES.get(rope, ROPES["nested yarn"] | {"compress": mscale})
    ours = c128.nn.RotaryEmbedding(c128.nn.AttentionConfig(rope_parameters=parameters, **SMALL))
    theirs = modeling.DeepseekV4RotaryEmbedding(hf_config(HEAVY, parameters))
    positions = torch.tensor([[0, 1, 4095, 1_048_575]])
    tables = theirs(torch.zeros(1), positions, "compress")
    for actual, expected in zip(ours.bfloat16()(positions), tables, strict=True):
        repeats = expected.shape[-1] // actual.shape[-1]  # 1 in transformers 5.17, then 2
        torch.testing.assert_close(actual, expected[..., ::repeats])


def test_from_hf_refuses_what_it_cannot_serve():
    from_hf = c128.nn.CompressedAttention.from_hf
    with pytest.raises(ValueError, match=r"attention_dropout must be 0, got 0\.1"):
        from_hf(hf_attention(hf_config(HEAVY, sizes=SMALL | {"attention_dropout": 0.1}), "cpu"))
    with pytest.raises(TypeError, match="must be a DeepseekV4Attention, got Linear"):
        from_hf(torch.nn.Linear(1, 1))


def test_a_shared_layer_serves_marked_batches_in_one_graph():
    layer = c128.nn.CompressedAttention.from_hf(hf_attention(hf_config(HEAVY), "cpu"))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for stance, lengths in ("default", [130, 70]), ("fail_on_recompile", [1]):
        x, offsets = torch.randn(sum(lengths), SMALL["hidden_size"]), offsets_of(lengths, "cpu")
        c128.mark_ragged(x, offsets)
        with torch.compiler.set_stance(stance):
            y = compiled(x, offsets)
        torch.testing.assert_close(y, layer(x, offsets))


def test_a_shared_layer_takes_a_batch_of_no_rows():
    layer = c128.nn.CompressedAttention.from_hf(hf_attention(hf_config(HEAVY), "cpu"))
    y = layer(torch.empty(0, SMALL["hidden_size"]), offsets_of([0], "cpu"))
    y.sum().backward()
    assert y.shape == (0, SMALL["hidden_size"])
    assert not layer.o_a_proj.weight.grad.any()
