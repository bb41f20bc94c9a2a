"""Chooses the backend that serves a call.

A kernel is a folder. Its `inputs.py` has the record of its inputs, and each of its backends is a
module `<backend>.py`, which is imported on first use and has these functions:

    declines(inputs) -> str | None
        Why it cannot serve these inputs, or None. It reads only devices, dtypes and static sizes,
        since the tensors may be fake and their row counts symbolic. Its answer covers `backward`.
    forward(inputs, *, out, ...) -> None
    backward(inputs, *, grad_out, ..., out, ..., grad_q, ...) -> None

`forward` and `backward` are the launchers. They take inputs of any strides and alignment, and fill
every element of the contiguous results that they are given. Any row count may be zero. A gradient
has the dtype of its tensor, and is None where the tensor is. The `torch` backend defines what the
results must be.

A `cuda` or `tilelang` backend leaves the device and the toolchain to this module. It sets
`NEEDS_HOPPER` if it does, and says what it compiles with `library(inputs) -> Library`, and with
`backward_library(inputs)` if that is another.
"""

import contextlib
import functools
import importlib
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch

from c128_inductor.kernels.runtime import nvcc, tilelang_host, toolkit, triton_host
from c128_inductor.kernels.runtime.device import why_not_hopper
from c128_inductor.kernels.runtime.library import Library, arch_of

# Best first, each with the kind of device that it needs.
BACKENDS = {"cuda": "cuda", "tilelang": "cuda", "triton": "cuda", "torch": None}
COMPILED = ("cuda", "tilelang")  # into libraries, by nvcc

# This is a global because Dynamo guards on globals. It is passed to each op as an argument, which
# carries it to the backward pass and into the keys of the compile caches.
forced_backend: str | None = None

# The faults of the installation that have changed a choice. They too key the compile caches.
faults_met: set[str] = set()

# By a kernel's package, a device and the forced backend: the first backend to ask, once it is known
# that the device and the toolchain allow it. After that only its `declines` can rule it out.
_best_modules: dict[tuple[str, torch.device, str | None], ModuleType] = {}

_open_blocks: dict[object, str] = {}  # of `use_backend` on all threads, oldest first
_lock = threading.Lock()


class BackendDeclinedError(ValueError):
    """The backend that `use_backend` forces cannot serve a call."""


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serve every op called in the block, on any thread, and its backward, with one backend.

    A call that the backend's kernel cannot serve raises ValueError with the reason. An op for which
    the backend has no kernel at all is served as usual, so the block can hold a whole model. Where
    blocks overlap, on one thread or several, the one entered last holds until it is left.
    """
    global forced_backend
    if name not in tuple(BACKENDS):
        raise ValueError(f"the backend must be one of {list(BACKENDS)}, got {name!r}")
    block = object()
    with _lock:
        _open_blocks[block] = forced_backend = name
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[block]
            forced_backend = next(reversed(_open_blocks.values()), None)


class Choice(NamedTuple):
    """The backend that serves a call, and why each better one declined."""

    backend: str
    module: ModuleType
    declined: dict[str, str]
    faults: tuple[str, ...]  # those of the reasons that lie in the installation

    @property
    def reasons(self) -> str:
        return "; ".join(f"{backend}: {reason}" for backend, reason in self.declined.items())


@dataclass(frozen=True)
class Kernel:
    """A folder of backends that compute the same thing."""

    name: str  # as messages and `explain` give it
    package: str

    @functools.cached_property
    def backends(self) -> tuple[str, ...]:
        """Those that the folder has, best first."""
        return tuple(x for x in BACKENDS if importlib.util.find_spec(f"{self.package}.{x}"))

    def module(self, backend: str) -> ModuleType:
        return _import(self.package, backend)

    def choose(self, inputs: Any, forced: str | None = None) -> Choice:
        """The best backend for these inputs, or the `forced` one if the folder has it."""
        declined: dict[str, str] = {}
        device, faults = device_of(inputs), []
        for backend in (forced,) if forced and forced in self.backends else self.backends:
            reason = why_unavailable(backend, device) or self._declines(backend, inputs, device)
            if reason is None and (reason := self._why_unbuilt(backend, inputs, device)):
                faults.append(reason)
            if reason is None:
                return Choice(backend, self.module(backend), declined, tuple(faults))
            declined[backend] = reason
        raise BackendDeclinedError(f"the {backend} backend cannot serve {self.name}: {reason}")

    def launcher_module(self, inputs: Any, forced: str | None = None) -> ModuleType:
        """The chosen backend's module. This warns once for each reason that leaves a GPU on the
        slow backend, and once for a broken toolchain, however many ops Triton serves instead."""
        device = device_of(inputs)
        best = _best_modules.get(place := (self.package, device, forced))
        if best is not None and best.declines(inputs) is None:
            return best
        choice = self.choose(inputs, forced)
        if not choice.declined and (choice.backend not in COMPILED or not toolkit.why_missing()):
            _best_modules[place] = choice.module
        faults_met.update(choice.faults)
        if choice.backend == "torch" and choice.declined and device.type == "cuda":
            _warn_once(f"c128: {self.name} runs on the slow torch backend ({choice.reasons})")
        else:
            for fault in choice.faults:
                _warn_once(f"c128: Triton kernels serve in place of faster ones, since {fault}")
        return choice.module

    def libraries(self, backend: str, inputs: Any) -> list[Library]:
        """Those that a backend in `COMPILED` needs for these inputs, forward and backward."""
        module, names = self.module(backend), ("library", "backward_library")
        return [getattr(module, name)(inputs) for name in names if hasattr(module, name)]

    def needs_hopper(self, backend: str) -> bool:
        return getattr(self.module(backend), "NEEDS_HOPPER", False)

    def _declines(self, backend: str, inputs: Any, device: torch.device) -> str | None:
        reason = self.module(backend).declines(inputs)
        return reason or (why_not_hopper(device) if self.needs_hopper(backend) else None)

    def _why_unbuilt(self, backend: str, inputs: Any, device: torch.device) -> str | None:
        """Why the libraries for these inputs can be neither compiled nor taken from the cache."""
        if backend not in COMPILED:
            return None
        if reason := nvcc.why_unusable(device):
            return reason
        reason = toolkit.why_missing()
        if reason and not all(_is_cached(x, device) for x in self.libraries(backend, inputs)):
            return reason
        return tilelang_host.why_unavailable() if backend == "tilelang" else None


def device_of(inputs: Any) -> torch.device:
    """The device that all the tensors of a record are on."""
    for x in vars(inputs).values():
        if isinstance(x, torch.Tensor):
            return x.device
    raise TypeError(f"{type(inputs).__name__} holds no tensor")


def why_unavailable(backend: str, device: torch.device) -> str | None:
    """What can be known before the backend's module is imported, which may need Triton."""
    if BACKENDS[backend] not in (None, device.type):
        return f"it needs {BACKENDS[backend]} tensors, and these are on {device.type}"
    return triton_host.why_unavailable(device) if backend == "triton" else None


@functools.cache
def _is_cached(library: Library, device: torch.device) -> bool:
    return library.find(arch_of(device)) is not None


@functools.cache
def _import(package: str, backend: str) -> ModuleType:
    return importlib.import_module(f"{package}.{backend}")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
