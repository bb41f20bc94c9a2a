"""Small ops without a kernel, which keep a check, a size or a note inside a compiled graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from c128_inductor._compat import unknown_size
from c128_inductor.kernels.common import table as tables

# Each is told why a routed module's call of SDPA goes to PyTorch. Dynamo guards on the length of
# this list, so only the graphs that are traced while somebody listens hold `note_sdpa`.
sdpa_listeners: list[Callable[[str], None]] = []


@torch.library.custom_op("c128::require", mutates_args=())
def _require(condition: Tensor, message: str) -> None:
    """A check of values that stays in a compiled graph, and fails there as it does in eager."""
    tables.require(condition, message)


_require.register_fake(lambda condition, message: None)
_require.register_vmap(lambda _, __, condition, message: (_require(condition, message), None))
torch.fx.has_side_effect(torch.ops.c128.require.default)


@torch.library.custom_op("c128::read_size", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _read_size(size: Tensor) -> int:
    """`size.item()` without the graph break. Tracing assumes only that it is not negative.

    Inside `vmap` it is the greatest of the samples' sizes.
    """
    return int(size)


_read_size.register_fake(lambda size: unknown_size())
_read_size.register_vmap(lambda _, __, sizes: (_read_size(sizes.max()), None))


@torch.library.custom_op("c128::note_sdpa", mutates_args=())
def _note_sdpa(reason: str) -> None:
    """This is an op so that the note keeps its place among the other calls when a graph runs."""
    for listener in dict.fromkeys(sdpa_listeners):  # two threads may have added the same one
        listener(reason)


_note_sdpa.register_fake(lambda reason: None)
torch.fx.has_side_effect(torch.ops.c128.note_sdpa.default)


def note_declined_sdpa(reason: str) -> None:
    """Tell any listener that a routed module's call goes to PyTorch."""
    if sdpa_listeners:
        torch.ops.c128.note_sdpa(reason)
