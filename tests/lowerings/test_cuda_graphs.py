"""The host never waits for the GPU, so a step replays as a CUDA graph on other lengths."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor.kernels.attention.compressed import cuda as attention
from tests.support.harness import (
    assert_layer_matches,
    assert_same_bits,
    offsets_of,
    pipeline,
    random_inputs,
    random_tokens,
    run,
    run_layer,
    small_layer,
    spy,
)
from tests.support.targets import Target


@pytest.fixture
def hopper(fast_gpu):
    return Target(fast_gpu, "cuda")


def jagged(model, offsets, x):
    return model(nested_tensor_from_jagged(x, offsets)).values()


def marked(model, offsets, x):
    c128.mark_ragged(x, offsets)
    return model(x, offsets)


@pytest.mark.parametrize(("form", "compiled"), [(jagged, False), (jagged, True), (marked, True)])
def test_a_training_step_on_new_lengths_makes_no_host_wait(hopper, form, compiled):
    layer = small_layer(hopper)
    model = torch.compile(layer, fullgraph=True) if compiled else layer

    def step_on(lengths):
        x, offsets = random_tokens(sum(lengths), hopper), offsets_of(lengths, hopper.device)
        return x, partial(run_layer, layer, partial(form, model, offsets), x)

    (_, first), (x, second) = step_on([170, 130]), step_on([3, 520])
    first()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours = second()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_layer_matches(ours, layer, [3, 520], x)


def test_a_captured_step_replays_on_other_lengths(fast_gpu):
    inputs = random_inputs(1024, fast_gpu, torch.bfloat16)
    offsets = offsets_of([512, 512], fast_gpu)
    step = partial(run, partial(pipeline, offsets=offsets), inputs, torch.detach)
    step()  # loads the kernels, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for lengths in [300, 700], [0, 5], [1023, 1]:
        offsets.copy_(offsets_of(lengths, fast_gpu))
        graph.replay()
        assert_same_bits(results, step())


def test_reduce_overhead_replays_one_graph_each_way_for_batches_padded_to_one_size(hopper):
    layer = small_layer(hopper)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    counters.clear()

    def step(lengths, x):
        torch.compiler.cudagraph_mark_step_begin()
        offsets = offsets_of(lengths, hopper.device)
        results = run_layer(layer, partial(compiled, offsets=offsets), x)
        layer.zero_grad()
        return {name: result.clone() for name, result in results.items()}

    for _ in range(3):  # Inductor warms up, records, then replays
        step([512, 512, 0], random_tokens(1024, hopper))
    graph, replayed = torch.cuda.CUDAGraph, set()
    for lengths in [300, 700, 0], [130, 3, 400], [1024, 0, 0]:
        x = random_tokens(1024, hopper)
        with (
            spy(attention, "forward") as forward,
            spy(attention, "backward") as backward,
            mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
        ):
            ours = step(lengths, x)
        assert_layer_matches(ours, layer, lengths, x)
        assert (forward.call_count, backward.call_count, replay.call_count) == (0, 0, 2)
        replayed |= {id(call.args[0]) for call in replay.call_args_list}
    assert len(replayed) == 2
    assert counters["inductor"]["cudagraph_skips"] == 0
