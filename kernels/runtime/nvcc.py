"""Compiles a CUDA source into a tvm-ffi module on first use, and keeps it in memory and on disk.

The cache is `$C128_CACHE_DIR`, by default `~/.cache/c128_inductor`. A library is named after all
that went into it and after no path, so the folder can be filled on one machine and used on another.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from filelock import FileLock

from c128_inductor.kernels.runtime.device import properties_of, why_not_hopper

if TYPE_CHECKING:
    import tvm_ffi

Define = int | str | torch.dtype

KERNELS = Path(__file__).parents[1]
HOPPER = "90a"  # wgmma needs the "a" target
OLDEST_NVCC = (12, 5)  # for constant strings in inline PTX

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
    "-O0",  # of the host's glue alone: -O3 would double the time that a build takes
    "-lineinfo",
    "--expt-relaxed-constexpr",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "-Xlinker=--strip-all",
    "-Xptxas=-v",
)

_log = logging.getLogger(__name__)


class CompileError(RuntimeError):
    """nvcc is missing or rejected a source."""


@functools.cache
def load(source: Path, device: torch.device | None = None, /, **defines: Define) -> tvm_ffi.Module:
    """The functions that `source` exports, built for `device` (by default the current one)."""
    import tvm_ffi

    return tvm_ffi.load_module(build(source, arch_of(device), **defines))


def arch_of(device: torch.device | None) -> str:
    """What follows `sm_` in the target of `device`, by default the current one."""
    device = device or torch.device("cuda", torch.cuda.current_device())
    return "{}{}".format(*properties_of(device).capability) if why_not_hopper(device) else HOPPER


def build(
    source: Path, arch: str = HOPPER, extra_flags: Sequence[str] = (), /, **defines: Define
) -> Path:
    """The cached library of `source`, compiled now if need be. It takes no GPU.

    Each define becomes a macro, and a dtype its C type. The macros reach CUDA's own headers too,
    so a name as short as `T` breaks them. ptxas's report lies beside the library, as a `.log`.
    """
    if reason := why_unavailable():
        raise CompileError(f"cannot build {source.name}: {reason}")
    flags = [
        *_FLAGS,
        *extra_flags,
        f"-gencode=arch=compute_{arch},code=sm_{arch}",
        f"-cudart={_runtime_linkage()}",
        *(f"-D{name}={_macro(value)}" for name, value in sorted(defines.items())),
    ]
    library = cache_dir() / f"{source.stem}-{_fingerprint(source, flags)}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(source, flags, library)
    return library


def cache_dir() -> Path:
    """The folder that holds the compiled libraries."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("C128_CACHE_DIR") or user_cache / "c128_inductor").expanduser()


@functools.cache
def why_unavailable() -> str | None:
    """Why CUDA kernels cannot be built on this machine, or None if they can."""
    if sys.platform != "linux":
        return "the CUDA kernels are built on Linux only"
    if torch.version.hip:
        return "this PyTorch is built for ROCm"
    if importlib.util.find_spec("tvm_ffi") is None:
        return "apache-tvm-ffi is not installed"
    if _find_nvcc() is None:
        return "nvcc was not found in $CUDA_HOME/bin, on the PATH or in /usr/local/cuda/bin"
    if not nvcc_version():
        return f"`{_find_nvcc()} --version` gives no version"
    if nvcc_version() < OLDEST_NVCC:
        return f"nvcc is {_dotted(nvcc_version())}, and {_dotted(OLDEST_NVCC)} or later is needed"
    return None


@functools.cache
def nvcc_version() -> tuple[int, ...]:
    """For example (13, 0, 88); empty if there is no nvcc that runs."""
    if (nvcc := _find_nvcc()) is None:
        return ()
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", banner.stdout)
    return tuple(map(int, found.groups())) if found else ()


def _find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    places = [home and f"{home}/bin", os.environ.get("PATH"), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, places)))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def _runtime_linkage() -> str:
    """Shares the CUDA runtime that PyTorch has loaded if it fits: a copy is 1 MB a library."""
    fits = (torch.version.cuda or "").startswith(f"{nvcc_version()[0]}.")
    return "shared" if fits else "static"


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


def _fingerprint(source: Path, flags: list[str]) -> str:
    import tvm_ffi

    texts = [file.read_bytes() for file in _with_headers(source)]
    inputs = (texts, flags, nvcc_version(), tvm_ffi.__version__, os.uname().machine)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]


@functools.cache
def _announce(folder: Path) -> None:
    _log.warning("c128_inductor is compiling CUDA kernels. They are kept in %s.", folder)


def _compile(source: Path, flags: list[str], library: Path) -> None:
    """The library appears by a rename, so a killed compile leaves no half of one."""
    from tvm_ffi import libinfo

    _announce(library.parent)
    folders = (KERNELS, libinfo.find_include_path(), libinfo.find_dlpack_include_path())
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="partial-") as scratch:
        partial = Path(scratch, library.name)
        command = [str(_find_nvcc()), *flags, *(f"-I{folder}" for folder in folders)]
        command += [str(source), "-o", str(partial)]
        nvcc = subprocess.run(command, capture_output=True, text=True, check=False)
        report = nvcc.stdout + nvcc.stderr
        if nvcc.returncode != 0:
            raise CompileError(f"nvcc failed on {source.name}:\n{' '.join(command)}\n{report}")
        library.with_suffix(".log").write_text(report, encoding="utf-8")
        partial.replace(library)
