"""The planner in plain PyTorch."""

import torch
from torch import Tensor

from c128_inductor.kernels.common.table import require
from c128_inductor.kernels.planning.plan.inputs import Inputs


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> Tensor:
    _check(inputs)
    offsets, lengths = inputs.offsets, inputs.lengths
    starts = offsets[:-1].int()
    lengths = (offsets.diff() if lengths is None else lengths).int()
    groups = lengths // inputs.ratio
    entry_rows = groups.cumsum(0, dtype=torch.int32) - groups
    return torch.stack([starts, lengths, torch.zeros_like(starts), starts, entry_rows], dim=1)


def forward(inputs: Inputs, *, table: Tensor) -> None:
    table.copy_(formula(inputs))


def _check(inputs: Inputs) -> None:
    offsets, lengths, rows = inputs.offsets, inputs.lengths, inputs.rows
    ends = offsets[1 : offsets.shape[0]]  # Inductor 2.11 needs the end, if the size is unbacked
    require(ends >= offsets[:-1], f"{inputs.name} must not decrease")
    count = f"{rows} " if isinstance(rows, int) else ""  # a symbol's name would mean nothing
    require(offsets[-1] <= rows, f"{inputs.name} must end within the batch's {count}rows")
    if lengths is None:
        require(offsets[0] == 0, f"{inputs.name} must start at 0")
    else:
        require(offsets[0] >= 0, f"{inputs.name} must not be negative")
        fits = (lengths >= 0) & (lengths <= offsets.diff())
        require(fits, "lengths must lie between 0 and the distance to the next offset")
