"""PyTorch's own attention modules under `route_sdpa`."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor._functional import sdpa
from tests.support.harness import assert_same_bits, offsets_of, run_layer

WIDTH, HEADS = 16, 2
LAYER = {"d_model": WIDTH, "nhead": HEADS, "dim_feedforward": 24, "dropout": 0.0}
LENGTHS, MEMORY = [5, 7, 1], [9, 2, 4]


def jagged(x, lengths):
    return nested_tensor_from_jagged(x, offsets_of(lengths, x.device))


def multihead(**options):
    return nn.MultiheadAttention(WIDTH, HEADS, **{"batch_first": True} | options)


def encoder(layers=2, **options):
    layer = nn.TransformerEncoderLayer(**LAYER | {"batch_first": True} | options)
    return nn.TransformerEncoder(layer, layers, nn.LayerNorm(WIDTH), not options)


def causal_mask(x, keys=None):
    """PyTorch wants this beside `is_causal`, and a jagged batch does not."""
    if x.is_nested:
        return None
    rows, columns = x.shape[-2], (x if keys is None else keys).shape[-2]
    return torch.ones(rows, columns, dtype=torch.bool, device=x.device).triu(1)


def assert_as_alone(model, call, wrap=lambda x: x, batches=((LENGTHS, MEMORY),)):
    """`call(model, x, memory)` on jagged batches equals the unrouted model on each sequence."""
    model = model.double()
    for parameter in model.parameters():  # biases start at zero
        nn.init.normal_(parameter, std=0.3)
    original = copy.deepcopy(model)
    routed = wrap(c128.route_sdpa(model))
    for lengths, memory in batches:

        def together(x, lengths=lengths, memory=memory):
            x, y = x.split([sum(lengths), sum(memory)])
            return call(routed, jagged(x, lengths), jagged(y, memory)).values()

        def alone(x, lengths=lengths, memory=memory):
            parts = x.split(lengths + memory)
            pairs = zip(parts[: len(lengths)], parts[len(lengths) :], strict=True)
            return torch.cat([call(original, *pair) for pair in pairs])

        x = torch.randn(sum(lengths + memory), WIDTH, dtype=torch.float64)
        torch.testing.assert_close(run_layer(model, together, x), run_layer(original, alone, x))


@pytest.mark.parametrize(
    ("options", "is_causal"),
    [
        ({}, False),
        ({}, True),
        ({"batch_first": False, "bias": False}, True),
        ({"add_bias_kv": True}, False),
        ({"add_zero_attn": True}, False),
        ({"add_bias_kv": True, "add_zero_attn": True}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_cross", [False, True])
def test_multihead_attention_equals_each_sequence_alone(options, is_causal, is_cross):
    def call(model, x, memory):
        keys = memory if is_cross else x
        mask = causal_mask(x, keys) if is_causal else None
        return model(x, keys, keys, attn_mask=mask, is_causal=is_causal)[0]

    assert_as_alone(multihead(**options), call)


def test_keys_and_values_may_have_their_own_widths():
    def call(model, x, memory):
        return model(query=x, key=memory.chunk(2, -1)[0], value=memory.chunk(4, -1)[3])[0]

    assert_as_alone(multihead(kdim=8, vdim=4), call)


@pytest.mark.parametrize("batch_first", [False, True])
def test_dense_and_jagged_batches_attend_to_each_other(batch_first):
    model = c128.route_sdpa(multihead(batch_first=batch_first).double())
    dense, x = torch.randn(3, 4, WIDTH).double(), torch.randn(13, WIDTH).double()
    nested, pairs = jagged(x, LENGTHS), list(zip(dense, x.split(LENGTHS), strict=True))
    pooled = torch.stack([model(a, b, b)[0] for a, b in pairs])
    if not batch_first:
        dense, pooled = dense.transpose(0, 1), pooled.transpose(0, 1)
    torch.testing.assert_close(model(dense, nested, nested)[0], pooled)
    expected = torch.cat([model(b, a, a)[0] for a, b in pairs])
    torch.testing.assert_close(model(nested, dense, dense)[0].values(), expected)


def test_holes_give_zero_and_reach_no_gradient():
    model, x = c128.route_sdpa(multihead()), torch.randn(12, WIDTH)
    nn.init.ones_(model.out_proj.bias)
    x[3:6] = torch.nan
    nested = nested_tensor_from_jagged(x, torch.tensor([0, 6, 12]), torch.tensor([3, 6]))
    out = model(nested, nested, nested)[0].values()
    out.sum().backward()
    torch.testing.assert_close(out[:3], model(x[:3], x[:3], x[:3])[0])
    assert not out[3:6].any()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("options", [{}, {"add_bias_kv": True}], ids=str)
def test_dropout_applies_in_training_only_and_keeps_the_mean(options):
    model, one = c128.route_sdpa(multihead(dropout=0.25, **options)), torch.randn(3, WIDTH)
    x, keys = jagged(one.repeat(400, 1), [1200]), jagged(one, [3])
    draws = model(x, keys, keys)[0].values().view(400, 3, WIDTH)
    expected = model.eval()(one, one, one)[0]
    torch.testing.assert_close(model(x, keys, keys)[0].values()[:3], expected)
    assert draws.std(0).min() > 0.01
    assert ((draws.mean(0) - expected).abs() < 5 * draws.std(0) / 400**0.5).all()


@pytest.mark.parametrize(
    "argument",
    [
        {"key_padding_mask": torch.zeros(3, 7, dtype=torch.bool)},
        {"attn_mask": torch.zeros(7, 7)},
        {"need_weights": True},
        {"value": torch.zeros(3, 7, WIDTH)},
        {"query": jagged(torch.zeros(13, 8), LENGTHS)},
    ],
    ids=lambda argument: next(iter(argument)),
)
def test_what_a_jagged_batch_cannot_have_is_refused_by_name(argument):
    x = jagged(torch.randn(13, WIDTH), LENGTHS)
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(argument))} must"):
        c128.route_sdpa(multihead())(**{"query": x, "key": x, "value": x} | argument)


def test_a_causal_mask_beside_added_keys_is_refused():
    x = jagged(torch.randn(13, WIDTH), LENGTHS)
    with pytest.raises(ValueError, match=r"^is_causal must be False"):
        c128.route_sdpa(multihead(add_zero_attn=True))(x, x, x, is_causal=True)


@torch.no_grad()
def test_an_encoder_refuses_a_padding_mask_beside_a_jagged_batch():
    model, x = c128.route_sdpa(encoder()).eval(), jagged(torch.randn(13, WIDTH), LENGTHS)
    for module in model, model.layers[0]:
        with pytest.raises(ValueError, match=r"^src_key_padding_mask must be None"):
            module(x, src_key_padding_mask=torch.zeros(3, 7, dtype=torch.bool))


@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "activation": "gelu"}, {"batch_first": False}], ids=str
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_an_encoder_equals_each_sequence_alone(options, is_causal):
    def call(model, x, _):
        return model(x, causal_mask(x) if is_causal else None, is_causal=is_causal)

    assert_as_alone(encoder(**options), call)


def translate(model, x, memory):
    return model(memory, x, tgt_mask=causal_mask(x), tgt_is_causal=True)


def transformer(batch_first=True):
    layers = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    return nn.Transformer(**layers, batch_first=batch_first, **LAYER)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [False, True])
def test_an_encoder_and_decoder_equal_each_pair_alone(batch_first):
    assert_as_alone(transformer(batch_first), translate)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_encoder_trains_in_one_graph(backend):
    def wrap(model):
        return torch.compile(model, fullgraph=True, backend=backend)

    assert_as_alone(encoder(1), lambda model, x, _: model(x), wrap)


@torch.no_grad()
def test_an_encoder_compiled_for_inference_stays_causal():
    model, x = encoder(1).eval(), torch.randn(13, WIDTH)
    expected = torch.cat([model(y, causal_mask(y)) for y in x.split(LENGTHS)])
    compiled = torch.compile(c128.route_sdpa(model), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(jagged(x, LENGTHS), is_causal=True).values(), expected)


@pytest.mark.slow
def test_an_encoder_with_dropout_trains_in_one_graph_as_it_does_in_eager_mode(device):
    layer = nn.TransformerEncoderLayer(128, 2, 32, dropout=0.0, batch_first=True)
    layer.self_attn.dropout = 0.2
    model, x = c128.route_sdpa(layer).to(device), torch.randn(13, 128, device=device)

    def results(f):
        torch.manual_seed(1)
        return run_layer(model, lambda x: f(jagged(x, LENGTHS)).values(), x)

    expected = results(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(compiled), expected)


@pytest.mark.slow
def test_an_encoder_and_decoder_need_one_graph_for_all_batches():
    def wrap(model):
        return torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")

    batches = [(LENGTHS, MEMORY), ([3, 20, 4, 2], [6, 6, 1, 8])]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_as_alone(transformer(), translate, wrap=wrap, batches=batches)


@pytest.mark.slow
def test_a_model_that_builds_its_nested_tensor_trains_in_one_graph():
    class Embedder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = encoder(1)

        def forward(self, x, offsets):
            return c128.sequence_reduce(self.encoder(nested_tensor_from_jagged(x, offsets)), "mean")

    model, x = c128.route_sdpa(Embedder().double()), torch.randn(13, WIDTH).double()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        run_layer(model, lambda x: compiled(x, offsets_of(LENGTHS, "cpu")), x),
        run_layer(
            model, lambda x: torch.stack([model.encoder(y).mean(0) for y in x.split(LENGTHS)]), x
        ),
    )


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpointed_layer_is_routed_when_it_runs_again(compiled):
    def wrap(model):
        model = checkpoint_wrapper(model)
        return torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model

    assert_as_alone(encoder(1).layers[0], lambda model, x, _: model(x), wrap=wrap)


def test_copies_serve_jagged_batches_in_inference_and_under_autocast():
    model, x = c128.route_sdpa(encoder(dropout=0.1)).eval(), torch.randn(13, WIDTH)
    expected = torch.cat([model(y) for y in x.split(LENGTHS)])
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with torch.inference_mode():
            torch.testing.assert_close(twin(jagged(x.clone(), LENGTHS)).values(), expected)
    attention, nested = model.layers[0].self_attn, jagged(x, LENGTHS)
    with torch.autocast("cpu", torch.bfloat16):
        assert attention(nested, nested, nested)[0].dtype == torch.bfloat16
        assert model(nested).dtype == model(x).dtype


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, x, **masks):
        return self.encoder(x, **masks)


class Subclass(nn.TransformerEncoder):
    def __init__(self):
        super().__init__(encoder().layers[0], 2)

    def forward(self, x, **masks):
        return super().forward(x, **masks)


@pytest.mark.parametrize("build", [encoder, Holder, Subclass])
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_a_padded_or_strided_batch_gets_the_bits_that_it_did(device, build, training):
    model, x = build().to(device).train(training), torch.randn(2, 7, WIDTH, device=device)
    routed = c128.route_sdpa(copy.deepcopy(model))
    mask = {"src_key_padding_mask": (torch.arange(7) >= torch.tensor([[5], [7]])).to(device)}
    assert_same_bits(routed(x, **mask), model(x, **mask))
    if not training:
        strided = torch.nested.nested_tensor([x[0, :5], x[1]])
        assert_same_bits(routed(strided).unbind(), model(strided).unbind())


@pytest.mark.parametrize("training", [False, pytest.param(True, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_compiled_dense_batch_gets_the_bits_that_it_did(training):
    model, x = Holder().train(training), torch.randn(2, 7, WIDTH)
    routed = c128.route_sdpa(copy.deepcopy(model))
    ours, theirs = (torch.compile(y, fullgraph=True, backend="eager")(x) for y in (routed, model))
    assert_same_bits(ours, theirs)


def test_an_encoder_that_the_first_release_routed_can_be_routed_again():
    model, x = encoder().eval(), torch.randn(13, WIDTH)
    expected = torch.cat([model(y) for y in x.split(LENGTHS)])
    model.forward = functools.partial(sdpa._routed, model.forward)
    model = c128.route_sdpa(pickle.loads(pickle.dumps(model)))
    with torch.no_grad():
        for batch in jagged(x, LENGTHS), torch.nested.nested_tensor(list(x.split(LENGTHS))):
            torch.testing.assert_close(torch.cat(model(batch).unbind()), expected)


def test_a_dense_call_still_returns_its_weights():
    model, x = multihead(), torch.randn(2, 7, WIDTH)
    expected = model(x, x, x)
    assert_same_bits(c128.route_sdpa(model)(x, x, x), expected)
