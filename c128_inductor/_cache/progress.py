"""Notices a batch that never ran, ran twice or is out of date.

`Cache.extend` counts a batch's tokens at once, and the layers store them later. So each ring buffer
has its own *counts*, `[1 + slots, 4]`, whose row 0 is for padding. A slot's row holds:

    0, 1    how many tokens the ring has been given, and the *serial number* of the last step
    2, 3    the serial number of the last change, such as a rollback, and the tokens that it kept

A step must begin where the tokens end, and be later than the last one. If it is older than the last
change, it must end within what that kept.

Compiled code, CUDA graphs and exported programs check that on the device. Eager code checks a copy
on the host, so that it can raise without waiting for a GPU.
"""

import functools
import itertools
import secrets
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._compat import fail, is_traced
from c128_inductor.kernels.common.table import require

T = TypeVar("T")

DAMAGED = -1  # the count of a slot whose write was interrupted
UNCHECKED = 0  # the serial number of a step that is taken on trust, as those of release 0.1.0 are
OUTDATED = 2**31  # and of one that is known to be out of date

# Counts may come from another process, so each starts its numbers at a random multiple of this.
_SERIAL_REACH = 2**32
_serials = itertools.count((1 + secrets.randbits(28)) * _SERIAL_REACH)
_SMALL_COPY_BYTES = 64 * 1024  # CUDA queues a copy of up to this size with its data

_RAN_TWICE = (
    "this layer has had this batch, or a later one: call Cache.extend for each step, and use a "
    "layer once in a model"
)
_OUT_OF_STEP = (
    "a slot of this batch is out of step with the cache: this batch ran twice or is out of date, "
    "or an earlier one never ran or failed; free the slot"
)


class Origin:
    """Identifies a cache, and knows those of its steps that still exist.

    Attributes:
        changed: the serial number of the latest change that made steps out of date.
        may_be_behind: whether counts may have advanced on the device alone.
        has_uncounted: whether the cache may hold tokens that no counts show. Loading a program
            that counts nothing sets this on the class, as nothing tells which cache it will serve.
    """

    has_uncounted = False

    def __init__(self, has_uncounted: bool = False) -> None:
        self.changed, self.may_be_behind = next(_serials), False
        if has_uncounted:
            self.has_uncounted = True
        self.steps: weakref.WeakSet[StepId] = weakref.WeakSet()
        self.lock = threading.RLock()  # held while sequences change or a step is planned

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.has_uncounted,), {"may_be_behind": self.may_be_behind}

    def outdate(self, kept: dict[int, int]) -> None:
        """The steps that go beyond these slots' `kept` tokens no longer describe them."""
        self.changed = next(_serials)
        for step in self.steps:
            spans = zip(step.slots, step.starts, step.counts, strict=True)
            if any(n and slot in kept and start + n > kept[slot] for slot, start, n in spans):
                step.is_outdated = True


