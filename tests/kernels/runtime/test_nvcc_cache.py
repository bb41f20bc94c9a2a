"""The cache of compiled libraries, against a stand-in for nvcc that takes no time."""

import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from c128_inductor.kernels.runtime import nvcc

pytest.importorskip("tvm_ffi")

# It records each compile, and writes its library in two halves with a pause between them.
FAKE_NVCC = """#!/bin/sh
if [ "$1" = --version ]; then echo "Cuda compilation tools, V${VERSION:-13.0.88}"; exit; fi
echo "$@" >>"$CUDA_HOME/compiles"
if [ -n "$COMPLAINT" ]; then echo "$COMPLAINT" >&2; exit 1; fi
for library; do :; done
printf half >"$library"
touch "$CUDA_HOME/paused"
sleep "${PAUSE:-0}"
printf " and half" >>"$library"
echo "ptxas info: Used 32 registers" >&2
"""
WHOLE = "half and half"

forked = multiprocessing.get_context("fork")


def forget_toolchain():
    nvcc.why_unavailable.cache_clear()
    nvcc.nvcc_version.cache_clear()


@pytest.fixture(autouse=True)
def toolkit(tmp_path, monkeypatch):
    home = tmp_path / "cuda"
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "nvcc").write_text(FAKE_NVCC)
    (home / "bin" / "nvcc").chmod(0o755)
    (home / "compiles").touch()
    monkeypatch.setenv("CUDA_HOME", str(home))
    monkeypatch.setenv("C128_CACHE_DIR", str(tmp_path / "cache"))
    forget_toolchain()
    yield home
    forget_toolchain()


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "sources"
    folder.mkdir()
    (folder / "kernel.cu").write_text('#include "outer.cuh"\n')
    (folder / "outer.cuh").write_text('#if 0\n#  include "inner.cuh"\n#endif\n')
    (folder / "inner.cuh").write_text('#include "outer.cuh"\n')
    (folder / "unrelated.cuh").touch()
    return folder / "kernel.cu"


def compiles():
    return Path(os.environ["CUDA_HOME"], "compiles").read_text().splitlines()


def append_to(file):
    file.write_text(file.read_text() + "// edited\n")


def test_a_library_is_compiled_once_and_keeps_its_report(source, tmp_path):
    library = nvcc.build(source, ROWS=4, ELEMENT=torch.bfloat16)
    assert nvcc.build(source, ELEMENT=torch.bfloat16, ROWS=4) == library
    (command,) = compiles()
    assert "-DELEMENT=__nv_bfloat16 -DROWS=4" in command
    assert "code=sm_90a" in command
    assert library.parent == tmp_path / "cache"
    assert "32 registers" in library.with_suffix(".log").read_text()


@pytest.mark.parametrize("name", ["kernel.cu", "outer.cuh", "inner.cuh"])
def test_editing_anything_that_a_source_could_include_compiles_it_again(source, name):
    before = nvcc.build(source)
    append_to(source.with_name(name))
    assert nvcc.build(source) != before


def test_editing_another_header_does_not(source):
    before = nvcc.build(source)
    append_to(source.with_name("unrelated.cuh"))
    assert nvcc.build(source) == before


def test_defines_targets_flags_and_compilers_each_get_their_own_library(source, monkeypatch):
    libraries = {
        nvcc.build(source),
        nvcc.build(source, ROWS=1),
        nvcc.build(source, ROWS=2),
        nvcc.build(source, "80"),
        nvcc.build(source, nvcc.HOPPER, ["-use_fast_math"]),
    }
    monkeypatch.setenv("VERSION", "13.1.0")
    forget_toolchain()
    assert len(libraries | {nvcc.build(source)}) == 6


def test_a_cache_and_its_sources_can_move(source, tmp_path, monkeypatch):
    nvcc.build(source)
    moved = Path(shutil.move(source.parent, tmp_path / "moved sources"))
    monkeypatch.setenv("C128_CACHE_DIR", str(shutil.move(tmp_path / "cache", tmp_path / "moved")))
    assert nvcc.build(moved / source.name).read_text() == WHOLE
    assert len(compiles()) == 1


def test_it_says_once_that_it_is_compiling(source, caplog):
    nvcc.build(source, ROWS=1)
    nvcc.build(source, ROWS=2)
    assert sum("is compiling" in message for message in caplog.messages) == 1


def test_eight_processes_on_an_empty_cache_share_one_compile(source, monkeypatch):
    monkeypatch.setenv("PAUSE", "0.5")
    together = forked.Barrier(8)

    def build():
        together.wait()
        sys.exit(nvcc.build(source).read_text() != WHOLE)

    processes = [forked.Process(target=build) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(compiles()) == 1


def test_a_killed_compile_leaves_no_broken_library_and_no_lock(source, toolkit):
    def build_slowly():
        os.setsid()
        os.environ["PAUSE"] = "60"
        nvcc.build(source)

    process = forked.Process(target=build_slowly)
    process.start()
    while process.is_alive() and not (toolkit / "paused").exists():
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    assert nvcc.build(source).read_text() == WHOLE
    assert len(compiles()) == 2


def test_a_failure_shows_the_compilers_words_and_is_not_cached(source, monkeypatch):
    monkeypatch.setenv("COMPLAINT", "kernel.cu(1): error: expected a semicolon")
    with pytest.raises(nvcc.CompileError, match="expected a semicolon"):
        nvcc.build(source)
    monkeypatch.delenv("COMPLAINT")
    assert nvcc.build(source).read_text() == WHOLE


def test_an_old_nvcc_is_the_reason_given(source, monkeypatch):
    monkeypatch.setenv("VERSION", "11.8.89")
    with pytest.raises(nvcc.CompileError, match=r"nvcc is 11\.8\.89, and 12\.5 or later"):
        nvcc.build(source)


def test_a_missing_nvcc_is_the_reason_given(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *args, **kwargs: None)
    assert "nvcc was not found" in nvcc.why_unavailable()


def test_a_missing_tvm_ffi_is_the_reason_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    assert nvcc.why_unavailable() == "apache-tvm-ffi is not installed"
