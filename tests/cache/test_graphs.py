"""A decode step is one graph: compiled, exported or captured."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import c128_inductor as c128
from c128_inductor.nn import _small_steps
from tests.support.accuracy import assert_accurate
from tests.support.harness import SMALL, assert_same_bits, deterministic, python
from tests.support.serving import HEAVY, SLIDING, SPARSE, Decoder, Server, Stack

ROWS = 8


def traffic(server, steps, prompt):
    """The counts of each decode step. Between them, sequences come and go by `prompt`."""
    chance = random.Random(0)
    for step in range(steps):
        if step % 10 == 0:
            if (slot := chance.randrange(4)) in server.tokens:
                server.free(slot)
            prompt({slot: chance.randrange(1, 130)})
        yield {slot: chance.randrange(3) for slot in server.tokens}


def eager_prompt(server, counts):
    batch = server.cache.extend([*counts], [*counts.values()])
    return server.model(server.draw(counts), batch, cache=server.cache)


def test_one_compiled_graph_serves_every_padded_decode_step(device):
    server = Server(Stack([SPARSE, SLIDING]).to(device, torch.float64), max_tokens=2000)
    counter = CompileCounterWithBackend("inductor")
    server.forward = torch.compile(server.model, backend=counter, fullgraph=True)
    with torch.no_grad():
        for counts in traffic(server, 40, partial(eager_prompt, server)):
            server.feed(counts, pad_to=ROWS)
    assert counter.frame_count == 1


def test_compiled_code_updates_the_cache_in_place(device):
    server = Server(Stack([SPARSE]).to(device, torch.float64), max_sequences=36, max_tokens=5000)
    server.forward = torch.compile(server.model, fullgraph=True)
    with torch.no_grad():
        _, [code] = run_and_get_code(server.feed, {0: 3}, pad_to=ROWS)
    allocations = [line for line in code.splitlines() if "= empty_strided" in line]
    assert allocations
    for buffer in server.cache.buffers():
        assert not any(f"({tuple(buffer.shape)}," in line for line in allocations)


@pytest.mark.parametrize("rows", [1, 2])
@torch.no_grad()
def test_one_token_is_projected_by_sums_with_its_hooks_and_as_accurately(device, monkeypatch, rows):
    monkeypatch.setattr(_small_steps, "_DEVICES", (device,))
    model, graphs = Stack([HEAVY], **SMALL).to(device, torch.bfloat16), []
    model[0].kv_proj.register_forward_hook(lambda module, args, result: result.flip(-1))
    step = torch.compile(model, fullgraph=True, backend=lambda x, _: graphs.append(x) or x)
    server, results = Server(model), []
    eager_prompt(server, {0: 20})
    for _ in range(4):
        batch = server.cache.extend([0], [rows], pad_to=rows)
        results.append(step(server.draw({0: rows}), batch, cache=server.cache))
    assert sum(node.target is F.linear for node in graphs[0].graph.nodes) == (1 if rows == 1 else 6)

    plain = server.stateless({0: 4 * rows})
    with c128.use_backend("torch"):
        exact = model.double()(server.tokens[0].double()[None], None)[0, 20:]
    assert_accurate({"y": torch.cat(results)}, {"y": plain}, {"y": exact})


@torch.no_grad()
def test_a_compiled_steps_angles_are_right_at_a_million_positions(device, monkeypatch):
    monkeypatch.setattr(_small_steps, "_DEVICES", (device,))
    rotary = c128.nn.RotaryEmbedding(c128.nn.AttentionConfig()).to(device)
    positions, graphs = torch.arange(2**20 - 64, 2**20, device=device), []
    table = torch.compile(rotary, fullgraph=True, backend=lambda x, _: graphs.append(x) or x)
    angles = (positions[:, None] * rotary.inv_freq).double()
    exact = angles.cos().float(), angles.sin().float()
    torch.testing.assert_close(table(positions), exact, rtol=0, atol=3 * torch.finfo().eps)
    with deterministic():
        assert_same_bits(table(positions), rotary(positions))
    assert ["round" in graph.code for graph in graphs] == [True, False]


def test_prompts_and_mixed_batches_compile_into_two_graphs(device):
    server = Server(Stack([SPARSE]).to(device, torch.float64))
    counter = CompileCounterWithBackend("aot_eager")
    server.forward = torch.compile(server.model, backend=counter, fullgraph=True)
    for counts in {0: 40, 1: 23}, {0: 1, 2: 170}, {3: 19}, {0: 50, 1: 2, 2: 1, 3: 30}, {1: 300}:
        server.feed(counts)
    assert counter.frame_count <= 2


@pytest.mark.parametrize(("strict", "decompose"), [(True, False), (False, False), (False, True)])
def test_an_exported_step_carries_on_from_the_cache_that_it_shares(
    device, tmp_path, strict, decompose
):
    server = Server(Stack().to(device, torch.float64), max_tokens=2000)
    example = server.draw({}, ROWS), server.cache.extend([], [], pad_to=ROWS)
    program = torch.export.export(Decoder(server.model, server.cache), example, strict=strict)
    if decompose:
        program = program.run_decompositions(c128.decompositions())
        assert "c128" not in program.graph_module.code
    torch.export.save(program, tmp_path / "step.pt2")
    step = torch.export.load(tmp_path / "step.pt2").module()
    buffers = {name: step.get_buffer(f"cache.{name}") for name, _ in server.cache.named_buffers()}
    server.cache.load_state_dict(server.cache.state_dict() | buffers, assign=True)

    server.forward = lambda x, batch, cache: step(x, batch)
    for counts in traffic(server, 15, partial(eager_prompt, server)):
        server.feed(counts, pad_to=ROWS)


def test_a_batch_can_be_overwritten_in_place(device):
    server = Server(Stack().to(device, torch.float64), max_tokens=2000)
    batch = server.cache.extend([], [], pad_to=ROWS)
    server.forward = lambda x, _, cache: server.model(x, batch, cache=cache)
    for counts in traffic(server, 25, partial(eager_prompt, server)):
        server.feed(counts, out=batch)


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn], ids=str)
@torch.no_grad()
def test_one_cuda_graph_replays_for_hundreds_of_steps(gpu, dtype):
    sizes = SMALL | {"sliding_window": 128, "compress_rates": {HEAVY: 128, SPARSE: 4}}
    model = Stack([HEAVY, SPARSE, SLIDING], **sizes).to(gpu, torch.bfloat16)
    server = Server(model, max_tokens=4000, dtype=dtype)
    step = torch.compile(Decoder(model, server.cache), fullgraph=True)
    x, batch = server.draw({}, ROWS), server.cache.extend([], [], pad_to=ROWS)
    step(x, batch)  # loads the kernels, which a capture may not do
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = step(x, batch)

    for counts in traffic(server, 300, partial(eager_prompt, server)):
        x.copy_(server.draw(counts, ROWS))
        torch.cuda.set_sync_debug_mode("error")
        try:
            server.cache.extend([*counts], [*counts.values()], out=batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        before = copy.deepcopy(server.cache.state_dict())
        expected = step(x, batch)[: sum(counts.values())]
        server.cache.load_state_dict(before)
        graph.replay()
        assert_same_bits(y[: len(expected)], expected)


_REPLAY = """
import torch, c128_inductor as c128
from tests.support.serving import SPARSE, Stack

model, x = Stack([SPARSE]).cuda().double(), torch.ones(4, 8, device="cuda", dtype=torch.float64)
cache, graph = c128.Cache(model, 2, 100), torch.cuda.CUDAGraph()
batch = cache.extend([], [], pad_to=4)
with torch.no_grad():
    model(x, batch, cache=cache)
    with torch.cuda.graph(graph):
        model(x, batch, cache=cache)
for _ in range(2):
    cache.extend([0], [1], out=batch)
    graph.replay()
torch.cuda.synchronize()
print("served", flush=True)
{}
graph.replay()
torch.cuda.synchronize()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "mistake",
    [
        "",
        "cache.extend([0], [1]); cache.extend([0], [1], out=batch)",
        "cache.extend([0], [1], out=batch); cache.rollback([0], [1])",
    ],
    ids=["twice", "skipped", "out of date"],
)
def test_a_replayed_graph_asserts_on_a_batch_that_is_out_of_step(gpu, mistake):
    result = python("-c", _REPLAY.format(mistake))
    assert "served" in result.stdout and "device-side assert" in result.stderr
