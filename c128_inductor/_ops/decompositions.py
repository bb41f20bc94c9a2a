"""Each op as standard ATen ops: the formula of its `torch` backend, over all rows at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from c128_inductor._ops.composite import COMPOSITES
from c128_inductor._ops.registry import KERNEL_OPS
from c128_inductor.kernels.common import table as tables


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that removes every op of this library.

    The program then runs where the library is not installed. Its attention takes memory for
    `N * window * D` keys and `N * H * (window + N / R)` logits, which the kernels never store.
    """
    return {
        **COMPOSITES,
        torch.ops.c128.require.default: tables.require,
        torch.ops.c128.read_size.default: Tensor.item,
        **{op.overload: partial(op.apply, op.formula) for op in KERNEL_OPS if op.formula},
    }
