"""The devices of this machine, and the backends to test on each."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from c128_inductor.kernels.runtime import backends
from c128_inductor.kernels.runtime.device import DeviceProperties, properties_of, why_not_hopper

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]

GPUS = {
    "sm_80": DeviceProperties("A100", (8, 0), 163 * 1024, 108),
    "sm_86": DeviceProperties("A40", (8, 6), 99 * 1024, 84),
    "sm_90": DeviceProperties("H100", (9, 0), 227 * 1024, 132),
    "sm_120": DeviceProperties("RTX 5090", (12, 0), 99 * 1024, 170),
}


@dataclass(frozen=True)
class Target:
    device: str
    backend: str

    @property
    def dtype(self):
        """The dtype that models use on this device."""
        return torch.float32 if self.device == "cpu" else torch.bfloat16

    def __str__(self):
        return f"{self.device}-{self.backend}"


def targets_of(op):
    return [
        Target(device, backend)
        for device in DEVICES
        for backend in op.kernel.backends
        if backends.BACKENDS[backend] in (None, device)
    ]


def backends_expected_on_this_gpu():
    """Those that only a broken installation would lack."""
    is_hopper = why_not_hopper(torch.device("cuda")) is None
    return set(backends.BACKENDS) if is_hopper else {"triton", "torch"}


def skip_backend(config, backend, reason):
    """Skip a test whose backend is unavailable, unless `--require-gpu` expects that backend."""
    if config.getoption("--require-gpu") and backend in backends_expected_on_this_gpu():
        pytest.fail(f"this GPU should have the {backend} backend, but {reason}", pytrace=False)
    pytest.skip(reason)


@contextlib.contextmanager
def forced(config, target, op, inputs):
    """Force a target's backend, if it serves these inputs of `op`. Asking compiles nothing."""
    try:
        op.kernel.choose(inputs, target.backend)
    except backends.BackendDeclinedError as error:
        skip_backend(config, target.backend, str(error))
    with backends.use_backend(target.backend):
        yield target


@contextlib.contextmanager
def pretending_to_be(gpu):
    """A context in which every device has the properties of one of `GPUS`."""
    found = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        shared_memory_per_block_optin=gpu.shared_memory,
        multi_processor_count=gpu.multiprocessors,
    )
    properties_of.cache_clear()
    try:
        with (
            mock.patch.object(torch.cuda, "get_device_properties", lambda device: found),
            mock.patch.object(backends, "_best_modules", {}),
        ):
            yield
    finally:
        properties_of.cache_clear()
