"""Runs a program on a block of the `torch` backend, an op at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.attention.mods.derivative import slope_by_score, slopes_of
from c128_inductor.kernels.attention.mods.nodes import BOOL, FLOAT, INT32, INT64, Node, in_order
from c128_inductor.kernels.attention.mods.program import loads
from c128_inductor.kernels.attention.shared.options import LogitOptions
from c128_inductor.kernels.attention.shared.torch_logits import Logits
from c128_inductor.kernels.common.table import is_readable

# A lower logit hides its key, as it does in the GPU kernels, where it overflows in base 2.
_LOWEST_LOGIT = -1e38

_DTYPES = {BOOL: torch.bool, INT32: torch.int32, INT64: torch.int64}
_RENAMED: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
    "quotient": functools.partial(torch.div, rounding_mode="trunc"),
}

_slopes_of = functools.lru_cache(maxsize=256)(slopes_of)


class ModLogits(Logits):
    """The logits under the program `mods`.

    Args:
        indices: `b`, `h`, `q_idx` and `kv_idx`, which broadcast to `dots`.
        sums: by the number of a captured tensor, where `grad_dots` adds its gradient.
    """

    def __init__(
        self,
        dots: Tensor,
        seen: Tensor,
        options: LogitOptions,
        mods: str,
        captured: Sequence[Tensor],
        indices: dict[str, Tensor],
        sums: dict[int, Tensor],
    ) -> None:
        super().__init__(dots, seen, options)
        self._program, self._captured, self._sums = loads(mods), captured, sums
        self._inputs = {"score": self.values} | {name: x.int() for name, x in indices.items()}
        self._dtypes, self._known = _DTYPES | {FLOAT: dots.dtype}, dict[Node, Tensor]()
        self.seen = self.seen & self._evaluate(self._program.mask)
        self.values = self._evaluate(self._program.logit).expand(dots.shape)
        self.seen = self.seen & ~(self.values < _LOWEST_LOGIT)

    def dropped(self, weights: Tensor) -> Tensor:
        keep = self._program.keep
        return weights if keep.is_constant(1) else weights * self._evaluate(keep)

    def grad_dots(self, grad_logits: Tensor) -> Tensor:
        slopes = _slopes_of(self._program.logit)
        for node, slope in slopes.items():
            if node.op == "load" and node.value in self._sums:
                self._add(node, (grad_logits * self._evaluate(slope)).where(self.seen, 0))
        return super().grad_dots(grad_logits * self._evaluate(slope_by_score(slopes)))

    def _add(self, load: Node, terms: Tensor) -> None:
        total, offsets = self._sums[load.value], terms.new_zeros((), dtype=torch.int64)
        for index, size in zip(self._indices(load), total.shape, strict=False):
            offsets = offsets * size + index
        terms = terms.to(total.dtype).sum_to_size(offsets.shape)
        if total.numel():
            total.view(-1).index_add_(0, offsets.flatten(), terms.flatten())

    def _evaluate(self, result: Node) -> Tensor:
        for node in in_order([result]):
            if node not in self._known:
                self._known[node] = self._compute(node, *(self._known[x] for x in node.operands))
        return self._known[result]

    def _compute(self, node: Node, *operands: Any) -> Tensor:
        dtype = self._dtypes[node.dtype]
        if node.op == "input":
            return self._inputs[node.value]
        if node.op == "constant":
            wide = torch.float64 if node.dtype == FLOAT else dtype  # it may overflow to inf
            return self.values.new_full((), node.value, dtype=wide).to(dtype)
        if node.op == "load":
            return self._load(node).to(dtype)
        if node.op == "cast":
            return operands[0].to(dtype)
        if node.op in ("quotient", "fmod") and node.dtype != FLOAT:
            is_zero = operands[1] == 0
            if self._happens(is_zero):
                raise ZeroDivisionError("a mod divides an integer by zero")
            operands = operands[0], operands[1].masked_fill(is_zero, 1)
        return (_RENAMED.get(node.op) or getattr(torch, node.op))(*operands)

    def _load(self, load: Node) -> Tensor:
        tensor, indices = self._captured[load.value], self._indices(load)
        if not indices:
            return tensor
        if is_readable(tensor) and not tensor.numel():
            return tensor.new_zeros(())
        return torch.ops.aten.index(tensor, indices)

    def _indices(self, load: Node) -> list[Tensor]:
        """Within the tensor, also for the pairs that are hidden."""
        shape, indices = self._captured[load.value].shape, []
        for dim, (operand, size) in enumerate(zip(load.operands, shape, strict=True)):
            given = self._known[operand].long()
            index = given.where(given >= 0, given + size)
            indices.append(index.clamp(0, size - 1))
            if self._happens(outside := (index < 0) | (index >= size)):
                wrong = given.masked_select(outside & self.seen)[0]
                raise IndexError(
                    f"a mod reads index {wrong} of dimension {dim} of a captured tensor "
                    f"of shape {list(shape)}"
                )
        return indices

    def _happens(self, fault: Tensor) -> bool:
        """For a pair that is seen. On a GPU the host would have to wait, so it does not look."""
        return is_readable(fault) and bool(fault.any()) and bool((fault & self.seen).any())
