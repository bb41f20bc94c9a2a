"""The chunk planners."""

import itertools
import re

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st
from torch._inductor.utils import run_and_get_code

import c128_inductor as c128
from c128_inductor._ops.planning import chunks
from c128_inductor.kernels.planning.chunks import tilelang as tilelang_backend
from c128_inductor.kernels.runtime import library
from tests.support.builds import source_of, why_no_tilelang
from tests.support.harness import offsets_of, python

DTYPES = [torch.int32, torch.int64]


@pytest.fixture
def planner(device):
    """A device, with its best backend forced so that no test passes by falling to another."""
    with c128.use_backend("torch" if device == "cpu" else "tilelang"):
        yield device


def plan(offsets, chunk_size, num_tokens=None):
    return (
        c128.prepare_lens(offsets),
        *c128.prepare_chunk_offsets(offsets, chunk_size, num_tokens=num_tokens),
        c128.prepare_chunk_indices(offsets, chunk_size, num_tokens=num_tokens),
    )


def assert_plans(results, lengths, chunk_size, num_tokens=None, dtype=torch.int64):
    starts = [range(0, length, chunk_size) for length in lengths]
    chunks = [[b, i] for b, sequence in enumerate(starts) for i in range(len(sequence))]
    count = len(chunks) if num_tokens is None else num_tokens // chunk_size + len(lengths)
    lens, chunk_offsets, total, indices = results
    assert lens.tolist() == lengths
    assert chunk_offsets.tolist() == [0, *itertools.accumulate(map(len, starts))]
    assert total == count
    assert indices.shape == (count, 2)
    assert indices.tolist() == chunks + [[-1, -1]] * (count - len(chunks))
    assert lens.dtype == chunk_offsets.dtype == indices.dtype == dtype


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [[], [0, 0], [0, 127, 0, 128], [1, 129, 300_000, 0]], ids=str)
def test_empty_sequences_keep_their_numbers_and_a_partial_chunk_counts(planner, lengths, dtype):
    offsets = offsets_of(lengths, planner, dtype)
    for num_tokens in None, sum(lengths), sum(lengths) + 1000:
        assert_plans(plan(offsets, 128, num_tokens), lengths, 128, num_tokens, dtype)


@given(st.lists(st.integers(0, 300), max_size=9), st.integers(1, 200))
def test_any_batch_is_planned_from_strided_or_unaligned_offsets(planner, lengths, chunk_size):
    offsets = offsets_of(lengths, planner, torch.int32)
    for view in offsets.repeat_interleave(2)[::2], torch.cat([offsets[:1], offsets])[1:]:
        assert_plans(plan(view, chunk_size), lengths, chunk_size, dtype=torch.int32)


@pytest.mark.parametrize("sequences", [1023, 1024, 1025, 100_000])
def test_a_batch_may_have_very_many_sequences(planner, sequences):
    lengths = torch.randint(0, 150, [sequences]).tolist()
    assert_plans(plan(offsets_of(lengths, planner), 64, sum(lengths)), lengths, 64, sum(lengths))


def test_the_largest_int32_offsets_do_not_overflow(planner):
    lengths = [2**31 - 2, 1]
    offsets = offsets_of(lengths, planner, torch.int32)
    assert_plans(plan(offsets, 2**30), lengths, 2**30, dtype=torch.int32)


def test_reading_the_count_breaks_no_graph():
    assert torch._dynamo.explain(plan)(offsets_of([130, 0, 64], "cpu"), 64).graph_count == 1


@pytest.mark.parametrize("bounded", [True, False], ids=["bounded", "exact"])
def test_the_planners_compile_into_one_graph_for_any_batch(device, bounded):
    compiled = torch.compile(plan, fullgraph=True, dynamic=True)

    def check(lengths):
        num_tokens = sum(lengths) + 2 if bounded else None
        assert_plans(compiled(offsets_of(lengths, device), 64, num_tokens), lengths, 64, num_tokens)

    _, (source,) = run_and_get_code(check, [130, 0, 64])
    backend = "torch" if device == "cpu" else "tilelang"
    assert set(re.findall(r"c128_chunks_(\w+)\.forward\(", source)) == {backend}
    dispatched = set(re.findall(r"= torch\.ops\.c128\.(\w+)", source))
    assert dispatched == (set() if bounded else {"read_size"})
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in [0, 0], [1, 0], [700, 3, 90, 5]:
            check(lengths)


