"""The chunk planner as one TileLang kernel. Every size is an argument, so only dtypes recompile.

One block walks the sequences a tile at a time, since a chunk's number is a sum over all the earlier
sequences. The tile's running sums stay in shared memory, where each chunk looks up its sequence.
"""

from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.planning.chunks.inputs import Inputs
from c128_inductor.kernels.runtime.tilelang_host import TileLangLibrary

_LEVELS = 10
_THREADS = 1 << _LEVELS  # and the sequences in a tile


def declines(inputs: Inputs) -> str | None:
    return None


def library(inputs: Inputs) -> TileLangLibrary:
    return TileLangLibrary("chunks", _program, (str(inputs.offsets.dtype).removeprefix("torch."),))


def forward(inputs: Inputs, *, lengths: Tensor, chunk_offsets: Tensor, indices: Tensor) -> None:
    offsets = inputs.offsets.contiguous()
    kernel = library(inputs).load(offsets.device).main
    with torch.cuda.device(offsets.device):
        kernel(offsets, lengths, chunk_offsets, indices, inputs.chunk_size, inputs.tokens)


def _program(dtype: str) -> Any:
    import tilelang.language as T

    bounds, sequences, rows = T.dynamic("bounds"), T.dynamic("sequences"), T.dynamic("rows")

    @T.prim_func
    def plan_chunks(
        offsets: T.Tensor[[bounds], dtype],
        lengths: T.Tensor[[sequences], dtype],
        chunk_offsets: T.Tensor[[bounds], dtype],
        indices: T.Tensor[[rows, 2], dtype],
        chunk_size: T.int32,
        tokens: T.int32,
    ) -> None:
        with T.Kernel(1, threads=_THREADS):
            thread = T.get_thread_binding()
            firsts = T.alloc_shared([_THREADS], "int32")  # counted from the tile's first chunk
            ends = T.alloc_shared([_THREADS], "int32")
            done = T.alloc_var("int32", init=0)  # the chunks of the earlier tiles
            count = T.alloc_var("int32")
            owner = T.alloc_var("int32")

            if thread == 0:
                T.device_assert(offsets[0] == 0, "c128: offsets must start at 0")
                T.device_assert(
                    offsets[bounds - 1] <= tokens, "c128: offsets must end within the tokens"
                )
                chunk_offsets[0] = 0

            for step in T.serial(T.ceildiv(sequences, _THREADS)):
                sequence = step * _THREADS + thread
                count = 0
                if sequence < sequences:
                    start, end = offsets[sequence], offsets[sequence + 1]
                    T.device_assert(start <= end, "c128: offsets must not decrease")
                    lengths[sequence] = end - start
                    if start < end:
                        count = T.truncdiv(T.cast(end - start - 1, "int32"), chunk_size) + 1
                ends[thread] = count
                T.sync_threads()
                T.cumsum(ends)
                T.sync_threads()
                firsts[thread] = ends[thread] - count
                if sequence < sequences:
                    chunk_offsets[sequence + 1] = done + ends[thread]
                T.sync_threads()

                total = ends[_THREADS - 1]
                for turn in T.serial(T.ceildiv(T.min(total, rows - done), _THREADS)):
                    chunk = turn * _THREADS + thread
                    owner = 0
                    for level in T.unroll(_LEVELS):
                        if firsts[owner + (_THREADS // 2 >> level)] <= chunk:
                            owner += _THREADS // 2 >> level
                    if chunk < T.min(total, rows - done):
                        indices[done + chunk, 0] = step * _THREADS + owner
                        indices[done + chunk, 1] = chunk - firsts[owner]
                done += total
                T.sync_threads()

            for turn in T.serial(T.ceildiv(rows, _THREADS)):
                row = turn * _THREADS + thread
                if done <= row < rows:
                    indices[row, 0] = -1
                    indices[row, 1] = -1

    return plan_chunks
