"""The planner in plain PyTorch.

offsets   [B + 1]   int32 or int64: where each sequence starts
lengths   [B]       int32 or int64, or None when the sequences touch and start at row 0
rows                how many rows the batch's tensors have, under 2³¹
table     [B, 5]    see `kernels.table`
"""

import torch
from torch import Tensor

from c128_inductor.kernels.common.table import require


def declines(offsets: Tensor, lengths: Tensor | None, rows: int, ratio: int) -> str | None:
    return None


def formula(offsets: Tensor, lengths: Tensor | None, ratio: int) -> Tensor:
    starts = offsets[:-1].int()
    lengths = (offsets.diff() if lengths is None else lengths).int()
    groups = lengths // ratio
    entry_rows = groups.cumsum(0, dtype=torch.int32) - groups
    return torch.stack([starts, lengths, torch.zeros_like(starts), starts, entry_rows], dim=1)


def check(offsets: Tensor, lengths: Tensor | None, rows: int) -> None:
    require(offsets[1:] >= offsets[:-1], "offsets must not decrease")
    require(offsets[-1] <= rows, f"offsets must end within the batch's {rows} rows")
    if lengths is None:
        require(offsets[0] == 0, "offsets must start at 0")
    else:
        require(offsets[0] >= 0, "offsets must not be negative")
        fits = (lengths >= 0) & (lengths <= offsets.diff())
        require(fits, "lengths must lie between 0 and the distance to the next offset")


def forward(
    offsets: Tensor, lengths: Tensor | None, rows: int, ratio: int, *, table: Tensor
) -> None:
    check(offsets, lengths, rows)
    table.copy_(formula(offsets, lengths, ratio))
