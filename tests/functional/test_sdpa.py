"""`route_sdpa`."""

import copy
import inspect
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nested import nested_tensor_from_jagged
from torch.utils.checkpoint import checkpoint

import c128_inductor as c128
from c128_inductor._functional import sdpa as _sdpa
from tests.support.accuracy import assert_accurate
from tests.support.harness import ROOT, assert_same_bits, offsets_of, python, run_layer, spy

LENGTHS = [37, 1, 70]


class Attention(torch.nn.Module):
    """Written with no thought of this library."""

    def __init__(self, kv_heads=4, **options):
        super().__init__()
        self.q, self.k, self.v = (
            torch.nn.Linear(32, 16 * n, False) for n in (4, kv_heads, kv_heads)
        )
        self.out, self.options = torch.nn.Linear(64, 32, False), options

    def forward(self, x, memory=None):
        memory = x if memory is None else memory
        q, k, v = (
            y.unflatten(-1, (-1, 16)).transpose(1, 2)
            for y in (self.q(x), self.k(memory), self.v(memory))
        )
        y = F.scaled_dot_product_attention(q, k, v, **self.options)
        return self.out(y.transpose(1, 2).flatten(-2))


class Checkpointed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention(is_causal=True)

    def forward(self, x):
        return checkpoint(self.attention, x, use_reentrant=False)


def jagged(x, lengths=LENGTHS, **known):
    return nested_tensor_from_jagged(x, offsets_of(lengths, x.device), **known)


def assert_as_alone(target, model, wrap=lambda model: model, batches=(LENGTHS,), cached=False):
    """Routed on a jagged batch, `model` is as good as it was on each sequence alone."""
    model = model.to(target.device, target.dtype)
    original, double = copy.deepcopy(model), copy.deepcopy(model).double()
    routed = wrap(c128.route_sdpa(model))
    for lengths in batches:
        x = torch.randn(sum(lengths), 32, device=target.device, dtype=target.dtype)
        known = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)} if cached else {}

        def together(x, lengths=lengths, known=known):
            return routed(jagged(x, lengths, **known)).values()

        def alone(model, x, lengths=lengths):
            return run_layer(
                model, lambda x: torch.cat([model(y[None])[0] for y in x.split(lengths)]), x
            )

        assert_accurate(
            run_layer(model, together, x), alone(original, x), alone(double, x.double())
        )


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "scale": 0.4}, {"kv_heads": 2, "enable_gqa": True}], ids=str
)
def test_a_routed_module_equals_the_original_on_each_sequence(target, options):
    with spy(_sdpa, "attend") as attend:
        assert_as_alone(target, Attention(**options))
    assert attend.call_count == 1


@pytest.mark.parametrize(
    ("cached", "backend"),
    [
        (False, "aot_eager"),
        pytest.param(True, "aot_eager", marks=pytest.mark.slow),
        pytest.param(False, "inductor", marks=pytest.mark.slow),
        pytest.param(True, "inductor", marks=pytest.mark.slow),
    ],
)
def test_it_trains_in_one_graph_with_or_without_cached_lengths(target, cached, backend):
    def compiled(model):
        return torch.compile(model, fullgraph=True, backend=backend)

    assert_as_alone(target, Attention(is_causal=True), compiled, [LENGTHS, [3, 100, 5]], cached)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpointed_submodule_is_routed_when_it_runs_again(target, compiled):
    def wrap(model):
        return torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model

    assert_as_alone(target, Checkpointed(), wrap)


@pytest.mark.parametrize("form", ["dense", "jagged"])
def test_a_checkpoint_around_a_routed_block_compiles_into_one_graph(form):
    model, x = c128.route_sdpa(Attention(is_causal=True)), torch.randn(sum(LENGTHS), 32)
    compiled = torch.compile(checkpoint_wrapper(model), fullgraph=True, backend="aot_eager")

    def results(f):
        call = (lambda x: f(x[None])) if form == "dense" else (lambda x: f(jagged(x)).values())
        return run_layer(model, call, x)

    torch.testing.assert_close(results(compiled), results(model))


