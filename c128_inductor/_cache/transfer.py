"""Takes what the host has planned to the device: a step in one copy, and the rows that it names."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from c128_inductor._cache.plan import Step, write_serial
from c128_inductor._cache.progress import copy_to_device, to_device
from c128_inductor._compat import clone_each, copy_each, current_stream, expect_other_rows, is_eager


class Packed:
    """A planned step, and its arrays joined into one of int32 `words`."""

    def __init__(self, planned: Step) -> None:
        arrays = [x.view(np.int32) if x.itemsize == 1 else x for x in planned._tensors()]
        self.step, self.shapes = planned, [x.shape for x in arrays]
        self.words = np.concatenate(arrays, axis=None, dtype=np.int32)
        start, table = arrays[0].size + arrays[1].size, arrays[2]
        self._table = self.words[start : start + table.size].reshape(table.shape)

    def numbered(self, serial: int) -> Self:
        write_serial(self._table, serial)
        return self

    def editable(self) -> Self:
        """Make the step's arrays views of the words, so that it can change with no new packing."""
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        parts = (self.words[begin:end] for begin, end in itertools.pairwise(ends))
        self.step = self.step._map(
            lambda x: next(parts).view(np.uint8 if x.itemsize == 1 else np.int32).reshape(x.shape)
        )
        return self


class Staging:
    """A buffer on the device that receives a step's arrays, and an int32 view of each.

    Making the views takes longer than the copy, so they are kept while the shapes stay the same.
    One stream orders the copy of a step after the reads of the one before it.
    """

    def __init__(self) -> None:
        self._layout: Any = None

    def new_step(self, packed: Packed, device: torch.device) -> Step:
        """Each tensor gets its own memory, since compiled graphs guard on how inputs alias."""
        copies = iter(clone_each(self._receive(packed, device)))
        step = packed.step._map(
            lambda x: next(copies).view(torch.uint8) if x.itemsize == 1 else next(copies)
        )
        for x in () if step._is_fixed else step._tensors():
            expect_other_rows(x)
        return step

    def overwrite(self, out: Step, packed: Packed) -> Step:
        views = self._receive(packed, out.offsets.device)
        if "_words" not in vars(out):  # kept, since a step may be overwritten many times
            pairs = zip(out._tensors(), views, strict=True)
            vars(out)["_words"] = [x.view(-1).view(torch.int32).view_as(y) for x, y in pairs]
        copy_each(vars(out)["_words"], views)
        return out

    def _receive(self, packed: Packed, device: torch.device) -> list[Tensor]:
        """The views, which hold the step until the next call."""
        words, shapes = torch.from_numpy(packed.words), packed.shapes
        layout = shapes, device, current_stream(device), torch.is_inference_mode_enabled()
        if layout != self._layout or not is_eager():
            self._layout, self._buffer = None, torch.empty_like(words, device=device)
            parts = self._buffer.split_with_sizes([*map(math.prod, shapes)])
            self._views = [
                x.view(n) if len(n) > 1 else x for x, n in zip(parts, shapes, strict=True)
            ]
            self._layout = layout if is_eager() else None
        copy_to_device(words, self._buffer)
        return self._views


def row_copier(moves: list[tuple[int, int]]) -> Callable[[Tensor], None]:
    """A function that copies the first row of each pair to the second."""
    pairs = on_any_device(moves)

    def copy_rows(x: Tensor) -> None:
        if moves:
            sources, targets = pairs(x.device).unbind(1)
            x[targets] = x[sources]

    return copy_rows


def on_any_device(values: Any) -> Callable[[torch.device], Tensor]:
    """A function that gives `values` on a device, and copies them there once."""
    return functools.cache(functools.partial(to_device, torch.tensor(values, device="cpu")))
