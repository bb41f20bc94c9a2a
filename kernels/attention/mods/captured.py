"""How the GPU kernels get the tensors that a mod captured, and how they sum their gradients."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from c128_inductor._compat import is_dynamic
from c128_inductor.kernels.runtime.recording import RECORDER

# What a kernel does with a term of a gradient. Floats that are added atomically sum in any order,
# so a deterministic backward runs twice. It first finds each element's largest term, and then adds
# the terms as integers, in units of that term over `FIXED_POINT`.
Summation = Literal["add", "largest", "fixed_point"]
FIXED_POINT = 2.0**30


class Layout(NamedTuple):
    """What is compiled into a kernel about a captured tensor. Sizes and strides are arguments."""

    dtype: torch.dtype
    dims: int
    is_huge: bool  # its offsets need 64 bits
    is_learned: bool


class Captured(NamedTuple):
    """The captured tensors of one launch."""

    tensors: Sequence[Tensor]
    learned: Sequence[bool]
    summation: Summation = "add"
    sums: Sequence[Tensor] = ()  # in fp32, one for each learned tensor
    integer_sums: Sequence[Tensor] = ()  # read and written only with "fixed_point"

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Captured":
        """With no gradients. A kernel clamps every index, so it needs an element to land on."""
        if not tensors:
            return _NOTHING
        tensors = [x if x.numel() else x.new_zeros([1] * x.dim()) for x in tensors]
        return cls(tensors, [False] * len(tensors))

    def layouts(self) -> tuple[Layout, ...]:
        return tuple(
            Layout(x.dtype, x.dim(), _may_be_huge(x), is_learned)
            for x, is_learned in zip(self.tensors, self.learned, strict=True)
        )

    def numbers(self) -> list[int]:
        """Each tensor's sizes and then its strides."""
        return [number for x in self.tensors for number in (*x.shape, *x.stride())]


_NOTHING = Captured((), ())


def differentiate(
    run: Callable[[Captured], None],
    tensors: Sequence[Tensor],
    learned: Sequence[bool],
    grads: Sequence[Tensor],
) -> None:
    """Have `run` launch a backward, and fill `grads`, those of the `learned` tensors."""
    captured = Captured.of(tensors)
    if not grads:
        return run(captured)
    sums = [x.new_zeros(max(x.numel(), 1), dtype=torch.float32) for x in grads]
    captured = captured._replace(learned=learned, sums=sums, integer_sums=sums)
    if torch.are_deterministic_algorithms_enabled():
        run(captured._replace(summation="largest"))
        integers = [torch.zeros_like(x, dtype=torch.int64) for x in sums]
        run(captured._replace(summation="fixed_point", integer_sums=integers))
        sums = [x / FIXED_POINT * largest for x, largest in zip(integers, sums, strict=True)]
    else:
        run(captured)
    for grad, total in zip(grads, sums, strict=True):
        grad.copy_(total[: grad.numel()].view(grad.shape))


def _may_be_huge(x: Tensor) -> bool:
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    if RECORDER.get() and is_dynamic(x.numel() + span):  # one kernel must serve every size
        return True
    return max(x.numel(), span) >= 2**31