@pytest.mark.parametrize("reentrant", [[False], [True], [False, True], [True, False]], ids=str)
def test_a_checkpointed_method_is_routed_and_drops_the_same_weights_again(reentrant):
    class Method(Attention):
        def forward(self, x, kinds):
            if kinds:
                return checkpoint(Method.forward, self, x, kinds[1:], use_reentrant=kinds[0])
            return super().forward(nested_tensor_from_jagged(x, offsets)).values()

    model = c128.route_sdpa(Method(is_causal=True, dropout_p=0.3))
    x, offsets = torch.randn(sum(LENGTHS), 32), offsets_of(LENGTHS, "cpu")

    def results(kinds):
        torch.manual_seed(1)
        return run_layer(model, lambda x: model(x, kinds), x)

    assert_same_bits(results(reentrant), results([]))


class Bare(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


def test_dropout_zeroes_some_weights_and_scales_the_others():
    class Dropping(torch.nn.Module):
        def forward(self, q, v):
            return F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)

    q, v = torch.zeros(64, 1, 16), torch.eye(16).repeat(4, 1)
    q, v = (jagged(x, [16] * 4).transpose(1, 2) for x in (q, v[:, None]))
    weights = c128.route_sdpa(Dropping())(q, v).values()
    torch.testing.assert_close(weights, (weights > 0) / 16 / 0.75)
    assert 0.18 < (weights == 0).float().mean() < 0.32


def test_values_may_have_another_width():
    q, v = torch.randn(sum(LENGTHS), 2, 16), torch.randn(sum(LENGTHS), 2, 8)
    pairs = zip(*(x.transpose(0, 1).split(LENGTHS, 1) for x in (q, v)), strict=True)
    expected = torch.cat([Bare()(a, a, b) for a, b in pairs], 1)
    q, v = (jagged(x).transpose(1, 2) for x in (q, v))
    with spy(_sdpa, "attend") as attend:
        torch.testing.assert_close(c128.route_sdpa(Bare())(q, q, v).values(), expected)
    assert attend.call_count == 1


def test_a_graph_module_compiles_and_its_copies_are_routed():
    model, x = Attention(is_causal=True), torch.randn(sum(LENGTHS), 32)
    expected = torch.cat([model(y[None])[0] for y in x.split(LENGTHS)])
    graph = c128.route_sdpa(torch.fx.symbolic_trace(torch.nn.Sequential(model)))
    for outer in graph, c128.route_sdpa(torch.nn.Sequential(graph)):
        compiled = torch.compile(outer, fullgraph=True, backend="eager")
        assert_same_bits(compiled(x[None]), model(x[None]))
    with spy(_sdpa, "attend") as attend:
        for twin in graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)):
            torch.testing.assert_close(twin(jagged(x)).values(), expected)
    assert attend.call_count == 3


def test_a_routed_module_can_be_traced_by_fx():
    model, x = Attention(), torch.randn(2, 9, 32)
    graph = torch.fx.symbolic_trace(c128.route_sdpa(torch.nn.Sequential(model)))
    assert_same_bits(graph(x), model(x))


@pytest.mark.slow
def test_a_graph_break_leaves_both_sides_routed_and_later_models_whole():
    class Broken(Attention):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return super().forward(x)

    model, x = c128.route_sdpa(Broken(is_causal=True)), jagged(torch.randn(sum(LENGTHS), 32))
    counter = CompileCounterWithBackend("eager")
    assert_same_bits(torch.compile(model, backend=counter)(x).values(), model(x).values())
    assert ["c128.jagged" in graph.code for graph in counter.graphs] == [True, True]
    assert not torch.overrides.has_torch_function([torch.ones(1)])

    counter = CompileCounterWithBackend("eager")
    stack = c128.route_sdpa(torch.nn.Sequential(Attention(), Attention()))
    torch.compile(stack, fullgraph=True, backend=counter)(x)
    assert counter.frame_count == 1


