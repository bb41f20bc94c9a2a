"""One graph for batches of every size, and one CUDA graph for every batch of one size."""

import random
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import metrics
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor.kernels.runtime.library import _loaded
from tests.support.harness import (
    PER_TOKEN,
    assert_layer_matches,
    assert_same_bits,
    offsets_of,
    pipeline,
    random_inputs,
    random_tokens,
    run,
    run_layer,
    small_layer,
)


def many_lengths(longest):
    """Fifty batches. The first three have the sizes that tracing treats apart."""
    draw = random.Random(0).randint
    drawn = [[draw(0, longest) for _ in range(draw(1, 5))] for _ in range(47)]
    return [[1], [1, 0], [127], *drawn]


def train(model, x, offsets, form):
    x = x.detach().requires_grad_()
    if form == "marked":
        c128.mark_ragged(x, offsets)
    y = (
        model(nested_tensor_from_jagged(x, offsets)).values()
        if form == "jagged"
        else model(x, offsets)
    )
    y.backward(x.detach())
    return y, x.grad


@pytest.mark.parametrize("form", ["packed", "jagged", "marked"])
def test_fifty_batches_take_no_more_graphs_than_a_model_without_our_ops(target, form):
    layer = small_layer(target, sliding_window=16)

    def without(x, offsets=None):
        return x.sin() if offsets is None else x.sin() * offsets[-1]

    def graphs_of(model):
        counters.clear()
        compiled = torch.compile(model, backend="aot_eager")
        for lengths in many_lengths(140):
            batch = random_tokens(sum(lengths), target), offsets_of(lengths, target.device), form
            torch.testing.assert_close(train(compiled, *batch), train(model, *batch))
        assert not counters["graph_break"]
        return counters["stats"]["unique_graphs"]

    assert 1 <= graphs_of(layer) <= (1 if form == "marked" else graphs_of(without))


def test_inductor_compiles_no_kernel_after_the_first_marked_batch(target):
    compiled = torch.compile(pipeline, fullgraph=True)

    def check(lengths):
        inputs = random_inputs(sum(lengths), target.device, target.dtype)
        offsets = offsets_of(lengths, target.device)

        def marked(**tensors):
            for name in PER_TOKEN:
                c128.mark_ragged(tensors[name], offsets)
            return compiled(**tensors, offsets=offsets)

        torch.testing.assert_close(
            run(marked, inputs), run(partial(pipeline, offsets=offsets), inputs)
        )

    check([130, 300])
    before = metrics.generated_kernel_count, _loaded.cache_info().misses
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in many_lengths(140):
            check(lengths)
    assert (metrics.generated_kernel_count, _loaded.cache_info().misses) == before


@pytest.mark.slow
def test_a_layer_compiled_on_one_marked_token_trains_on_any_batch(target):
    layer = small_layer(target)
    compiled = torch.compile(layer, fullgraph=True)

    def step(x, lengths):
        offsets = offsets_of(lengths, target.device)
        c128.mark_ragged(x, offsets)
        return compiled(x, offsets)

    run_layer(layer, partial(step, lengths=[1]), random_tokens(1, target))
    for lengths in [300, 0, 129], [177]:
        x = random_tokens(sum(lengths), target)
        with torch.compiler.set_stance("fail_on_recompile"):
            ours = run_layer(layer, partial(step, lengths=lengths), x)
        assert_layer_matches(ours, layer, lengths, x)


@pytest.mark.parametrize("module", [c128, torch.ops.c128], ids=["functions", "ops"])
def test_separately_marked_inputs_share_one_graph(module):
    def model(q, kv, ape, offsets):
        entries = module.compress(kv, kv, ape, offsets=offsets)
        return module.compressed_attention(q, kv, entries, offsets=offsets, ratio=4)

    counters.clear()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for lengths in [1], [9, 0, 4], [], [3]:
        q, kv = torch.randn(sum(lengths), 2, 8), torch.randn(sum(lengths), 8)
        inputs = q, kv, torch.randn(4, 8), offsets_of(lengths, "cpu")
        c128.mark_ragged(q, inputs[-1])
        c128.mark_ragged(kv, inputs[-1])
        assert_same_bits(compiled(*inputs), model(*inputs))
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("form", ["packed", "jagged"])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_offsets_overwritten_in_place_are_read_again(target, form, backend):
    layer, x = small_layer(target, sliding_window=16), random_tokens(260, target)
    model = layer if backend is None else torch.compile(layer, fullgraph=True, backend=backend)
    offsets = offsets_of([130, 130], target.device)
    for lengths in [130, 130], [3, 257]:
        offsets.copy_(offsets_of(lengths, target.device))
        expected = train(layer, x, offsets.clone(), "packed")
        torch.testing.assert_close(train(model, x, offsets, form), expected)


def test_a_dynamic_batch_size_shows_in_no_result():
    def model(offsets, lengths):
        batch = c128.Batch(offsets, 20, ratios=[4], lengths=lengths)
        return c128.entry_offsets(batch, 4), c128.positions(batch)

    inputs = torch.tensor([1, 10, 12, 18]), torch.tensor([8, 0, 5])
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(compiled(*inputs), model(*inputs))


def test_mark_ragged_names_what_is_wrong():
    values, offsets = torch.randn(5, 2), torch.tensor([0, 5])
    with pytest.raises(TypeError, match="values must be an ordinary tensor of packed rows"):
        c128.mark_ragged(nested_tensor_from_jagged(values, offsets), offsets)
    with pytest.raises(TypeError, match=r"offsets must have dtype torch\.int32"):
        c128.mark_ragged(offsets, values)
    with pytest.raises(RuntimeError, match="must be called outside the compiled function"):
        torch.compile(c128.mark_ragged, fullgraph=True, backend="eager")(values, offsets)
