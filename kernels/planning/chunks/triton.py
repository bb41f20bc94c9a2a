"""The chunk planner as one Triton kernel.

One program numbers the chunks, which is a sum over the sequences. Then each chunk looks up its
sequence in those numbers.
"""

import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.planning.chunks.inputs import Inputs
from c128_inductor.kernels.runtime import triton_host

_CONFIGS = [{"BLOCK": 2048, "num_warps": 16, "num_stages": 1}]


def declines(inputs: Inputs) -> str | None:
    return None


def forward(inputs: Inputs, *, lengths: Tensor, chunk_offsets: Tensor, indices: Tensor) -> None:
    tensors = inputs.offsets.contiguous(), lengths, chunk_offsets, indices
    arguments = *tensors, lengths.shape[0], indices.shape[0], inputs.chunk_size, inputs.tokens
    triton_host.launch(_chunks, [1], _CONFIGS, lengths.device, *arguments, **triton_host.ASSERTING)


@triton.jit(do_not_specialize=["offsets", "sequences", "rows", "chunk_size", "tokens"])
def _chunks(
    offsets: tl.tensor,
    lengths: tl.tensor,
    chunk_offsets: tl.tensor,
    indices: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    chunk_size: tl.tensor,
    tokens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    tl.device_assert(tl.load(offsets) == 0, "c128: offsets must start at 0")
    tl.device_assert(
        tl.load(offsets + sequences) <= tokens, "c128: offsets must end within the tokens"
    )
    tl.store(chunk_offsets, 0)
    total = 0
    for first in range(0, sequences, BLOCK):
        sequence = first + tl.arange(0, BLOCK)
        real = sequence < sequences
        start, end = tl.load(offsets + sequence, real, 0), tl.load(offsets + sequence + 1, real, 0)
        tl.device_assert(start <= end, "c128: offsets must not decrease")
        counts = tl.where(start < end, (end - start - 1).to(tl.int32) // chunk_size + 1, 0)
        tl.store(lengths + sequence, end - start, real)
        tl.store(chunk_offsets + sequence + 1, total + tl.cumsum(counts, 0), real)
        total += tl.sum(counts)

    tl.debug_barrier()  # each thread reads what the others stored
    for first in range(0, rows, BLOCK):
        chunk = first + tl.arange(0, BLOCK).to(tl.int64)
        owner, candidates = tl.zeros([BLOCK], tl.int32), sequences
        while candidates > 1:
            half = candidates // 2
            owner += tl.where(tl.load(chunk_offsets + owner + half) <= chunk, half, 0)
            candidates -= half
        within = chunk - tl.load(chunk_offsets + owner)
        tl.store(indices + 2 * chunk, tl.where(chunk < total, owner, -1), chunk < rows)
        tl.store(indices + 2 * chunk + 1, tl.where(chunk < total, within, -1), chunk < rows)
