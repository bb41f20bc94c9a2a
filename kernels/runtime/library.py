"""A shared library of kernels, which is compiled on first use and kept in memory and on disk.

The cache is `$C128_CACHE_DIR`, by default `~/.cache/c128_inductor`, with a folder for each version
of nvcc. A library is named after all that went into it and after no path, so the cache can be
filled on one machine and used on another, which needs no nvcc.
"""

from __future__ import annotations

import atexit
import functools
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock

from c128_inductor.kernels.runtime import toolkit
from c128_inductor.kernels.runtime.device import properties_of, why_not_hopper
from c128_inductor.kernels.runtime.recording import RECORDER

if TYPE_CHECKING:
    import tvm_ffi

KERNELS = Path(__file__).parents[1]
HOPPER = "90a"  # wgmma needs the "a" target

# Loading a cut library kills the process, so each file ends with the SHA-256 of the rest.
_DIGEST_BYTES = 32

_log = logging.getLogger(__name__)
_first_use = threading.Lock()  # of a folder, so that threads agree on it and announce it once

# Each names libraries that a device will soon need. They are asked when one must be compiled.
forecasts: list[Callable[[torch.device], Iterable[Library]]] = []


class CompileError(RuntimeError):
    """A compiler is missing or rejected a source."""


class Library(ABC):
    """Subclasses are frozen dataclasses. `arch` is what follows `sm_` in a target."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The start of its file's name."""

    @abstractmethod
    def ingredients(self) -> Any:
        """All that it is made from, apart from nvcc and the target. Its `repr` is hashed."""

    @abstractmethod
    def compile(self, arch: str, file: Path) -> str:
        """Write the library to `file`, and return the text to keep beside it as a `.log`."""

    def load(self, device: torch.device) -> tvm_ffi.Module:
        """The functions that it exports."""
        if recorder := RECORDER.get():
            return recorder.functions_of(self)
        return _loaded(self, device)

    def build(self, arch: str = HOPPER) -> Path:
        """Its file in the cache, which is compiled now if need be. This takes no GPU."""
        if found := self.find(arch):
            return found
        if reason := toolkit.why_missing():
            raise CompileError(f"cannot build {self.name}: {reason}")
        with _first_use:
            file = _writable(cache_folder()) / self._file_name(arch)
        with FileLock(file.with_suffix(".lock")):
            if not _is_whole(file):
                self._publish(arch, file)
        return file

    def build_for(self, device: torch.device) -> Path:
        """`build`, while other threads compile what the `forecasts` name."""
        arch = arch_of(device)
        if found := self.find(arch):
            return found
        if toolkit.why_missing() is None:
            for library in (x for forecast in forecasts for x in forecast(device) if x != self):
                _start_building(library, arch)
        return self.build(arch)

    def find(self, arch: str) -> Path | None:
        """Its file, if the cache holds all of it."""
        file = cache_folder() / self._file_name(arch)
        return file if _is_whole(file) else None

    def _file_name(self, arch: str) -> str:
        ingredients = self.ingredients(), arch, os.uname().machine
        return f"{self.name}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:20]}.so"

    def _publish(self, arch: str, file: Path) -> None:
        """The library appears by a rename, so a killed compile leaves no half of one."""
        with _first_use:
            _announce(file.parent)
        scratch = file.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed compile left
        scratch.mkdir()
        try:
            file.with_suffix(".log").write_text(self.compile(arch, scratch / file.name), "utf-8")
            with (scratch / file.name).open("r+b") as draft:
                draft.write(hashlib.sha256(draft.read()).digest())
            (scratch / file.name).replace(file)
        finally:
            shutil.rmtree(scratch)


def arch_of(device: torch.device) -> str:
    return "{}{}".format(*properties_of(device).capability) if why_not_hopper(device) else HOPPER


def cache_folder() -> Path:
    """That of this machine's nvcc. Without one, it is that of the newest nvcc in the cache."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("C128_CACHE_DIR") or user_cache / "c128_inductor").expanduser()
    own = root / f"nvcc-{toolkit.dotted(toolkit.version())}"
    if toolkit.why_missing() is None:
        return own
    return max(root.glob("nvcc-*.*.*"), key=_version_of, default=own)


def _version_of(folder: Path) -> list[int]:
    return [int(x) for x in folder.name.removeprefix("nvcc-").split(".") if x.isdigit()]


@functools.cache
def _loaded(library: Library, device: torch.device) -> tvm_ffi.Module:
    import tvm_ffi

    return tvm_ffi.load_module(library.build_for(device))


@functools.cache
def _start_building(library: Library, arch: str) -> None:
    """A caller that needs it meanwhile waits for its lock. If it fails, that caller tries again and
    gets the error."""
    _builders().submit(library.build, arch)


@functools.cache
def _builders() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)), thread_name_prefix="c128-build")


def _is_whole(file: Path) -> bool:
    try:
        content = file.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


@functools.cache
def _writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"c128: kernels will be compiled again in each process, since {folder} cannot be "
            f"written ({error.strerror}). Set C128_CACHE_DIR to a folder that can",
            stacklevel=2,
        )
        folder = Path(tempfile.mkdtemp(prefix="c128_inductor-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def _announce(folder: Path) -> None:
    _log.warning("c128_inductor is compiling CUDA kernels. They are kept in %s.", folder)
