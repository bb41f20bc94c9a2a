"""The plan of one call of a patched model, which it hands to each of its attention modules."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._cache.eager import cached_batch, locate
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.model import Cache
from c128_inductor._cache.training import Shadows, TrainingBatch
from c128_inductor._cache.transformed import TransformedBatch, TransformedTrainingBatch
from c128_inductor._compat import is_under_func_grad, map_tensors


class ForwardBatch:
    """The batch of one call of the model, planned once for all its layers.

    Attributes:
        batch: describes the flattened `[B, T]` tokens, or the ones that `rows` lists.
        cache: beside a step, its `Cache` or the memory for each `layer_idx`.
        has_padding: false if every one of the `[B, T]` is known to be a token.
        fill: a step that stores the same tokens, beside a whole batch that gives them gradients.
        shadows: beside a step with gradients, those of each layer that keeps a graph.
        follows_positions: whether a step is rotated by the call's `position_ids`, if it has any.
        default_positions: `[T]`, what stands for those otherwise, unless the tokens' count does.
        is_causal: false if a token also sees the window after it.
    """

    positions: Tensor
    is_token: Tensor
    follows_positions = False
    default_positions: Tensor | None = None
    is_causal = True

    def __init__(
        self,
        batch: Batch,
        cache: Cache | dict[int, Memory] | None = None,
        rows: Tensor | None = None,
        has_padding: bool = True,
    ) -> None:
        self.batch, self.cache, self.rows, self.has_padding = batch, cache, rows, has_padding
        self.fill: ForwardBatch | None = None
        self.shadows: dict[int, Shadows | None] | None = None
        self.is_first = False  # whether its cache held nothing before
        self.has_run = False
        self.is_checked = False  # whether the call's `position_ids` need no more looking at

    def located(self) -> Self:
        """A copy with each packed row's `positions` and `is_token`, found once for all layers."""
        plan = type(self)(self.batch, self.cache, self.rows, self.has_padding)
        plan.positions, plan.is_token = locate(self.batch)
        plan.shadows = self.shadows
        return plan

    def batch_of(self, layer: Any) -> Batch:
        cache, step = self.cache, self.batch
        if cache is None:
            return step
        memory = cache[layer if isinstance(cache, Cache) else layer.layer_idx]
        shadows = None if self.shadows is None else self.shadows[layer.layer_idx]
        if shadows is not None and torch.is_grad_enabled():
            kind = TransformedTrainingBatch if is_under_func_grad() else TrainingBatch
            return kind(step, memory, shadows)  # type: ignore[arg-type]
        bound = TransformedBatch if is_under_func_grad() else cached_batch
        return bound(step, memory)  # type: ignore[arg-type]

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if self.rows is None else x[self.rows]

    def unpack(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """The inverse of `pack`, with zeros for what that left out."""
        if self.rows is not None:
            x = x.new_zeros(rows * columns, *x.shape[1:]).index_copy(0, self.rows, x)
        return x.unflatten(0, (rows, columns))

    def to(self, device: torch.device | None, non_blocking: bool = False) -> Self:
        """Accelerate calls this for each layer of a model that is spread over devices."""
        if device is None or self.batch.offsets.device == torch.device(device):
            return self
        plan = _mapped(self, lambda x: x.to(device))
        plan.batch = _mapped(self.batch, lambda x: x.to(device))
        plan.fill = self.fill and self.fill.to(device)
        return plan


def _mapped(record: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `record`, with `function` applied to the tensors among its attributes."""
    clone = object.__new__(type(record))  # a cache would take `copy.copy` of its step for an export
    fields = {name: x for name, x in vars(record).items() if name != "batch"}
    vars(clone).update(map_tensors(function, fields))
    return clone
