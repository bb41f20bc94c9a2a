"""Which kernel serves a call.

A backend of an op is the module `<backend>.py` in its folder, imported on first use. It has

    declines(*inputs) -> str | None
        Why it cannot serve these inputs of `forward`, or None. It reads devices, dtypes and the
        static sizes alone: the tensors may be fake, and their row counts symbolic. It is asked
        only about tensors on its own kind of device, and the answer covers `backward` too.
    forward(*inputs, **outputs) -> None
    backward(*gradients, *results, *inputs, **outputs) -> None

Launchers take inputs of any strides and alignment, and fill every element of the contiguous
outputs that they are given. Any row count may be zero. The `torch` backend of each op is its
definition, and its signatures are the ones to match.
"""

import contextlib
import functools
import importlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from c128_inductor.kernels.runtime import nvcc, tilelang_host, triton_host

# Best first, each with the kind of device that it needs.
BACKENDS = {"cuda": "cuda", "tilelang": "cuda", "triton": "cuda", "torch": None}

# The folder under `kernels/` of each op, as its declaration names it.
OPS: dict[str, str] = {}

# A global, since Dynamo guards on those. It reaches the ops as an argument, and so the backward
# pass and the compile caches.
forced_backend: str | None = None


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Serve every op called in the block, on any thread, and its backward, with one backend.

    A call that the backend's kernel cannot serve raises ValueError with the reason. An op for which
    the backend has no kernel at all is served as usual, so the block can hold a whole model.
    """
    global forced_backend
    known = [backend for backend in BACKENDS if any(backend in backends_of(op) for op in OPS)]
    if name not in known:
        raise ValueError(f"the backend must be one of {known}, got {name!r}")
    previous, forced_backend = forced_backend, name
    try:
        yield
    finally:
        forced_backend = previous


@dataclass(frozen=True)
class Choice:
    """The backend that serves a call, and why each better one declined."""

    backend: str
    module: ModuleType
    declined: dict[str, str]

    @property
    def reasons(self) -> str:
        return "; ".join(f"{backend}: {reason}" for backend, reason in self.declined.items())


@functools.cache
def backends_of(op: str) -> tuple[str, ...]:
    """The backends that implement `op`, best first."""
    return tuple(name for name in BACKENDS if importlib.util.find_spec(module_name(op, name)))


def choose(op: str, inputs: Sequence[Any], forced: str | None = None) -> Choice:
    """Pick the best backend for the inputs of `op`'s forward, or else the `forced` one."""
    declined: dict[str, str] = {}
    for backend in [name for name in backends_of(op) if name == forced] or backends_of(op):
        reason = next(filter(None, _objections(op, backend, inputs)), None)
        if reason is None:
            return Choice(backend, importlib.import_module(module_name(op, backend)), declined)
        declined[backend] = reason
    raise ValueError(f"the {backend} backend cannot serve {op}: {reason}")


def launcher_module(op: str, inputs: Sequence[Any], forced: str | None = None) -> ModuleType:
    """The module to launch. Warns once for each reason that leaves a GPU on the slow backend,
    and once for a broken toolchain, however many ops Triton serves in its place."""
    choice = choose(op, inputs, forced)
    if choice.backend == "torch" and choice.declined and inputs[0].is_cuda:
        _warn_once(f"c128: {op} runs on the slow torch backend ({choice.reasons})")
    elif choice.backend == "triton":
        for reason in choice.declined.values():
            if reason in (nvcc.why_unavailable(), tilelang_host.import_failure):
                _warn_once(f"c128: Triton kernels serve in place of faster ones, since {reason}")
    return choice.module


def _objections(op: str, backend: str, inputs: Sequence[Any]) -> Iterator[str | None]:
    """Lazy, so that a backend is imported only when the cheaper checks pass."""
    if BACKENDS[backend] not in (None, inputs[0].device.type):
        yield f"it needs {BACKENDS[backend]} tensors, and these are on {inputs[0].device.type}"
    if backend == "triton":  # whose modules cannot be imported without it
        yield triton_host.why_unavailable(inputs[0].device)
    yield importlib.import_module(module_name(op, backend)).declines(*inputs)


def module_name(op: str, backend: str) -> str:
    return f"c128_inductor.kernels.{OPS[op].replace('/', '.')}.{backend}"


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
