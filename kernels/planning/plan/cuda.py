"""The planner as one CUDA kernel, `plan.cu`."""

from pathlib import Path

from torch import Tensor

from c128_inductor.kernels.runtime import nvcc

SOURCE = Path(__file__).with_name("plan.cu")


def declines(offsets: Tensor, lengths: Tensor | None, rows: int, ratio: int) -> str | None:
    return nvcc.why_unavailable()


def forward(
    offsets: Tensor, lengths: Tensor | None, rows: int, ratio: int, *, table: Tensor
) -> None:
    nvcc.load(SOURCE, offsets.device).plan(offsets, lengths, rows, ratio, table)
