"""The chunk planner in plain PyTorch.

offsets         [B + 1]   int32 or int64, as every result is; it ends at `tokens` or before
lengths         [B]
chunk_offsets   [B + 1]   the number of each sequence's first chunk, then the count of all
indices         [C, 2]    the first C chunks as (sequence, chunk within it), and -1 past the last

`chunk_size` and `tokens` are under 2³¹.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.table import require


def declines(offsets: Tensor, chunk_size: int, tokens: int) -> str | None:
    return None


def formula(offsets: Tensor, chunk_size: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The three results, in int64."""
    lengths = offsets.long().diff()
    chunk_offsets = F.pad((lengths + chunk_size - 1) // chunk_size, (1, 0)).cumsum(0)
    chunks = torch.arange(rows, device=offsets.device)
    sequences = torch.searchsorted(chunk_offsets, chunks, right=True) - 1
    indices = torch.stack([sequences, chunks - chunk_offsets[sequences]], dim=1)
    return lengths, chunk_offsets, indices.where(chunks[:, None] < chunk_offsets[-1], -1)


def check(offsets: Tensor, tokens: int) -> None:
    require(offsets[0] == 0, "offsets must start at 0")
    require(offsets[1:] >= offsets[:-1], "offsets must not decrease")
    require(offsets[-1] <= tokens, f"offsets must end within {tokens} tokens")


def forward(
    offsets: Tensor,
    chunk_size: int,
    tokens: int,
    *,
    lengths: Tensor,
    chunk_offsets: Tensor,
    indices: Tensor,
) -> None:
    check(offsets, tokens)
    results = formula(offsets, chunk_size, len(indices))
    for output, result in zip((lengths, chunk_offsets, indices), results, strict=True):
        output.copy_(result)