def test_with_a_bound_the_graph_reads_nothing_from_the_device():
    class Planner(torch.nn.Module):
        def forward(self, offsets):
            return c128.prepare_chunk_indices(offsets, 64, num_tokens=256)

    program = torch.export.export(Planner(), (torch.tensor([0, 130, 200]),))
    calls = [f"{n.target}{n.args}" for n in program.graph.nodes if hasattr(n.target, "namespace")]
    assert_expected_inline("\n".join(calls), """c128.chunks.default(offsets, 64, 256, 6)""")


def test_forcing_a_backend_that_has_no_planner_leaves_the_choice_open(device):
    with c128.use_backend("cuda"):
        assert_plans(plan(offsets_of([3, 130], device), 64), [3, 130], 64)


@pytest.mark.parametrize(
    ("offsets", "chunk_size", "num_tokens", "error", "message"),
    [
        ([0.0, 3.0], 4, None, TypeError, "offsets must have dtype"),
        ([[0, 3]], 4, None, ValueError, "offsets must have shape"),
        ([0, 3], 0, None, ValueError, "chunk_size must be at least 1, got 0"),
        ([0, 3], 2**31, None, ValueError, "chunk_size must be at most"),
        ([0, 3], 4.0, None, TypeError, "chunk_size must be an int, got float"),
        ([0, 3], 4, -1, ValueError, "num_tokens must be at least 0, got -1"),
        ([1, 3], 4, None, ValueError, "offsets must start at 0"),
        ([0, 3, 2], 4, None, ValueError, "offsets must not decrease"),
        ([0, 9], 4, 8, ValueError, "offsets must end within 8 tokens"),
    ],
)
def test_bad_input_is_named(offsets, chunk_size, num_tokens, error, message):
    for planner in c128.prepare_chunk_indices, c128.prepare_chunk_offsets:
        with pytest.raises(error, match=message):
            planner(torch.tensor(offsets), chunk_size, num_tokens=num_tokens)


@pytest.mark.parametrize("dtype", [torch.int32, pytest.param(torch.int64, marks=pytest.mark.slow)])
def test_the_kernel_compiles_for_hopper_with_its_assertions_and_no_fixed_size(dtype):
    if reason := why_no_tilelang():
        pytest.skip(reason)
    inputs = chunks.record(offsets=torch.zeros(2, dtype=dtype), chunk_size=64, tokens=100)
    source = source_of(tilelang_backend.library(inputs))
    (arguments,) = set(re.findall(r"__global__ .* plan_chunks_kernel\((.*)\)", source))
    assert re.findall(r"int (\w+)", arguments) == [
        "bounds", "chunk_size", "rows", "sequences", "tokens"
    ]  # fmt: skip
    assert source.count("device_assert_with_msg(") == 3


def test_each_planner_is_one_kernel_compiled_once(gpu):
    plan(offsets_of([5], gpu), 64)
    compiles = library._loaded.cache_info().misses
    batches = [offsets_of([70] * count, gpu) for count in (1, 50, 3000)]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for chunk_size, offsets in enumerate(batches, 16):
            plan(offsets, chunk_size, 70 * 3000)
        torch.cuda.synchronize()
    on_gpu = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert on_gpu == ["plan_chunks_kernel"] * 9
    assert library._loaded.cache_info().misses == compiles


def test_a_cuda_graph_replays_the_planners_on_new_lengths(gpu):
    """Capture fails on a wait for the device, and misses a launch on another stream."""
    offsets = offsets_of([512, 512], gpu)
    plan(offsets, 64, 1024)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = plan(offsets, 64, 1024)
    offsets.copy_(offsets_of([300, 700], gpu))
    graph.replay()
    assert_plans(results, [300, 700], 64, 1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offsets", "word"),
    [([1, 3], "start at 0"), ([0, 3, 2], "not decrease"), ([0, 9], "end within")],
)
def test_bad_offsets_trip_a_device_assertion(gpu, offsets, word):
    """In a process of its own, since the assertion ends the CUDA context."""
    script = f"""if True:
        import torch, c128_inductor as c128
        c128.prepare_chunk_indices(torch.tensor({offsets}, device="cuda"), 4, num_tokens=8)
        torch.cuda.synchronize()"""
    process = python("-c", script)
    assert process.returncode != 0
    assert f"c128: offsets must {word}" in process.stdout + process.stderr
