"""How a package comes to hold our kernels. CPU tensors stand in for a GPU's."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch.export import Dim

import c128_inductor as c128
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.planning.plan import cuda as cuda_plan
from c128_inductor.kernels.runtime import backends, nvcc, toolkit
from tests.support.builds import needs_nvcc
from tests.support.harness import assert_same_bits, offsets_of, small_layer
from tests.support.packages import Function, batch_of, kernels_in, run_alone
from tests.support.serving import SPARSE
from tests.support.targets import GPUS, pretending_to_be
from tests.support.triton_harness import compiled_for

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")

BF16 = SimpleNamespace(device="cpu", dtype=torch.bfloat16)
ROWS = {0: Dim.DYNAMIC}

# It runs on the host, and writes each kind of argument that it was given into the table.
ECHO = """
#include "common/cuda.cuh"
void echo(c128::Tensor offsets, c128::OptionalTensor none, c128::Record::Fields fields) {
  const c128::Record r{fields};
  C128_CHECK(r.number("rows") != 13, ValueError, "13 rows are refused");
  const int64_t* starts = c128::data<const int64_t>(offsets);
  for (int i = 0; i < r.size("table", 0, 0); ++i) {
    const int row[] = {int(starts[i]), r.number("rows"), int(4 * r.number<float>("scale")),
                       none.has_value() + r.has("none"), int(uintptr_t(starts) % 16)};
    std::memcpy(r.data<int32_t>("table") + 5 * i, row, sizeof(row));
  }
}
C128_EXPORT(echo, echo);
"""


@contextlib.contextmanager
def hopper():
    """The `cuda` backend takes CPU tensors."""
    with (
        mock.patch.dict(backends.BACKENDS, cuda="cpu"),
        mock.patch.object(nvcc, "why_unusable", lambda device: None),
        pretending_to_be(GPUS["sm_90"]),
    ):
        yield


class TracedError(Exception):
    """Stops a package before anything is compiled. It holds the graph."""


def calls_of(program):
    """The C++ of the calls that the program's package would hold."""

    def stop(graph):
        raise TracedError(graph)

    with config.patch(joint_custom_pre_pass=stop), pytest.raises(TracedError) as traced:
        c128.package(program, "unwritten.pt2")
    (graph,) = traced.value.args
    assert "torch.ops.c128." not in str(graph)
    return "\n".join(node.kwargs["code"] for node in graph.nodes if "code" in node.kwargs)


def sparse_layer_with_its_loss():
    layer = small_layer(BF16, layer_type=SPARSE)
    model = Function(lambda x, offsets: layer(x, offsets, return_indexer_loss=True))
    model.layer = layer
    return torch.export.export(model, batch_of([130, 5, 265], BF16), dynamic_shapes=((ROWS, ROWS),))


@needs_nvcc
def test_every_cuda_launcher_of_a_layer_is_traced_for_any_sizes():
    program = sparse_layer_with_its_loss()
    with hopper():
        calls = calls_of(program)
    assert sorted(re.findall(r'"(\w+)-\w+\.kernels"', calls)) == [
        "compress", "compress", "compressed_hopper", "plan",
        "scores_hopper", "target_hopper", "topk_hopper",
    ]  # fmt: skip


@needs_nvcc
@pytest.mark.slow
def test_latent_attentions_cuda_launcher_is_traced_for_any_sizes():
    def model(x, offsets):
        q, indices = x[:, :2, None].expand(-1, -1, 576), x[:, :8].int()
        return c128.sparse_attention(q, q[:, 1], indices, offsets=offsets, value_dim=512)

    batch = batch_of([130, 5, 265], BF16)
    program = torch.export.export(Function(model), batch, dynamic_shapes=((ROWS, ROWS),))
    with hopper():
        assert "sparse_hopper" in calls_of(program)


@pytest.mark.slow
def test_every_triton_launch_has_the_parameters_that_its_cubin_takes():
    program = sparse_layer_with_its_loss()
    with compiled_for("sm_90") as kernels:
        calls = calls_of(program)
    launches = re.findall(r"kernel\(stream, (.*?)\); }", calls)
    assert len(launches) == 8
    bits = {"address": "64", "narrowed": "32", "float": "32"}
    for launch, kernel in zip(launches, kernels[-8:], strict=True):
        entry = re.search(r"\.entry \w+\((.*?)\)", kernel.ptx, re.S)[1]
        given = [bits[cast] for cast in re.findall(r"(\w+)\(", launch)]
        assert [*given, "64", "64"] == re.findall(r"\.param \.[a-z](\d+)", entry)


@needs_nvcc
def test_hopper_is_traced_for_blocks_and_candidates_of_any_sizes():
    def model(x, offsets):
        scored, options = (x[:, None], x, x[:, :1]), {"ratio": 1, "offsets": offsets}
        blocks = c128.index_blocks(*scored, 4, **options)
        return c128.index_topk(*scored, 16, candidates=blocks, **options)

    batch = batch_of([130, 5, 265], BF16)
    program = torch.export.export(Function(model), batch, dynamic_shapes=((ROWS, ROWS),))
    with hopper():
        assert calls_of(program).count("topk_hopper") == 2


