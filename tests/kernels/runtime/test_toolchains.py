"""A toolchain that is missing, too old or broken leads to Triton, with one warning that says why.

The GPU is pretended. The compilers are the machine's own, and so is the driver or its absence.
"""

import importlib.metadata
import shutil
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from c128_inductor._ops.planning import chunks, plan
from c128_inductor.kernels.runtime import backends, nvcc, toolkit
from tests.support.builds import needs_nvcc
from tests.support.targets import GPUS, pretending_to_be
from tests.support.toolchains import forget_toolchain, hide_nvcc

pytestmark = needs_nvcc
pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("C128_CACHE_DIR", str(tmp_path / "cache"))
    forget_toolchain()
    with pretending_to_be(GPUS["sm_86"]):
        yield
    forget_toolchain()


@pytest.fixture
def willing_driver(monkeypatch):
    probe = SimpleNamespace(why_refused=lambda device: None)
    monkeypatch.setattr(nvcc, "ctypes", SimpleNamespace(CDLL=lambda file: probe, c_char_p=None))


def calls():
    """One op has a `cuda` backend, and the other a `tilelang` one."""
    with FakeTensorMode():
        offsets = torch.empty(3, device="cuda", dtype=torch.int32)
    return {
        plan: plan.record(offsets=offsets, lengths=None, rows=100, ratio=128),
        chunks: chunks.record(offsets=offsets, chunk_size=64, tokens=100),
    }


def assert_served(expected, warning=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        modules = [op.kernel.launcher_module(x) for op, x in 2 * [*calls().items()]]
    assert [module.__name__.rpartition(".")[2] for module in modules] == 2 * expected
    assert [warning in str(x.message) for x in caught] == ([True] if warning else []), caught


def script(folder, name, text):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)
    return folder / name


def test_a_whole_toolchain_serves(willing_driver):
    assert_served(["cuda", "tilelang"])


def test_no_nvcc(monkeypatch):
    hide_nvcc(monkeypatch)
    assert_served(["triton"] * 2, "in place of faster ones, since nvcc was not found")
    with pytest.raises(backends.BackendDeclinedError, match="plan: nvcc was not found"):
        plan.kernel.choose(calls()[plan], "cuda")


def test_no_nvcc_and_no_triton(monkeypatch):
    hide_nvcc(monkeypatch)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="nvcc was not found.*; triton: Triton failed to import"):
        assert plan.kernel.launcher_module(calls()[plan]).__name__.endswith(".torch")


def test_no_nvcc_and_a_cache_that_has_one_of_the_kernels(willing_driver, monkeypatch):
    for library in nvcc.probe("86"), *plan.kernel.libraries("cuda", calls()[plan]):
        library.build("86")
    hide_nvcc(monkeypatch)
    assert_served(["cuda", "triton"], "nvcc was not found")


@pytest.mark.parametrize(
    ("text", "warning"),
    [("echo V11.8.89", "nvcc is 11.8.89, and 12.5 or later"), ("exit 1", "gives no version")],
)
def test_an_old_or_broken_nvcc(tmp_path, monkeypatch, text, warning):
    script(tmp_path / "bin", "nvcc", text)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert_served(["triton"] * 2, warning)


def test_no_cpp_compiler(monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", "absent++")
    assert_served(["triton"] * 2, "absent++ was not found")


def test_a_cpp_compiler_that_fails(tmp_path, monkeypatch):
    compiler = script(tmp_path, "g++", "echo 'fatal error: no cc1plus' >&2; exit 1")
    monkeypatch.setenv("NVCC_CCBIN", str(compiler))
    assert_served(["triton"] * 2, "failed to build: fatal error: no cc1plus")


def test_an_architecture_that_nvcc_lacks():
    with pretending_to_be(GPUS["sm_86"]._replace(capability=(99, 9))):
        assert_served(["triton"] * 2, "Unsupported gpu architecture 'compute_999'")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this driver works")
def test_a_driver_that_is_too_old():
    with pretending_to_be(GPUS["sm_90"]):
        assert_served(["triton"] * 2, "the driver refused a small kernel")


def test_no_tvm_ffi(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    assert_served(["triton"] * 2, "apache-tvm-ffi is not installed")


def test_a_tilelang_that_fails_to_import(willing_driver, monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", None)
    assert_served(["cuda", "triton"], "TileLang failed to import")


def test_the_tilelang_that_serving_engines_pin(willing_driver, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1.12")
    assert_served(["cuda", "triton"], "TileLang is 0.1.12, and 0.1.16 or later is needed")


def test_pips_nvcc_is_found(tmp_path, monkeypatch):
    nvcc_of_pip = script(tmp_path / "nvidia" / "cu13" / "bin", "nvcc", "echo V13.0.88")
    (record := tmp_path / "nvidia_cuda_nvcc-13.0.88.dist-info").mkdir()
    (record / "RECORD").write_text("nvidia/cu13/bin/nvcc,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("nvcc") is None and toolkit.find_nvcc() == str(nvcc_of_pip)
