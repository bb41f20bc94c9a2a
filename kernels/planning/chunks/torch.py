"""The chunk planner in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.table import require
from c128_inductor.kernels.planning.chunks.inputs import Inputs


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs, *, rows: int) -> tuple[Tensor, ...]:
    offsets, chunk_size, tokens = inputs.offsets, inputs.chunk_size, inputs.tokens
    require(offsets[0] == 0, "offsets must start at 0")
    require(offsets[1:] >= offsets[:-1], "offsets must not decrease")
    require(offsets[-1] <= tokens, f"offsets must end within {tokens} tokens")

    lengths = offsets.long().diff()
    chunk_offsets = F.pad((lengths + chunk_size - 1) // chunk_size, (1, 0)).cumsum(0)
    chunks = torch.arange(rows, device=offsets.device)
    sequences = torch.searchsorted(chunk_offsets, chunks, right=True) - 1
    indices = torch.stack([sequences, chunks - chunk_offsets[sequences]], dim=1)
    indices = indices.where(chunks[:, None] < chunk_offsets[-1], -1)
    return tuple(x.to(offsets.dtype) for x in (lengths, chunk_offsets, indices))


def forward(inputs: Inputs, *, lengths: Tensor, chunk_offsets: Tensor, indices: Tensor) -> None:
    results = formula(inputs, rows=len(indices))
    for output, result in zip((lengths, chunk_offsets, indices), results, strict=True):
        output.copy_(result)
