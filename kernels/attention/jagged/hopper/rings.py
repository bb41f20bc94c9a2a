"""The rings of shared memory through which a block's warps hand each other their work."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from c128_inductor.kernels.attention.jagged.hopper.macros import method, named
from c128_inductor.kernels.attention.jagged.tiling import WARP


class Ring:
    """Stages of shared memory, which some warps fill and others read.

    `use` counts the times that the block has filled a stage, over all its tiles. It gives the stage
    and the phase of its barriers.
    """

    def __init__(
        self, name: str, shape: Sequence[int], dtype: Any, fillers: int, readers: int
    ) -> None:
        self.stages = shape[0]
        self.shared = named(f"{name}_ring", T.alloc_shared(shape, dtype))
        self.full = named(f"{name}_full", T.alloc_barrier([fillers] * self.stages))
        self.empty = named(f"{name}_empty", T.alloc_barrier([readers] * self.stages))

    def __getitem__(self, use: Any) -> Any:
        return self.shared[self.stage(use), :, :]

    def stage(self, use: Any) -> Any:
        return T.cast(T.cast(use, "uint32") % self.stages, "int32")

    def phase(self, use: Any) -> Any:
        return T.cast(T.cast(use, "uint32") // self.stages & 1, "int32")

    @method
    def wait_until_free(self, use: Any) -> None:
        T.barrier_wait(self.empty[self.stage(use)], self.phase(use) ^ 1)

    @method
    def publish(self, use: Any) -> None:
        """Say that this warp has written its part."""
        _arrive_as_warp(self.full, self.stage(use))

    @method
    def wait(self, use: Any) -> None:
        T.barrier_wait(self.full[self.stage(use)], self.phase(use))

    @method
    def release(self, use: Any) -> None:
        _arrive_as_warp(self.empty, self.stage(use))


@T.macro
def _arrive_as_warp(barriers: Any, stage: Any) -> None:
    T.sync_warp()
    if T.get_thread_binding() % WARP == 0:
        T.barrier_arrive(barriers[stage])


class InputRing(Ring):
    """A ring that the TMA fills with `[size, width]` pieces of a `[rows, heads, width]` tensor."""

    def __init__(self, tensor: Any, size: int, stages: int, readers: int) -> None:
        rows, heads, width = tensor.shape
        super().__init__(tensor.name, [stages, size, width], tensor.dtype, WARP, readers)
        # DLPack may give an axis of one element a stride of 1, which the TMA refuses.
        row_stride, head_stride = (T.max(stride, width) for stride in tensor.strides[:2])
        # Element [i, j] is row i + j. The TMA fills j < 0 with zeros and reads nothing there, so
        # a piece that starts before its sequence holds no other sequence's NaN.
        self.source = T.StridedTensor(
            [rows, heads, size, width],
            [row_stride, head_stride, row_stride, 1],
            tensor.dtype,
            data=tensor.data,
        )
        self.size = size

    @method
    def load(self, use: Any, row: Any, missing: Any, head: Any) -> None:
        piece = self.source[row + missing, head, -missing : self.size - missing, :]
        T.tma_copy(piece, self[use], barrier=self.full[self.stage(use)], leader_scope_threads=WARP)
        T.barrier_arrive(self.full[self.stage(use)])
