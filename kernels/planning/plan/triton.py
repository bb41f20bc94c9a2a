"""The planner as one Triton kernel. One program walks the sequences, since it sums over them."""

import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.common.triton_table import (
    ENTRY_ROW,
    KEY_ROW,
    LENGTH,
    POSITION,
    QUERY_ROW,
)
from c128_inductor.kernels.planning.plan.inputs import Inputs
from c128_inductor.kernels.runtime import triton_host

_CONFIGS = [{"BLOCK": 1024, "num_warps": 8}]


def declines(inputs: Inputs) -> str | None:
    return None


def forward(inputs: Inputs, *, table: Tensor) -> None:
    lengths = None if inputs.lengths is None else inputs.lengths.contiguous()
    arguments = inputs.offsets.contiguous(), lengths, table, *table.shape, inputs.rows, inputs.ratio
    triton_host.launch(
        _plan, [1], _CONFIGS, table.device, *arguments, inputs.name, **triton_host.ASSERTING
    )


@triton.jit(do_not_specialize=["offsets", "lengths", "sequences", "rows", "ratio"])
def _plan(
    offsets: tl.tensor,
    lengths: tl.tensor,
    table: tl.tensor,
    sequences: tl.tensor,
    COLUMNS: tl.constexpr,
    rows: tl.tensor,
    ratio: tl.tensor,
    NAME: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if lengths is None:
        tl.device_assert(tl.load(offsets) == 0, f"c128: {NAME} must start at 0")
    tl.device_assert(tl.load(offsets) >= 0, f"c128: {NAME} must not be negative")
    tl.device_assert(tl.load(offsets + sequences) <= rows, f"c128: {NAME} must end within the rows")

    entries = 0
    for first in range(0, sequences, BLOCK):
        sequence = first + tl.arange(0, BLOCK).to(tl.int64)
        real = sequence < sequences
        start, end = tl.load(offsets + sequence, real, 0), tl.load(offsets + sequence + 1, real, 0)
        tl.device_assert(start <= end, f"c128: {NAME} must not decrease")
        length = end - start if lengths is None else tl.load(lengths + sequence, real, 0)
        tl.device_assert(
            (length >= 0) & (length <= end - start),
            "c128: lengths must lie between 0 and the distance to the next offset",
        )
        groups = (length // ratio).to(tl.int32)
        fields = table + sequence * COLUMNS
        tl.store(fields + QUERY_ROW, start, real)
        tl.store(fields + LENGTH, length, real)
        tl.store(fields + POSITION, 0, real)
        tl.store(fields + KEY_ROW, start, real)
        tl.store(fields + ENTRY_ROW, entries + tl.cumsum(groups, 0) - groups, real)
        entries += tl.sum(groups)
