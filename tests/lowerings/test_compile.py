"""`torch.compile` and the code that Inductor generates."""

import ast
import re
import shutil
from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.nested import nested_tensor_from_jagged

import c128_inductor as c128
from c128_inductor import lowerings
from c128_inductor.kernels.runtime import backends
from tests.support.harness import (
    ROOT,
    assert_layer_matches,
    assert_same_bits,
    offsets_of,
    pipeline,
    python,
    random_inputs,
    random_tokens,
    run,
    run_layer,
    small_layer,
)


def launches(sources):
    return re.findall(r"^ +c128_(\w+\.\w+)\(", "\n".join(sources), re.MULTILINE)


def buffers(node):
    return set(re.findall(r"\bbuf\d+\b", ast.unparse(node)))


def test_the_generated_code_calls_the_launchers_for_any_lengths(target):
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=True)

    def check(lengths, offsets):
        inputs = random_inputs(sum(lengths), target.device, target.dtype)
        offsets.copy_(offsets_of(lengths, target.device))
        results = run(partial(compiled, offsets=offsets), inputs)
        assert_same_bits(results, run(partial(pipeline, offsets=offsets), inputs))

    offsets = offsets_of([0, 0], target.device)
    _, sources = run_and_get_code(check, [128, 130], offsets)
    assert set(launches(sources)) == {f"plan_{target.backend}.forward"} | {
        f"{op}_{target.backend}.{launcher}"
        for op in ("compress", "compressed")
        for launcher in ("forward", "backward")
    }
    assert not re.search(r"= torch\.ops\.c128", "\n".join(sources))
    with torch.compiler.set_stance("fail_on_recompile"):
        check([1, 257], offsets)
        check([5, 9], offsets)
        check([700, 3, 90], offsets_of([0, 0, 0], target.device))


def test_a_jagged_batch_trains_in_one_graph_that_copies_nothing_as_large_as_q(target):
    layer = small_layer(target)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)

    def check(lengths):
        x, offsets = random_tokens(sum(lengths), target), offsets_of(lengths, target.device)
        ours = run_layer(
            layer, lambda x: compiled(nested_tensor_from_jagged(x, offsets)).values(), x
        )
        assert_layer_matches(ours, layer, lengths, x)

    _, sources = run_and_get_code(check, [3, 130, 77])
    with torch.compiler.set_stance("fail_on_recompile"):
        check([300, 0, 1, 129])

    # Forward q and out, backward their gradients: only BLAS and the launchers touch them.
    for source, large in zip(sources, [("q", "out"), ("grad_out", "grad_q")], strict=True):
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
        (launch,) = (
            call for call in calls if re.match(r"c128_compressed_\w+\.\w+ward", ast.unparse(call))
        )
        arguments = {k.arg: k.value for k in launch.args[0].keywords + launch.keywords}
        wide = set.union(*(buffers(arguments[key]) for key in large))
        fused = [call for call in calls if re.match("cpp_fused|triton_", ast.unparse(call))]
        assert fused
        assert len(wide) == 2
        assert not any(buffers(call) & wide for call in fused)


def test_a_graph_may_return_the_new_ragged_dimension(target):
    offsets = offsets_of([128, 256], target.device)
    inputs = random_inputs(384, target.device, target.dtype)

    def entries_by(compress, kv, score, ape):
        entries = compress(*(nested_tensor_from_jagged(x, offsets) for x in (kv, score)), ape)
        assert [len(sequence) for sequence in entries.unbind()] == [1, 2]
        return entries.values()

    inputs = {name: inputs[name] for name in ("kv", "score", "ape")}
    results = run(partial(entries_by, torch.compile(c128.compress, fullgraph=True)), inputs)
    assert_same_bits(results, run(partial(entries_by, c128.compress), inputs))


def test_layers_that_share_a_batch_plan_once(target):
    def model(q, offsets):
        batch = c128.Batch(offsets, q.shape[0])
        for _ in range(3):
            q = c128.compressed_attention(q, q[:, 0], offsets=batch)
        return q

    q = random_inputs(200, target.device, target.dtype)["q"]
    offsets = offsets_of([130, 70], target.device)
    out, sources = run_and_get_code(torch.compile(model, fullgraph=True), q, offsets)
    assert launches(sources) == [
        f"{op}_{target.backend}.forward" for op in ["plan"] + ["compressed"] * 3
    ]
    assert_same_bits(out, model(q, offsets))