class StepId:
    """What the CPU knows of a step: its cache, and where each slot's new tokens start."""

    def __init__(
        self, origin: Origin, slots: list[int], starts: list[int], counts: list[int]
    ) -> None:
        self.origin, self.slots, self.starts, self.counts = origin, slots, starts, counts
        self.serial = UNCHECKED if origin.has_uncounted else next(_serials)
        self.is_outdated = False
        self._shared: dict[tuple[Hashable, torch.device], Any] = {}
        self._closes: dict[int, bool] = {}
        origin.steps.add(self)

    def check(self, origin: Origin) -> None:
        # Compiled code would recompile for each cache. There the counts show most such mistakes.
        if not torch.compiler.is_compiling() and self.origin is not origin:
            raise ValueError("offsets must be a batch of this cache, got one of another")
        if self.is_outdated:
            fail(
                ValueError,
                "this batch is out of date: one of its slots has been freed, rolled back, replaced "
                "or loaded since Cache.extend returned it",
            )

    @functools.cached_property
    def spans(self) -> tuple[NDArray[np.int64], ...]:
        """For the slots with new tokens: their rows of the counts, their starts and their ends."""
        spans = np.array([self.slots, self.starts, self.counts], np.int64)
        slots, starts, counts = spans if all(self.counts) else spans[:, spans[2] > 0]
        return slots + 1, starts, starts + counts

    @functools.cached_property
    def decodes(self) -> int:
        """How many slots it has if each gets one token, and else 0."""
        return len(self.counts) if {*self.counts} == {1} else 0

    def closes_group(self, ratio: Any) -> bool:
        """Whether some slot's new tokens complete an entry."""
        if ratio not in self._closes:
            spans = zip(self.starts, self.counts, strict=True)
            self._closes[ratio] = any(start % ratio + count >= ratio for start, count in spans)
        return self._closes[ratio]

    def shared(self, name: Hashable, device: torch.device, make: Callable[[], T]) -> T:
        """`make()`, which is called once for all the layers on a device. Only for eager code."""
        if (key := (name, device)) not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def spans_on(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The rows and the starts of the `spans`, and their first two columns afterwards."""

        def sent() -> tuple[Tensor, Tensor, Tensor]:
            spans = np.array([*self.spans, np.full_like(self.spans[0], self.serial)])
            on_device = to_device(torch.from_numpy(spans), device)
            return on_device[0], on_device[1], on_device[2:].T

        return self.shared("counts", device, sent)


def advance(counts: Tensor, on_host: NDArray[np.int64], step: StepId) -> None:
    """Check and count an eager step. The device is read only if `on_host` does not fit."""
    rows, starts, ends = step.spans
    origin = step.origin
    if is_read := counts.is_cpu or on_host[rows].tobytes() != starts.tobytes():
        on_host[:] = counts[:, 0].cpu().numpy()
        for index in np.flatnonzero(on_host[rows] != starts):
            check_count(origin, rows[index] - 1, on_host[rows[index]], starts[index])
    on_host[rows] = ends
    sent_rows, sent_starts, advanced = step.spans_on(counts.device)
    if origin.may_be_behind and not is_read:
        require(counts[sent_rows, 0] == sent_starts, _OUT_OF_STEP)
    counts[:, :2].index_copy_(0, sent_rows, advanced)


def check_count(origin: Origin, slot: int, held: int, start: int) -> None:
    if held == DAMAGED:
        raise ValueError(
            f"slot {slot} was damaged by a call that failed while it wrote, or after it had "
            "written more than can be rolled back: free it, or reset a patched model's own cache"
        )
    if held > start:
        raise ValueError(_RAN_TWICE)
    if held < start and not origin.has_uncounted:
        raise ValueError(
            f"slot {slot} had {start} tokens before this batch, and this layer was given {held}: "
            "an earlier batch never ran, or failed; roll its tokens back if max_rollback allows, "
            "or free the slot"
        )


def checked_on_device(
    before: Tensor, starts: Tensor, lengths: Tensor, serial: Tensor, unseen_rollback: int | None
) -> Tensor:
    """What the rows `before` of the counts hold after a step, which is checked without the host.

    An exported program may have buffers of its own, which its cache never frees or rolls back. It
    gives `unseen_rollback`, the most tokens that may have been dropped in that way.
    """
    held, last, changed, kept = before.unbind(1)
    ends = (starts + lengths).long()

    def is_later(than: Tensor) -> Tensor:
        return (serial > than) | (than - serial >= _SERIAL_REACH)

    fits = held == starts
    if unseen_rollback is not None:
        fits = (starts == 0) | ((held >= starts) & (held <= starts + unseen_rollback))
    fits = fits & is_later(last) & (is_later(changed) | (ends <= kept)) & (serial != OUTDATED)
    fits = fits | (lengths == 0) | ((serial == UNCHECKED) & ((held != DAMAGED) | (starts == 0)))
    # The op raises ValueError on the CPU, and a GPU's assertion fuses with its neighbours.
    (torch.ops.c128.require if fits.is_cpu else require)(fits, _OUT_OF_STEP)
    column = torch.arange(4, device=ends.device)
    return (
        ends.where(fits, DAMAGED).unsqueeze(1).where(column == 0, before.where(column > 1, serial))
    )


def after(earlier: Tensor, x: Tensor) -> Tensor:
    """`x`, but a compiler cannot put its users before the work that makes `earlier`."""
    if not (torch.compiler.is_compiling() and earlier.shape[0]):
        return x
    return x.where(earlier[(0,) * earlier.dim()] > 0, x)


@torch.inference_mode(False)
def writable(x: Tensor) -> Tensor:
    """`x`, or a copy if it was made in inference mode, outside which nothing may write to it."""
    if not x.is_inference():
        return x
    clone = x.clone()
    vars(clone).update(vars(x))  # the marks for the compiler
    return clone


def runs_once(x: Tensor) -> bool:
    """Whether an op on `x` runs once and now, and is not being traced or captured."""
    if torch.compiler.is_compiling() or is_traced(x):
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def to_device(x: Tensor, device: torch.device) -> Tensor:
    is_cuda = device.type == "cuda"
    return (_queueable(x) if is_cuda else x).to(device, non_blocking=is_cuda)


def copy_to_device(x: Tensor, target: Tensor) -> None:
    is_cuda = target.is_cuda
    target.copy_(_queueable(x) if is_cuda else x, non_blocking=is_cuda)


def _queueable(x: Tensor) -> Tensor:
    """A copy to a GPU may make the host wait, unless it is small or from pinned memory."""
    return x.contiguous().pin_memory() if x.nbytes > _SMALL_COPY_BYTES else x
