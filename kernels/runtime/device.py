"""The properties of a GPU that kernels, tile sizes and grids are chosen by."""

import functools
from typing import Any, NamedTuple

import torch

HOPPER = (9, 0)


class DeviceProperties(NamedTuple):
    name: str
    capability: tuple[int, int]
    shared_memory: int  # the bytes that one block may take
    multiprocessors: int


@functools.cache
def properties_of(device: torch.device) -> DeviceProperties:
    found: Any = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        name=found.name,
        capability=(found.major, found.minor),
        shared_memory=found.shared_memory_per_block_optin,
        multiprocessors=found.multi_processor_count,
    )


def why_not_hopper(device: torch.device) -> str | None:
    """The reason with which a Hopper kernel declines this device, or None on Hopper."""
    properties = properties_of(device)
    if properties.capability != HOPPER:
        return f"it needs a Hopper GPU, not {properties.name}"
    return None
