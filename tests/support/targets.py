"""The devices of this machine, and the backends to test on each."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from c128_inductor.kernels.runtime import backends
from c128_inductor.kernels.runtime.device import DeviceProperties, properties_of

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


@contextlib.contextmanager
def skipped_if_declined():
    try:
        yield
    except backends.BackendDeclinedError as error:
        pytest.skip(str(error))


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
        with mock.patch.object(torch.cuda, "get_device_properties", lambda device: found):
            yield
    finally:
        properties_of.cache_clear()