def test_the_launchers_read_and_write_inductors_buffers_in_place():
    """kv and score are halves of one tensor, the keys a slice of q, and none is copied."""

    def model(q, both, ape, offsets):
        batch = c128.Batch(offsets, len(q), ratios=[4])
        entries = c128.compress(*both.chunk(2, dim=1), ape, offsets=batch)
        return c128.compressed_attention(q, q[:, 0], entries, offsets=batch, ratio=4, scale=1.0)

    inputs = torch.randn(9, 2, 8), torch.randn(9, 16), torch.randn(4, 8), torch.tensor([0, 9])
    with c128.use_backend("torch"):
        out, (source,) = run_and_get_code(torch.compile(model, fullgraph=True), *inputs)
    assert_same_bits(out, model(*inputs))
    calls = re.findall(r"^ +((?:c128_|cpp_fused|buf\d+ = torch\.ops).*)", source, re.MULTILINE)
    assert_expected_inline(
        "\n".join(calls).replace("reinterpret_tensor", "view"),
        """\
c128_plan_torch.forward(c128_plan_inputs.Inputs(offsets=arg1_1, lengths=None, rows=9, ratio=4, name='offsets'), table=buf0)
c128_compress_torch.forward(c128_compress_inputs.Inputs(kv=view(arg2_1, (9, 8), (16, 1), 0), score=view(arg2_1, (9, 8), (16, 1), 8), ape=arg3_1, table=buf0, overlap=False, out_dtype='float32'), entries=buf3)
c128_compressed_torch.forward(c128_compressed_inputs.Inputs(scale=1.0, sink=None, cos=None, sin=None, ratio=4, window=128, q_norm_eps=None, indices=None, q=arg0_1, kv=view(arg0_1, (9, 8), (16, 1), 0), entries=buf3, table=buf0), out=buf6, lse=buf7)""",  # noqa: E501
    )


def test_a_compiled_call_of_a_front_op_follows_the_forced_backend():
    kv, ape = torch.randn(1, 8, 4), torch.randn(4, 4)
    for call in (
        lambda: torch.ops.c128.compress(kv, kv, ape),
        lambda: torch.ops.c128.compressed_attention(kv[:, :, None], kv),
    ):
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
        compiled()
        with c128.use_backend("cuda"), pytest.raises(RuntimeError, match="cuda backend cannot"):
            compiled()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same_bits(compiled(), call())


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (lowerings, "_fingerprint", lambda: "edited"),
        (backends, "forced_backend", "tilelang"),
        (backends, "faults_met", {"it broke"}),
    ],
    ids=["source", "forced backend", "toolchain"],
)
def test_a_change_misses_the_caches_forward_and_backward(
    monkeypatch, tmp_path, module, name, value
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    kv = torch.randn(8, 4, requires_grad=True)
    score, ape, table = torch.randn(8, 4), torch.randn(4, 4), torch.tensor([[0, 8, 0, 0, 0]]).int()

    def pool():
        return torch.ops.c128.compress_forward(kv, score, ape, table, 2, "float32", False, "torch")

    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(pool, fullgraph=True)().sum().backward()
        return counters["inductor"]["fxgraph_cache_hit"]

    assert [hits(), hits()] == [0, 2]
    monkeypatch.setattr(module, name, value)
    assert hits() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name"),
    [("kernels/compressor/shared/torch_pooling.py", "pool"), ("lowerings/loops.py", "_formula")],
)
def test_an_edited_kernel_or_lowering_runs_in_the_next_process(tmp_path, file, name):
    package = shutil.copytree(ROOT / "c128_inductor", tmp_path / "c128_inductor")
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, c128_inductor as c128\n"
        "x = torch.ones(1, 4, 1).double()\n"  # whose loops are traced from the kernel's formula
        "print(torch.compile(c128.compress)(x, x, x[0]).item())"
    )
    assert python(script).stdout == "1.0\n"
    with (package / file).open("a") as source:
        source.write(f"{name} = lambda *inputs, old={name}: -old(*inputs)\n")
    assert python(script).stdout == "-1.0\n"


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "gib"), [(8192, 4.5), (131_072, 64)])
def test_the_flash_layer_trains_within_its_memory(fast_gpu, tokens, gib):
    if torch.cuda.mem_get_info()[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB free on the GPU")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.device(fast_gpu):
        layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig()).bfloat16()
        x = torch.randn(tokens, 4096, dtype=torch.bfloat16, requires_grad=True)
    y = torch.compile(layer, fullgraph=True)(x, offsets_of([tokens], fast_gpu))
    y.backward(y.detach())
    assert torch.cuda.max_memory_allocated() - before < gib * 2**30
    assert x.grad.isfinite().all()
