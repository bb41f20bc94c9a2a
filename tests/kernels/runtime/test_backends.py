"""The choice of a backend."""

import importlib.util
import inspect
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from torch._subclasses import FakeTensorMode

import c128_inductor as c128
from c128_inductor._ops.compressor import compress_backward, compress_forward
from c128_inductor._ops.registry import KERNEL_OPS
from c128_inductor.kernels.compressor.compress import torch as torch_backend
from c128_inductor.kernels.runtime import backends
from tests.support.harness import python

KV, APE = torch.randn(1, 8, 4, requires_grad=True), torch.randn(4, 4)


@pytest.fixture
def picky(monkeypatch):
    """A second backend of the compressor, which serves fp32 alone and notes its launches."""
    module = ModuleType("c128_inductor.kernels.compressor.compress.picky")
    module.launches = []
    module.declines = lambda x: None if x.kv.dtype == torch.float32 else f"it is {x.kv.dtype}"

    def noted(name):
        def launch(*inputs, **outputs):
            module.launches.append(name)
            getattr(torch_backend, name)(*inputs, **outputs)

        return launch

    module.forward, module.backward = noted("forward"), noted("backward")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(backends.BACKENDS, "picky", None)
    for op in compress_forward, compress_backward:
        monkeypatch.setitem(vars(op.kernel), "backends", ("picky", "torch"))
    monkeypatch.setattr(backends, "_import", backends._import.__wrapped__)
    monkeypatch.setattr(backends, "_best_modules", {})
    return module


def test_the_best_backend_that_supports_the_call_serves_it(picky):
    c128.compress(KV.double(), KV.double(), APE)
    assert picky.launches == []
    c128.compress(KV, KV, APE).sum().backward()
    assert picky.launches == ["forward", "backward"]
    c128.compress(KV.double(), KV.double(), APE)  # it is asked again after it has served
    assert picky.launches == ["forward", "backward"]


def test_a_forced_backend_serves_the_backward_too_and_ends_with_its_block(picky):
    with c128.use_backend("torch"):
        entries = c128.compress(KV, KV, APE)
    entries.sum().backward()
    assert picky.launches == []
    c128.compress(KV, KV, APE)
    assert picky.launches == ["forward"]


def test_blocks_of_two_threads_may_end_in_the_order_that_they_began():
    first, second = c128.use_backend("triton"), c128.use_backend("torch")
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        between = backends.forced_backend
        other_thread.submit(second.__exit__, None, None, None).result()
    assert (between, backends.forced_backend) == ("torch", None)


def test_compiled_code_follows_the_forced_backend(picky):
    compiled = torch.compile(c128.compress, fullgraph=True, backend="aot_eager")
    compiled(KV, KV, APE)
    with c128.use_backend("torch"):
        compiled(KV, KV, APE)
    assert picky.launches == ["forward"]


def test_a_forced_backend_that_cannot_serve_says_why():
    message = "the cuda backend cannot serve plan: it needs cuda tensors, and these are on cpu"
    with c128.use_backend("cuda"), pytest.raises(backends.BackendDeclinedError, match=message):
        c128.compress(KV, KV, APE)


def test_an_unknown_backend_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"one of \[.*'torch'\], got 'fast'"):
        c128.use_backend("fast").__enter__()


def test_falling_to_torch_on_a_gpu_warns_once_with_the_reason(picky):
    with FakeTensorMode():
        x = torch.empty(8, 4, device="cuda", dtype=torch.float64)
    inputs = compress_forward.record(kv=x, score=x, ape=x, table=x, overlap=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert compress_forward.kernel.launcher_module(inputs) is torch_backend
    assert [str(warning.message) for warning in caught] == [
        "c128: compress runs on the slow torch backend (picky: it is torch.float64)"
    ]


def test_importing_loads_no_toolchain_no_inductor_and_no_cuda_context():
    script = """if True:
        import sys, torch
        before = set(sys.modules)
        import c128_inductor
        heavy = {"torch._inductor", "torch._dynamo", "triton", "tvm_ffi", "transformers"}
        print(sorted(heavy & (set(sys.modules) - before)), torch.cuda.is_initialized())"""
    assert python("-c", script).stdout == "[] False\n"


def test_an_eager_step_does_not_import_the_compiler():
    script = """if True:
        import sys, torch, c128_inductor as c128
        config = c128.nn.AttentionConfig(hidden_size=8, head_dim=16, q_lora_rank=4, o_lora_rank=4)
        c128.nn.CompressedAttention(config)(torch.randn(1, 130, 8)).sum().backward()
        print("torch._dynamo" in sys.modules)"""
    assert python("-c", script).stdout == "False\n"


@pytest.mark.parametrize("op", KERNEL_OPS, ids=lambda op: op.overload.name())
def test_every_backend_takes_the_arguments_of_its_op(op):
    """A machine without a GPU calls most of them in no other test."""
    arguments = op.bind([])
    keywords = op.for_launcher(arguments.others) | dict.fromkeys(op.outputs)
    for backend in op.kernel.backends:
        if backend in ("triton", "tilelang") and not importlib.util.find_spec(backend):
            continue
        module = op.kernel.module(backend)
        inspect.signature(module.declines).bind(arguments.inputs)
        assert hasattr(module, "library") == (backend in backends.COMPILED)
        inspect.signature(getattr(module, op.launcher)).bind(arguments.inputs, **keywords)
