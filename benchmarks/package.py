"""The forward of DeepSeek-V4-Flash's attention layer from `c128.package`, beside torch.compile."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import Dim

import c128_inductor as c128
from benchmarks.layer import flash_layer
from benchmarks.measure import (
    Case,
    Measurement,
    compiled,
    measured,
    median_us,
    on_torch_backend,
    peak_gib,
    relative_error,
)
from benchmarks.workloads import lengths_of, offsets_of, random

# A result passes through a dozen roundings to bf16.
_TOLERANCE = 3e-2

Forward = Callable[[Tensor, Tensor], Tensor]


def cases() -> Iterator[Case]:
    for workload in "8k", "64k":
        ours, peer = (partial(_forward, workload, side) for side in (_packaged, compiled))
        yield Case("packaged layer, forward", workload, ours, {"ours, compiled": peer})


@functools.cache
def _layer() -> nn.Module:
    return flash_layer().eval()


@functools.cache
def _packaged(layer: nn.Module) -> Forward:
    """One package serves every workload."""
    example = random(400, layer.config.hidden_size), offsets_of([130, 5, 265])
    shapes = {0: Dim("tokens")}, {0: Dim("bounds")}
    program = torch.export.export(layer, example, dynamic_shapes=shapes)
    with tempfile.TemporaryDirectory() as folder:
        return torch._inductor.aoti_load_package(c128.package(program, Path(folder, "layer.pt2")))


@torch.no_grad()
def _forward(workload: str, prepare: Callable[[nn.Module], Forward]) -> Measurement:
    """The peak counts the input, the output and the weights too."""
    lengths, layer = lengths_of(workload), _layer()
    inputs = random(sum(lengths), layer.config.hidden_size), offsets_of(lengths)
    run = partial(prepare(layer), *inputs)

    def error_of(result: Tensor) -> float:
        return relative_error([result], [on_torch_backend(layer, *inputs)])

    return replace(measured(run, error_of, _TOLERANCE, median_us), peak_gib=peak_gib(run))
