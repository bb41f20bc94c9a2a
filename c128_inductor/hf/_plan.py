"""The plan of one call of a patched model, which it hands to each of its attention modules."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._cache.eager import cached_batch, locate
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.model import Cache
from c128_inductor._compat import map_tensors
from c128_inductor.hf._tensor_step import TensorStep


class ForwardBatch:
    """The batch of one call of the model, planned once for all its layers.

    Attributes:
        batch: describes the flattened `[B, T]` tokens, or the ones that `rows` lists. It is None
            for a `TensorStep`'s first call, until `forward` plans that as a whole batch.
        cache: beside a step, its `Cache` or the memory for each `layer_idx`. Or a `TensorStep`.
        has_padding: false if every one of the `[B, T]` is known to be a token.
        ends: `[B]`, beside a whole batch that is kept: the packed row after each row's last token.
        follows_positions: whether a step is rotated by the call's `position_ids`, if it has any.
        counts_padding: whether it is rotated by its `columns` otherwise, or by the tokens' count.
        shifts: what is added to each packed token's count to give its position, if anything.
        is_causal: false if a token also sees the window after it.
    """

    positions: Tensor
    is_token: Tensor
    columns: Tensor | None = None
    follows_positions: bool | Tensor = False
    counts_padding: bool | Tensor = False
    is_causal = True
    ends: Tensor | None = None
    shifts: Tensor | None = None

    def __init__(
        self,
        batch: Any,
        cache: Cache | dict[int, Memory] | TensorStep | None = None,
        rows: Tensor | None = None,
        has_padding: bool = True,
    ) -> None:
        self.batch, self.cache, self.rows, self.has_padding = batch, cache, rows, has_padding
        self.has_started = self.has_run = False
        self.is_checked = False  # whether the call's `position_ids` need no more looking at

    def located(self) -> Self:
        """A copy with each packed row's `positions` and `is_token`, found once for all layers."""
        plan = type(self)(self.batch, self.cache, self.rows, self.has_padding)
        plan.positions, plan.is_token = locate(self.batch)
        if self.shifts is not None:
            plan.positions = plan.positions + self.shifts
        return plan

    def batch_of(self, layer: Any) -> Batch:
        cache, step = self.cache, self.batch
        if cache is None:
            return step  # type: ignore[no-any-return]
        if isinstance(cache, TensorStep):
            return cache.bind(step, self.ends, layer)
        return cached_batch(step, cache[layer if isinstance(cache, Cache) else layer.layer_idx])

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
        if (
            device is None
            or self.batch is None
            or self.batch.offsets.device == torch.device(device)
        ):
            return self
        plan = _mapped(self, lambda x: x.to(device))
        plan.batch = _mapped(self.batch, lambda x: x.to(device))
        return plan


def _mapped(record: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of `record`, with `function` applied to the tensors among its attributes."""
    clone = object.__new__(type(record))  # a cache would take `copy.copy` of its step for an export
    fields = {name: x for name, x in vars(record).items() if name != "batch"}
    vars(clone).update(map_tensors(function, fields))
    return clone
