"""Turns a step that was planned in NumPy into tensors, with one copy to the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from c128_inductor._cache.plan import Step
from c128_inductor._cache.progress import to_device
from c128_inductor._compat import clone_each, copy_each, expect_other_rows


def new_step(planned: Step, device: torch.device) -> Step:
    """Each tensor gets its own memory, since compiled graphs guard on how their inputs alias."""
    copies = iter(clone_each(_send(planned, device)))

    def shaped(x: Any) -> Tensor:
        tensor = next(copies)
        if x.ndim > 1:
            tensor = (tensor.view(torch.uint8) if x.itemsize == 1 else tensor).resize_(*x.shape)
        return tensor if planned._is_fixed else expect_other_rows(tensor)

    return planned._map(shaped)


def overwrite(out: Step, planned: Step) -> Step:
    if "_words" not in vars(out):  # kept, since a step may be overwritten many times
        vars(out)["_words"] = [x.view(-1).view(torch.int32) for x in out._tensors()]
    copy_each(vars(out)["_words"], _send(planned, out.offsets.device))
    return out


def _send(planned: Step, device: torch.device) -> tuple[Tensor, ...]:
    """The step's arrays as flat int32 views of one tensor."""
    arrays = [x.view(np.int32) if x.itemsize == 1 else x for x in planned._tensors()]
    words = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int32))
    return to_device(words, device).split_with_sizes([x.size for x in arrays])
