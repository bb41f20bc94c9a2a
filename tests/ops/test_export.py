"""`torch.export`, the decompositions and AOTInductor."""

import re

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.testing import EagerAndRecordGraphs
from torch._inductor import aoti_compile_and_package, aoti_load_package
from torch.export import Dim

import c128_inductor as c128
from c128_inductor._ops.planning import plan
from c128_inductor._ops.registry import KERNEL_OPS
from tests.support.harness import (
    ROOT,
    assert_same_bits,
    offsets_of,
    python,
    random_tokens,
    small_layer,
    spy,
)
from tests.support.packages import UNSEEN, Function, assert_as_good_as_eager, batch_of, export

RUN_SAVED = """if True:
    import sys, torch
    batches, results, *programs = sys.argv[1:]
    modules = [torch.export.load(program).module() for program in programs]
    torch.save([[module(*batch) for batch in torch.load(batches)] for module in modules], results)
    print("c128_inductor" in sys.modules)"""

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")


class Stack(torch.nn.ModuleList):
    def forward(self, x, offsets):
        batch = c128.Batch(offsets, x.shape[0])
        for layer in self:
            x = layer(x, batch)
        return x


def our_ops(graph):
    return " ".join(re.findall(r"target=torch\.ops\.c128\.(\w+)", str(graph)))


def run_elsewhere(programs, batches, folder, preamble=""):
    """Each program's results in a new process, and whether that process imported the library."""
    files = [folder / "batches.pt", folder / "results.pt"]
    torch.save(batches, files[0])
    for index, program in enumerate(programs):
        files.append(folder / f"{index}.pt2")
        torch.export.save(program, files[-1])
    process = python("-c", preamble + RUN_SAVED, *files)
    assert process.returncode == 0, process.stderr
    return torch.load(files[1]), process.stdout.split()[-1] == "True"


def test_a_strict_and_a_non_strict_program_run_on_other_lengths_in_a_new_process(target, tmp_path):
    layer, batches = small_layer(target), [batch_of(lengths, target) for lengths in UNSEEN]
    programs = [export(layer, target, strict) for strict in (True, False)]
    results, _ = run_elsewhere(programs, batches, tmp_path, "import c128_inductor\n")
    assert_same_bits(results, [[layer(*batch) for batch in batches]] * 2)


def test_a_decomposed_program_runs_without_the_library(target, tmp_path):
    layer = small_layer(target)
    batches = [batch_of(lengths, target) for lengths in [*UNSEEN, [0, 0], []]]
    batches.append((random_tokens(200, target).fill_(torch.nan), offsets_of([0], target.device)))
    program = export(layer, target).run_decompositions(c128.decompositions())
    assert set(re.findall(r"target=torch\.ops\.(\w+)", str(program.graph))) == {"aten"}
    (results,), imported = run_elsewhere([program], batches, tmp_path)
    assert not imported
    assert_as_good_as_eager(results, layer, batches)


def test_the_composite_ops_decompose_and_keep_their_checks():
    def model(q, kv, ape, offsets):
        torch.ops.c128.require(ape.isfinite(), "ape must be finite")
        entries = torch.ops.c128.compress(kv, kv, ape, offsets)
        return torch.ops.c128.compressed_attention(q, kv, entries[:3], offsets, 4, window=3)

    q, kv, ape = torch.randn(20, 2, 8), torch.randn(20, 8), torch.randn(4, 8)
    program = torch.export.export(Function(model), (q, kv, ape, torch.tensor([0, 9, 12])))
    program = program.run_decompositions(c128.decompositions())
    assert our_ops(program.graph) == ""
    module, offsets = program.module(), torch.tensor([0, 1, 14])
    torch.testing.assert_close(module(q, kv, ape, offsets), model(q, kv, ape, offsets))
    for bias, ends, message in [
        (ape / 0, [0, 1, 14], "ape must be finite"),
        (ape, [0, 9, 5], "offsets must not decrease"),
        (ape, [0, 8, 20], "entries has 3 rows, too few"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module(q, kv, bias, torch.tensor(ends))


def test_the_chunk_planners_decompose():
    def model(offsets):
        return c128.prepare_lens(offsets), c128.prepare_chunk_indices(offsets, 4, num_tokens=20)

    example, offsets = (offsets_of(x, "cpu", torch.int32) for x in ([9, 3, 1], [0, 5, 12]))
    program = torch.export.export(Function(model), (example,))
    program = program.run_decompositions(c128.decompositions())
    assert our_ops(program.graph) == ""
    assert_same_bits(program.module()(offsets), model(offsets))


def test_every_op_that_a_program_can_hold_has_a_decomposition():
    forward_ops = {op.overload for op in KERNEL_OPS if op.launcher == "forward"}
    assert forward_ops <= c128.decompositions().keys()


def test_a_dense_batch_exports_with_both_sizes_free(target):
    layer, x = small_layer(target), random_tokens(600, target)
    shapes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    module = torch.export.export(layer, (x.view(2, 300, -1),), dynamic_shapes=shapes).module()
    for sequences in 1, 3, 10:
        assert_same_bits(module(x.view(sequences, -1, 64)), layer(x.view(sequences, -1, 64)))


def test_layers_that_share_a_batch_plan_once_in_eager_compiled_and_exported_code(target):
    kinds = ["sliding_attention"] + ["heavily_compressed_attention"] * 2
    model = Stack([small_layer(target, layer_type=kind) for kind in kinds])
    batch = batch_of([130, 70], target)
    planner = plan.kernel.module(target.backend)
    with spy(planner, "forward") as launcher:
        expected = model(*batch)
    assert launcher.call_count == 1

    recorder, program = EagerAndRecordGraphs(), export(model, target)
    assert_same_bits(torch.compile(model, fullgraph=True, backend=recorder)(*batch), expected)
    assert_same_bits(program.module()(*batch), expected)
    assert our_ops(recorder.graphs[0].graph) == our_ops(program.graph)
    assert_expected_inline(
        our_ops(program.graph),
        """plan attention_forward compress_forward attention_forward compress_forward attention_forward""",  # noqa: E501
    )


@pytest.mark.slow
def test_an_aotinductor_package_is_right_on_other_lengths(target, tmp_path):
    layer, batches = small_layer(target), [batch_of(lengths, target) for lengths in UNSEEN]
    with torch.no_grad():
        path = aoti_compile_and_package(export(layer, target), package_path=str(tmp_path / "a.pt2"))
    package = aoti_load_package(path)
    assert_as_good_as_eager([package(*batch) for batch in batches], layer, batches)


@pytest.mark.slow
def test_the_example_exports_three_ways(tmp_path):
    process = python(ROOT / "examples" / "export.py", tmp_path, "--device", "cpu")
    assert process.returncode == 0, process.stderr
    errors = dict(re.findall(r"^(\S+) +differs from eager by (\S+)$", process.stdout, re.M))
    assert errors.keys() == {file.name for file in tmp_path.iterdir()}
    assert len(errors) == 3
    assert all(float(error) < 2 * torch.finfo(torch.float32).eps for error in errors.values())
