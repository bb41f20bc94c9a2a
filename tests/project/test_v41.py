"""`examples/v41.py`, against NeMo Automodel's layers on each document alone."""

import dataclasses
import importlib

import pytest
import torch

from tests.support.harness import ROOT, gradient_like, offsets_of

LENGTHS = [61, 1, 18]


@pytest.fixture
def v41(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("v41")


def results(stack, forward, x):
    x = x.detach().requires_grad_()
    stack.zero_grad()
    y = forward(x)
    y.backward(gradient_like(y))
    trained = {name: p.grad for name, p in stack.named_parameters() if p.grad is not None}
    return trained | {"y": y, "x": x.grad}


def test_outputs_and_gradients_are_automodels(v41):
    # With some seeds, such as 0, a key lies so near a tie that the two sides round it differently.
    torch.manual_seed(1)
    models = "nemo_automodel.components.models"
    nemo = pytest.importorskip(f"{models}.deepseek_v41.attention")
    config, layers = v41.Config(), len(v41.Config.compress_ratios)
    fields = {
        k: list(x) if isinstance(x, tuple) else x for k, x in dataclasses.asdict(config).items()
    }
    fields |= {"num_hidden_layers": layers, "dtype": "float32", "num_nextn_predict_layers": 0}
    fields |= {"engram_layer_ids": [], "engram_num_embeddings": [], "dspark_target_layer_ids": []}
    backend = nemo.BackendConfig(attn="eager", linear="torch", rms_norm="torch_fp32")
    settings = nemo.DeepseekV41TextConfig(**fields)
    theirs = torch.nn.ModuleList(
        nemo.DeepseekV41Attention(settings, i, backend) for i in range(layers)
    )
    ours = v41.Stack(config)
    for layer in ours:
        torch.nn.init.normal_(layer.sinks_param["weight"])
    theirs.load_state_dict(ours.state_dict())

    def alone(x):
        state, positions = nemo.DeepseekV41AttentionState(), torch.arange(len(x))[None]
        for layer in theirs:
            output = layer(x[None], position_ids=positions, state=state)
            x, state = x + output.hidden_states[0], output.state
        return x

    x = torch.randn(sum(LENGTHS), config.hidden_size)
    expected = results(theirs, lambda x: torch.cat([*map(alone, x.split(LENGTHS))]), x)
    actual = results(ours, lambda x: ours(x, offsets_of(LENGTHS, "cpu")), x)
    # Automodel's norms and softmax are fp32 in any model, so there is no fp64 judge.
    assert actual.keys() == expected.keys()
    for name, right in expected.items():
        assert (actual[name] - right).norm() <= 1e-5 * right.norm(), name


@pytest.mark.slow
def test_the_stack_is_one_graph(v41):
    stack, x, offsets = v41.Stack(v41.Config()), torch.randn(80, 64), offsets_of(LENGTHS, "cpu")
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    actual, expected = (results(stack, lambda x, f=f: f(x, offsets), x) for f in (compiled, stack))
    torch.testing.assert_close(actual, expected)
