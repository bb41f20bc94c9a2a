"""The planner as one CUDA kernel, `plan.cu`."""

from pathlib import Path

from torch import Tensor

from c128_inductor.kernels.planning.plan.inputs import Inputs
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("plan.cu")


def declines(inputs: Inputs) -> str | None:
    if not inputs.name.isidentifier():  # it becomes a macro
        return f"it takes an identifier as the name of the offsets, not {inputs.name!r}"
    return None


def library(inputs: Inputs) -> Library:
    return nvcc.library(SOURCE, OFFSETS_NAME=inputs.name)


def forward(inputs: Inputs, *, table: Tensor) -> None:
    plan = library(inputs).load(table.device).plan
    plan(inputs.offsets, inputs.lengths, inputs.rows, inputs.ratio, table)