@needs_nvcc
def test_the_loss_over_every_entry_is_traced_for_static_sizes():
    def model(x, offsets):
        q, options = x.repeat(1, 2)[:, None], {"ratio": 1, "offsets": offsets}
        return c128.indexer_loss(q, q[:, 0], x[:, :1], None, q, q[:, 0], x[:, :1], **options)

    batch = batch_of([130, 5, 265], BF16)
    static, dynamic = (
        torch.export.export(Function(model), batch, dynamic_shapes=x)
        for x in (None, ((ROWS, ROWS),))
    )
    with hopper():
        assert {"scores_hopper", "target_hopper"} <= set(re.findall(r"\w+", calls_of(static)))
        with pytest.raises(ValueError, match="divergence with these dynamic sizes"):
            calls_of(dynamic)


@pytest.mark.slow
def test_two_levels_of_selection_and_sparse_attention_are_traced_for_any_sizes():
    def model(x, offsets):
        q, options = x.unflatten(1, (2, 32)), {"ratio": 1, "offsets": offsets}
        scored = q, q[:, 0], q[..., 0]
        blocks = c128.index_blocks(*scored, 4, **options)
        indices = c128.index_topk(*scored, 16, candidates=blocks, **options)
        return c128.sparse_attention(q, q[:, 1], indices, offsets=offsets, value_dim=16)

    batch = batch_of([130, 5, 265], BF16)
    program = torch.export.export(Function(model), batch, dynamic_shapes=((ROWS, ROWS),))
    with compiled_for("sm_90") as kernels:
        calls_of(program)
    assert {"_rank", "_rank_candidates", "_select", "attend"} <= {x.name for x in kernels}


@needs_nvcc
def test_an_op_in_a_subgraph_is_packaged_and_the_program_is_left_alone():
    def table(x, offsets):
        with torch.no_grad():
            return c128.positions(c128.Batch(offsets, x.shape[0]))

    program = torch.export.export(Function(table), batch_of([4, 5], BF16))
    before = str(program)
    assert "wrap_with_set_grad_enabled" in before
    with hopper():
        assert "c128_plan" in calls_of(program)
    assert str(program) == before


def test_without_nvcc_a_package_gets_triton_and_a_warning(monkeypatch, tmp_path):
    plan = Function(lambda offsets: torch.ops.c128.plan(offsets, None, 9, 1))
    program = torch.export.export(plan, (offsets_of([4, 5], "cpu"),))
    monkeypatch.setenv("C128_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolkit, "why_missing", lambda: "there is no nvcc")
    monkeypatch.setattr(backends, "_is_cached", lambda library, device: True)  # for Python's use
    with compiled_for("sm_90"), hopper(), pytest.warns(match="Triton kernels, since there is no"):
        assert "TritonKernel" in calls_of(program)


@needs_nvcc
def test_a_launcher_that_assumes_a_size_is_refused(monkeypatch):
    monkeypatch.setattr(cuda_plan, "forward", lambda inputs, table: min(inputs.rows, 1000))
    program = sparse_layer_with_its_loss()
    with hopper(), pytest.raises(ValueError, match=r"plan with these dynamic sizes.* 1000"):
        calls_of(program)


@needs_nvcc
@pytest.mark.parametrize(
    ("backend", "message"),
    [(None, "no kernel can be packaged.*not torch.float64"), ("torch", "torch backend forced")],
)
def test_a_gpu_never_gets_the_formulas(backend, message):
    q = torch.zeros(9, 8, 128, dtype=torch.float64)

    def attend(q, offsets):
        return c128.compressed_attention(q, q[:, 0], offsets=offsets)

    with c128.use_backend(backend) if backend else contextlib.nullcontext():
        program = torch.export.export(Function(attend), (q, offsets_of([9], "cpu")))
    with hopper(), pytest.raises(ValueError, match=message):
        calls_of(program)


@needs_nvcc
@pytest.mark.slow
def test_a_library_travels_in_the_package_and_gets_its_arguments(tmp_path, monkeypatch):
    (folder := tmp_path / "echo").mkdir()
    (folder / "echo.cu").write_text(ECHO)

    def forward(inputs, *, table):
        record = {"table": table, "rows": inputs.rows, "scale": 0.75, "none": None}
        library = nvcc.library(folder / "echo.cu")
        library.load(table.device).echo(dense(inputs.offsets), None, record)

    def plan(x, offsets):  # the slice is not aligned
        torch.ops.c128.require(x == 0, "x must be zero")
        return torch.ops.c128.plan((offsets + 1)[1:], None, x.shape[0], 1)

    def inputs(rows, bounds):
        return torch.zeros(rows), 10 * torch.arange(bounds)

    program = torch.export.export(Function(plan), inputs(9, 6), dynamic_shapes=((ROWS, ROWS),))
    monkeypatch.setattr(cuda_plan, "forward", forward)
    monkeypatch.setenv("C128_CACHE_DIR", str(tmp_path / "cache"))
    with hopper():
        c128.package(program, tmp_path / "written.pt2")
    (tmp_path / "cache").rename(tmp_path / "gone")
    path = (tmp_path / "written.pt2").rename(tmp_path / "moved.pt2")

    assert kernels_in(path) == {"echo"}
    expected = torch.tensor([[start, 700, 3, 0, 0] for start in (11, 21)], dtype=torch.int32)
    assert_same_bits(run_alone(path, [inputs(700, 4)]), [expected])
    for batch, message in [
        (inputs(13, 4), "c128: 13 rows are refused"),
        ((torch.ones(9), torch.arange(4)), "x must be zero"),
    ]:
        with pytest.raises(AssertionError, match=message):  # it holds the process's errors
            run_alone(path, [batch])
