"""The cache of compiled libraries, against a stand-in for nvcc that takes no time."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from c128_inductor.kernels.runtime import library as libraries
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import HOPPER, CompileError
from tests.support.targets import GPUS, pretending_to_be
from tests.support.toolchains import forget_toolchain, hide_nvcc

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

forked = multiprocessing.get_context("fork")


def build(source, arch=HOPPER, **defines):
    return nvcc.library(source, **defines).build(arch)


def is_whole(library):
    return library.read_bytes().startswith(b"half and half")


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
    library = build(source, ROWS=4, ELEMENT=torch.bfloat16)
    assert build(source, ELEMENT=torch.bfloat16, ROWS=4) == library
    (command,) = compiles()
    assert "-DELEMENT=__nv_bfloat16 -DROWS=4" in command
    assert "code=sm_90a" in command
    assert library.parent == tmp_path / "cache" / "nvcc-13.0.88"
    assert "32 registers" in library.with_suffix(".log").read_text()


@pytest.mark.parametrize("name", ["kernel.cu", "outer.cuh", "inner.cuh"])
def test_editing_anything_that_a_source_could_include_compiles_it_again(source, name):
    before = build(source)
    append_to(source.with_name(name))
    assert build(source) != before


def test_editing_another_header_does_not(source):
    before = build(source)
    append_to(source.with_name("unrelated.cuh"))
    assert build(source) == before


def test_defines_targets_flags_and_compilers_each_get_their_own_library(source, monkeypatch):
    libraries = {
        build(source),
        build(source, ROWS=1),
        build(source, ROWS=2),
        build(source, "80"),
        nvcc.library(source, ["-use_fast_math"]).build(),
    }
    monkeypatch.setenv("VERSION", "13.1.0")
    forget_toolchain()
    assert len(libraries | {build(source)}) == 6


def test_a_cache_and_its_sources_can_move(source, tmp_path, monkeypatch):
    build(source)
    (tmp_path / "elsewhere").mkdir()
    moved = Path(shutil.move(source.parent, tmp_path / "elsewhere"))
    monkeypatch.setenv("C128_CACHE_DIR", str(shutil.move(tmp_path / "cache", tmp_path / "moved")))
    assert is_whole(build(moved / source.name))
    assert len(compiles()) == 1


def test_it_says_once_that_it_is_compiling(source, caplog):
    build(source, ROWS=1)
    build(source, ROWS=2)
    assert sum("is compiling" in message for message in caplog.messages) == 1


def test_eight_processes_on_an_empty_cache_share_one_compile(source, monkeypatch):
    monkeypatch.setenv("PAUSE", "0.5")
    together = forked.Barrier(8)

    def build_at_once():
        together.wait()
        sys.exit(not is_whole(build(source)))

    processes = [forked.Process(target=build_at_once) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert len(compiles()) == 1


def test_a_missing_library_starts_those_that_are_forecast(source, monkeypatch):
    first, *others = [nvcc.library(source, ROWS=rows) for rows in range(3)]
    together, compile_one = threading.Barrier(3, timeout=30), nvcc.CudaLibrary.compile
    monkeypatch.setattr(
        nvcc.CudaLibrary, "compile", lambda *x: [together.wait(), compile_one(*x)][1]
    )
    monkeypatch.setattr(libraries, "forecasts", [lambda device: [first, *others]])
    with pretending_to_be(GPUS["sm_90"]), ThreadPoolExecutor(2) as builders:
        monkeypatch.setattr(libraries, "_builders", lambda: builders)
        assert all(is_whole(x.build_for(torch.device("cuda"))) for x in [first, *others])
        assert len(compiles()) == 3
        monkeypatch.setattr(libraries, "forecasts", [lambda device: pytest.fail("it was asked")])
        assert is_whole(first.build_for(torch.device("cuda")))


def test_a_killed_compile_leaves_no_broken_library_lock_or_scratch(source, toolkit):
    def build_slowly():
        os.setsid()
        os.environ["PAUSE"] = "60"
        build(source)

    process = forked.Process(target=build_slowly)
    process.start()
    while process.is_alive() and not (toolkit / "paused").exists():
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.join()
    assert is_whole(library := build(source))
    assert len(compiles()) == 2
    assert not [*library.parent.glob("*.partial")]


def test_a_failure_shows_the_compilers_words_and_is_not_cached(source, monkeypatch):
    monkeypatch.setenv("COMPLAINT", "kernel.cu(1): error: expected a semicolon")
    with pytest.raises(CompileError, match="expected a semicolon"):
        build(source)
    monkeypatch.delenv("COMPLAINT")
    assert is_whole(build(source))


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[: len(x) // 2], lambda x: b"", lambda x: bytes(len(x)), lambda x: b"H" + x[1:]],
    ids=["cut", "empty", "zeros", "one byte"],
)
def test_a_damaged_library_is_built_again(source, damage):
    library = build(source)
    library.write_bytes(damage(library.read_bytes()))
    assert build(source) == library and is_whole(library)
    assert len(compiles()) == 2


def test_a_cache_that_cannot_be_made_leads_to_a_temporary_one_and_a_warning(source, monkeypatch):
    monkeypatch.setenv("C128_CACHE_DIR", str(source / "under a file"))
    with pytest.warns(UserWarning, match="under a file.* cannot be written") as caught:
        assert all(is_whole(build(source, ROWS=rows)) for rows in (1, 2, 1))
    assert (len(caught), len(compiles())) == (1, 2)


def test_without_nvcc_the_newest_ones_libraries_are_only_read(source, tmp_path, monkeypatch):
    for version in "13.9.1", "13.10.2":
        monkeypatch.setenv("VERSION", version)
        forget_toolchain()
        newest = build(source)
    for file in (tmp_path / "cache").rglob("*.lock"):
        file.unlink(missing_ok=True)
    before = sorted((tmp_path / "cache").rglob("*"))
    hide_nvcc(monkeypatch)
    assert build(source) == newest
    with pytest.raises(CompileError, match="nvcc was not found"):
        build(source, ROWS=1)
    assert sorted((tmp_path / "cache").rglob("*")) == before
