"""Turns a step that was planned in NumPy into tensors, with one copy to the device."""

import numpy as np
import torch
from torch import Tensor

from c128_inductor._cache.plan import Step
from c128_inductor._cache.progress import to_device
from c128_inductor._compat import copy_each, expect_other_rows


def new_step(planned: Step, device: torch.device) -> Step:
    """Each tensor gets its own memory, since compiled graphs guard on how their inputs alias."""

    def allocate(x: np.ndarray) -> Tensor:
        dtype = torch.uint8 if x.dtype == np.uint8 else torch.int32
        tensor = torch.empty(x.shape, dtype=dtype, device=device)
        return tensor if planned._is_fixed else expect_other_rows(tensor)

    return overwrite(planned._map(allocate), planned)


def overwrite(out: Step, planned: Step) -> Step:
    if "_words" not in vars(out):  # kept, since a step may be overwritten many times
        vars(out)["_words"] = [_words(x) for x in out._tensors()]
    arrays = [x.view(np.int32) if x.dtype == np.uint8 else x for x in planned._tensors()]
    words = torch.from_numpy(np.concatenate(arrays, axis=None, dtype=np.int32))
    sources = to_device(words, out.offsets.device).split_with_sizes([x.size for x in arrays])
    copy_each(vars(out)["_words"], [*sources])
    return out


def _words(x: Tensor) -> Tensor:
    if x.dim() == 1:
        return x
    return (x.view(torch.int32) if x.dtype == torch.uint8 else x).view(-1)
