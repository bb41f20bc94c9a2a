"""Compiles a TileLang program into a library. TileLang is imported on first use, which takes
seconds and can fail on a mismatched library."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.torch_version import TorchVersion

from c128_inductor.kernels.runtime.library import KERNELS, CompileError, Library

if TYPE_CHECKING:
    import tvm_ffi

OLDEST = "0.1.16"


@dataclass(frozen=True)
class TileLangLibrary(Library):
    """Of `program(*arguments)`. Its `main` takes the program's parameters, and its log is the CUDA
    source."""

    stem: str
    program: Callable[..., Any]
    arguments: tuple[Any, ...]
    passes: tuple[tuple[str, bool], ...] = ()

    @property
    def name(self) -> str:
        return self.stem

    def ingredients(self) -> Any:
        return _sources(), self.arguments, importlib.metadata.version("tilelang")

    def compile(self, arch: str, file: Path) -> str:
        if reason := why_unavailable():
            raise CompileError(f"cannot build {self.name}: {reason}")
        import tilelang

        program, target = self.program(*self.arguments), {"kind": "cuda", "arch": f"sm_{arch}"}
        kernel = tilelang.compile(program, target=target, pass_configs=dict(self.passes))
        kernel.export_library(str(file))
        return kernel.get_kernel_source()

    def load(self, device: torch.device) -> tvm_ffi.Module:
        import tilelang  # noqa: F401 (for its runtime, which the library calls)

        return super().load(device)


@functools.cache
def why_unavailable() -> str | None:
    """Why the installed TileLang cannot be used, or None if it can."""
    try:
        if TorchVersion(version := importlib.metadata.version("tilelang")) < OLDEST:
            return f"TileLang is {version}, and {OLDEST} or later is needed"
        importlib.import_module("tilelang")
    except Exception as error:  # its native libraries raise all kinds
        return f"TileLang failed to import: {type(error).__name__}: {error}"
    return None


@functools.cache
def _sources() -> str:
    """A hash of all that a program may be written with."""
    files = sorted(file for kind in ("py", "cuh") for file in KERNELS.rglob(f"*.{kind}"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
