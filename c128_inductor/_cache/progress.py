"""Notices a batch that never ran, ran twice or is out of date.

`Cache.extend` counts a batch's tokens at once, and the layers store them later. So each ring buffer
keeps its own count of the tokens that it has been given, and a step must begin where that ends.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._compat import at_fixed_address, fail, is_traced, outside_func_grad
from c128_inductor.kernels.common.table import require

T = TypeVar("T")

DAMAGED = -1  # the count of a slot whose write was interrupted

_SMALL_COPY_BYTES = 64 * 1024  # CUDA queues a copy of up to this size with its data

_RAN_TWICE = (
    "this layer has had this batch, or a later one: call Cache.extend for each step, and use a "
    "layer once in a model"
)
_OUT_OF_STEP = (
    "a slot of this batch is out of step with the cache: this batch ran twice, or an earlier one "
    "never ran or failed; free the slot"
)


class Origin:
    """Identifies a cache, and knows those of its steps that still exist.

    Attributes:
        is_exported: whether a program may have run any of them. It counts no tokens.
        exported: for each slot, the length up to which a program may have stored its tokens.
    """

    def __init__(self, exported: Iterable[int] = (), is_exported: bool = False) -> None:
        self.exported, self.is_exported = np.fromiter(exported, np.int64), is_exported
        self.steps: weakref.WeakSet[StepId] = weakref.WeakSet()
        self._exported_steps = int(is_exported)
        self.lock = threading.RLock()  # held while sequences change or a step is planned

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.exported.tolist(), self.is_exported)

    def count_exported(self, change: int) -> None:
        self._exported_steps += change
        self.is_exported = self._exported_steps > 0
        if not self.is_exported:
            self.exported[:] = 0

    def outdate(self, slots: Iterable[int]) -> None:
        """The steps that were planned for these slots no longer describe them."""
        changed = set(slots)
        for step in self.steps:
            if any(n and slot in changed for slot, n in zip(step.slots, step.counts, strict=True)):
                step.is_outdated = True


class StepId:
    """What the CPU knows of a step: its cache, and where each slot's new tokens start."""

    def __init__(
        self, origin: Origin, slots: list[int], starts: list[int], counts: list[int]
    ) -> None:
        self.origin, self.slots, self.starts, self.counts = origin, slots, starts, counts
        self.is_outdated = self.was_flattened = self.is_exported = self.is_counted = False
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

    def note_flattened(self) -> None:
        """It was taken apart, so it may have gone to an exported program."""
        if not self.was_flattened:
            self.check(self.origin)
            self.was_flattened = True
            self.note_exported()

    def note_exported(self) -> None:
        """A program may run it, and that counts no tokens."""
        if not (self.is_exported or self.is_counted):
            self.origin.count_exported(1)
        self.is_exported = True
        if self.origin.is_exported:  # eager layers and programs may share a step
            places, _, ends = self.spans
            np.maximum.at(self.origin.exported, places - 1, ends)

    def note_counted(self) -> None:
        """An eager layer has it. If it was taken apart, that was by a tool such as a profiler."""
        self.is_counted = True
        if self.is_exported:
            self.origin.count_exported(-1)

    @functools.cached_property
    def spans(self) -> tuple[NDArray[np.int64], ...]:
        """For the slots with new tokens: their places in `TokenCounts`, their starts and ends."""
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

    def spans_on(self, device: torch.device) -> tuple[Tensor, ...]:
        """The `spans`."""

        def sent() -> tuple[Tensor, ...]:
            return to_device(torch.from_numpy(np.array(self.spans)), device).unbind()

        return self.shared("counts", device, sent)


class TokenCounts:
    """How many tokens of each slot a ring has been given. Item 0 is for padding, and slots follow.

    Compiled code and CUDA graphs check and advance `on_device`. Eager code checks `on_host`, so
    that it can raise without waiting for a GPU, and reads the device only if that check fails. Once
    `on_host` may be behind, it checks `on_device` too.
    """

    may_be_behind = False

    @torch.inference_mode(False)
    def __init__(self, counts: list[int], device: torch.device) -> None:
        self.on_host = torch.tensor([0, *counts], device="cpu")
        self.on_device = at_fixed_address(self.on_host.to(device, copy=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.on_host, self.on_device = (
            writable(state["on_host"].cpu()),
            writable(state["on_device"]),
        )
        self.may_be_behind = state.get("may_be_behind", False)

    def read(self) -> list[int]:
        """Each slot's count. This waits for the device."""
        if not self.on_device.is_meta:
            self.on_host.copy_(self.on_device)
        return self.on_host[1:].tolist()

    def edit(self, change: Callable[[Tensor], Any]) -> None:
        """`change` writes to a tensor with an item for each slot."""
        change(self.on_host[1:])
        change(self.on_device[1:])

    @outside_func_grad
    def advance(self, step: StepId) -> None:
        if not step.is_counted:
            step.note_counted()
        places, starts, ends = step.spans
        counts = self.on_host.numpy()
        if is_read := self.on_device.is_cpu or counts[places].tobytes() != starts.tobytes():
            self.read()
            for index in np.flatnonzero(counts[places] != starts):
                _check_count(step.origin, places[index] - 1, counts[places[index]], starts[index])
        counts[places] = ends
        sent_places, sent_starts, sent_ends = step.spans_on(self.on_device.device)
        if self.may_be_behind and not is_read:
            require(self.on_device[sent_places] == sent_starts, _OUT_OF_STEP)
        self.on_device.index_copy_(0, sent_places, sent_ends)

    def advance_on_device(
        self, places: Tensor, starts: Tensor, counts: Tensor, origin: Origin | None
    ) -> None:
        """A step without an `origin` is a copy, of which nothing is known. It is only counted."""
        self.may_be_behind = True
        places, ends = places.long().where(counts > 0, 0), (starts + counts).long()
        if origin is not None:
            held = self.on_device[places]
            fits = (held >= 0) & (held <= starts) if origin.is_exported else held == starts
            fits = fits | (counts == 0)
            # The op raises ValueError on the CPU, and a GPU's assertion fuses with its neighbours.
            (torch.ops.c128.require if fits.is_cpu else require)(fits, _OUT_OF_STEP)
            ends = ends.where(fits, DAMAGED)
        self.on_device.index_put_((places,), ends)

    @outside_func_grad
    def damage(self, slots: list[int]) -> None:
        self.edit(lambda x: x.index_fill_(0, x.new_tensor(slots), DAMAGED))


def _check_count(origin: Origin, slot: int, held: int, start: int) -> None:
    if held == DAMAGED:
        raise ValueError(
            f"slot {slot} was damaged by a call that failed while it wrote, or after it had "
            "written more than can be rolled back: free it, or reset a patched model's own cache"
        )
    if held > start:
        raise ValueError(_RAN_TWICE)
    if origin.exported[slot] < start:
        raise ValueError(
            f"slot {slot} had {start} tokens before this batch, and this layer was given {held}: "
            "an earlier batch never ran, or failed; roll its tokens back if max_rollback allows, "
            "or free the slot"
        )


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