@pytest.mark.skipif(torch.__version__ < "2.16", reason="Dynamo guards on each wrapped forward")
def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = Attention()
            self.stock = torch.nn.TransformerEncoderLayer(32, 2, 8, batch_first=True)

        def forward(self, x):
            return self.stock(self.attention(x))

    model, counter = c128.route_sdpa(torch.nn.Sequential(Block(), Block())), CompileCounter()
    for block in model:
        block.compile(fullgraph=True, backend=counter)
    model(torch.randn(2, 9, 32, requires_grad=True))
    assert counter.frame_count == 1


def test_compiled_code_in_a_routed_module_can_take_the_values_of_a_nested_tensor():
    class Total(torch.nn.Module):
        def forward(self, x):
            return (2 * x).values().sum()

    x = torch.randn(sum(LENGTHS), 4, requires_grad=True)
    model = torch.compile(c128.route_sdpa(Total()), fullgraph=True, backend="aot_eager")
    model(jagged(x)).backward()
    assert (x.grad == 2).all()


def test_the_causal_mask_of_cross_attention_starts_at_the_first_key_as_in_pytorch():
    model, x, memory = Attention(is_causal=True).double(), *torch.randn(2, 12, 32).double()
    pairs = zip(x.split([3, 9]), memory.split([8, 4]), strict=True)
    expected = torch.cat([model(a[None], b[None])[0] for a, b in pairs])
    ours = c128.route_sdpa(model)(jagged(x, [3, 9]), jagged(memory, [8, 4]))
    torch.testing.assert_close(ours.values(), expected)


def test_only_that_module_and_its_copies_are_routed():
    model, other, x = Attention(), Attention(), jagged(torch.randn(sum(LENGTHS), 32))
    keys = list(model.state_dict())
    assert c128.route_sdpa(c128.route_sdpa(model)) is model
    assert list(model.state_dict()) == keys
    assert inspect.signature(model.forward) == inspect.signature(other.forward)
    with pytest.raises(RuntimeError):
        model(x[..., :5])
    with spy(_sdpa, "attend") as attend:
        other(x)
        assert attend.call_count == 0
        for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            torch.nn.init.zeros_(twin.out.weight)
            assert not twin(x).values().any() and model(x).values().any()
        assert attend.call_count == 4


def test_autocast_narrows_the_inputs_as_it_does_for_pytorch():
    q = jagged(torch.randn(sum(LENGTHS), 2, 8)).transpose(1, 2)
    narrow = q.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        mixed, same = (c128.route_sdpa(Bare())(x, x, narrow).values() for x in (q, narrow))
        assert_same_bits(mixed, same)
        assert c128.route_sdpa(Bare())(q, q, q).dtype == Bare()(q, q, q).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "form", "line"),
    [
        ({}, jagged, "jagged +torch"),
        ({}, lambda x: x[None], r"sdpa +pytorch \(not jagged_attention: it takes jagged Nested"),
        ({"dropout_p": 0.5}, jagged, "jagged_mod +torch"),
    ],
    ids=["served", "dense", "dropout"],
)
def test_explain_says_where_a_call_goes_and_why(options, form, line):
    model, x = c128.route_sdpa(Attention(**options)), form(torch.randn(sum(LENGTHS), 32))
    for _ in range(2):
        assert re.search(line, str(c128.explain(model, x)), re.MULTILINE)


def test_a_dense_call_is_left_as_it_was():
    model, x = Attention(attn_mask=torch.randn(9, 9)), torch.randn(2, 9, 32)
    expected = model(x)
    assert torch.equal(c128.route_sdpa(model)(x), expected)


def test_only_a_module_can_be_routed():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        c128.route_sdpa(lambda x: x)


@pytest.mark.slow
def test_gpt2_on_a_jagged_batch_equals_the_original_on_each_sentence():
    pytest.importorskip("transformers")
    process = python(ROOT / "examples" / "gpt2.py")
    if "cannot load" in process.stderr:
        pytest.skip("the model hub is unreachable")
    assert process.returncode == 0, process.stderr
    assert re.search(r"^jagged +\w+.*, 6 times$", process.stdout, re.MULTILINE)
    ours, theirs = map(float, re.findall(r"differs from fp64 by (\S+)", process.stdout))
    assert ours <= 2 * theirs
