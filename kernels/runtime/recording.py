"""Lets `c128.package` trace a launcher, and note its launches instead of running them.

The launcher then gets fake tensors whose row counts are symbolic. So a forward launcher reads those
with `shape[0]` and not `len`, compares them with `torch.sym_min` and `sym_max`, and loops over them
with `passes`. It allocates what its kernels write with `new_empty` or `new_zeros`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol


class Pass(NamedTuple):
    """A range of rows. Give its fields to a kernel as they are: a recorder's are not numbers."""

    start: Any
    stop: Any
    size: Any


class Recorder(Protocol):
    def functions_of(self, library: Any) -> Any:
        """What stands in for a loaded CUDA library."""

    def launch(
        self,
        kernel: Any,
        grid: Sequence[int] | Callable[[Any], Sequence[int]],
        configs: Sequence[Any],
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> None:
        """Note a Triton kernel's launch."""

    def passes(self, rows: int, step: int) -> Iterator[Pass]:
        """Note a loop around the launches that are made before it resumes."""


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def passes(rows: int, step: int) -> Iterator[Pass]:
    """The rows, `step` at a time. The loop's body may do nothing but launch kernels."""
    if recorder := RECORDER.get():
        yield from recorder.passes(rows, step)
        return
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        yield Pass(start, stop, stop - start)
