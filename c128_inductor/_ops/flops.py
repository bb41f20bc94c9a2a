"""Gives `FlopCounterMode` the count that each op declares, and helps the ops to count.

As in PyTorch, only products count, at two FLOPs for each multiply-add. A count is exact if the
table is on the CPU, and is otherwise an upper bound from the shapes.
"""

import sys
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch import Tensor

from c128_inductor._ops.registry import KERNEL_OPS, KernelOp
from c128_inductor.kernels.common.table import Tokens, is_readable
from c128_inductor.kernels.common.visible import Visible

_FLOP_COUNTER = "torch.utils.flop_counter"


def dot_flops(q: Tensor, pairs: int) -> int:
    """Of multiplying all the heads of a token of `q` by a key, for so many pairs of the two."""
    return 2 * pairs * q.shape[1] * q.shape[2]


def entry_pairs(inputs: Any, entry_rows: int, indices: Tensor | None = None) -> int:
    """The pairs of a token of `inputs.q` and an entry that it sees, among any that it lists."""
    rows = inputs.q.shape[0]
    if not is_readable(inputs.table):
        return rows * (entry_rows if indices is None else indices.shape[1])
    visible = Visible.entries(Tokens.of(inputs.table, rows), inputs.ratio)
    return int((visible.count if indices is None else visible.listed(indices, 0)[1]).sum())


def register_with_flop_counter() -> None:
    """Now if PyTorch's counter is imported, or else when it is. Importing it would load Triton."""
    if module := sys.modules.get(_FLOP_COUNTER):
        _register(module)
    else:
        sys.meta_path.insert(0, _ImportHook())


class _ImportHook:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _FLOP_COUNTER else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


def _register(flop_counter: ModuleType) -> None:
    for op in KERNEL_OPS:
        if op.count_flops is not None:
            register = flop_counter.register_flop_formula(op.overload.overloadpacket, get_raw=True)
            register(partial(_count, op))


def _count(op: KernelOp, *args: Any, out_val: Any) -> int:
    assert op.count_flops is not None
    return op.count_flops(op.bind(args).inputs)
