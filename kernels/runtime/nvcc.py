"""Compiles a CUDA source into a library, and tries whether the toolchain and the driver work."""

import ctypes
import functools
import importlib.util
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from c128_inductor.kernels.runtime import toolkit
from c128_inductor.kernels.runtime.library import HOPPER, KERNELS, CompileError, Library, arch_of

Define = int | str | torch.dtype

C_TYPES = {
    torch.float32: "float",
    torch.bfloat16: "__nv_bfloat16",
    torch.float16: "__half",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
}

# Libraries built from one source share their symbols' names, so all but the exports are hidden.
_FLAGS = (
    "-std=c++20",
    "-O1",  # of the host's glue alone: -O0 adds 5 µs to a call, and -O3 doubles a build's time
    "-lineinfo",
    "--expt-relaxed-constexpr",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xlinker=--strip-all",
    "-Xptxas=-v",
)


@dataclass(frozen=True)
class CudaLibrary(Library):
    """Its log is ptxas's report."""

    source: Path
    defines: tuple[tuple[str, str], ...]
    flags: tuple[str, ...]

    @property
    def name(self) -> str:
        return "_".join(dict.fromkeys([self.source.parent.name, self.source.stem]))

    def ingredients(self) -> Any:
        import tvm_ffi

        texts = [file.read_bytes() for file in _with_headers(self.source)]
        return texts, self._flags(), tvm_ffi.__version__, _torchs_runtime()

    def compile(self, arch: str, file: Path) -> str:
        from tvm_ffi import libinfo

        folders = KERNELS, libinfo.find_include_path(), libinfo.find_dlpack_include_path()
        command = [str(toolkit.find_nvcc()), *self._flags(), *(f"-I{x}" for x in folders)]
        command += [f"-gencode=arch=compute_{arch},code=sm_{arch}", *_runtime_flags()]
        command += [str(self.source), "-o", str(file)]
        nvcc = subprocess.run(command, capture_output=True, text=True, check=False)
        report = nvcc.stdout + nvcc.stderr
        if nvcc.returncode != 0:
            raise CompileError(f"nvcc failed on {self.source.name}:\n{' '.join(command)}\n{report}")
        return report

    def _flags(self) -> list[str]:
        return [*_FLAGS, *self.flags, *(f"-D{name}={text}" for name, text in sorted(self.defines))]


def library(source: Path, flags: Sequence[str] = (), /, **defines: Define) -> CudaLibrary:
    """Each define becomes a macro, and a dtype its C type. The macros reach CUDA's own headers too,
    so a name as short as `T` breaks them."""
    macros = tuple((name, _macro(value)) for name, value in defines.items())
    return CudaLibrary(source, macros, tuple(flags))


def probe(arch: str) -> CudaLibrary:
    return library(Path(__file__).with_name("probe.cu"), C128_IS_HOPPER=arch == HOPPER)


@functools.cache
def why_unsupported() -> str | None:
    """Why no library can be loaded here, even from the cache."""
    if sys.platform != "linux":
        return "the CUDA kernels are built on Linux only"
    if torch.version.hip:
        return "this PyTorch is built for ROCm"
    if importlib.util.find_spec("tvm_ffi") is None:
        return "apache-tvm-ffi is not installed"
    return None


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    """Why no library runs on this device: the probe cannot be built, or the driver refuses it."""
    if reason := why_unsupported():
        return reason
    arch = arch_of(device)
    try:
        why_refused = ctypes.CDLL(str(probe(arch).build_for(device))).why_refused
    except (CompileError, OSError) as error:
        lines = str(error).strip().splitlines()
        cause = next((x for x in lines[2:] if re.search("error|fatal|cannot", x)), lines[-1])
        return toolkit.why_missing() or f"a small kernel for sm_{arch} failed to build: {cause}"
    why_refused.restype = ctypes.c_char_p
    refusal = why_refused(device.index or 0)
    return refusal and f"the driver refused a small kernel: {refusal.decode()}"


def _torchs_runtime() -> str:
    """The major version of the CUDA runtime that PyTorch has loaded, if any."""
    return (torch.version.cuda or "").partition(".")[0]


def _runtime_flags() -> list[str]:
    """Shares PyTorch's CUDA runtime if it fits: a copy is 1 MB a library. pip's toolkit has that
    runtime only under its versioned name."""
    major = str(toolkit.version()[0])
    shared = ["-cudart=none", f"-l:libcudart.so.{major}"] if major == _torchs_runtime() else []
    return [f"-L{toolkit.library_folder()}", *shared]


def _macro(value: Define) -> str:
    if isinstance(value, torch.dtype):
        return C_TYPES[value]
    return value if isinstance(value, str) else str(int(value))


def _with_headers(source: Path) -> list[Path]:
    """`source` and each file that it reaches through `#include "..."`, under any `#if`."""
    files = [source.resolve()]
    for file in files:
        for name in re.findall(r'#\s*include\s*"([^"]+)"', file.read_text(encoding="utf-8")):
            places = ((folder / name).resolve() for folder in (file.parent, KERNELS))
            header = next(filter(Path.exists, places), None)
            if header and header not in files:
                files.append(header)
    return files
