"""A patched attention module, and the batch that its model hands to it."""

import copy
from typing import Any, Self

import torch
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

from c128_inductor._batch.batch import Batch
from c128_inductor._cache.model import Cache
from c128_inductor._compat import fail, map_tensors
from c128_inductor.nn import CompressedAttention


class ForwardBatch:
    """The batch of one call of the model, planned once for all its layers.

    It describes the flattened `[B, T]` tokens, or only the ones that `rows` lists.
    """

    def __init__(
        self, batch: Batch, cache: Cache | None = None, rows: Tensor | None = None
    ) -> None:
        self.batch, self.cache, self.rows = batch, cache, rows

    def to(self, device: torch.device | None, non_blocking: bool = False) -> Self:
        """Accelerate calls this for each layer of a model that is spread over devices."""
        if device is None or self.batch.offsets.device == torch.device(device):
            return self
        batch = copy.copy(self.batch)
        fields, rows = map_tensors(lambda x: x.to(device), (vars(batch), self.rows))
        vars(batch).update(fields)
        return type(self)(batch, self.cache, rows)


class PatchedAttention(CompressedAttention, DeepseekV4Attention):  # type: ignore[misc]
    """`patch` sets a module's `__class__` to this, which keeps its hooks and weights in place."""

    original_config: Any

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, *_: Any, c128_plan: ForwardBatch | None = None, **__: Any
    ) -> tuple[Tensor, None]:
        if c128_plan is None:
            fail(TypeError, "a patched attention is called by its model, which plans the batch")
        x, rows = hidden_states.flatten(0, 1), c128_plan.rows
        y = super().forward(x if rows is None else x[rows], c128_plan.batch, cache=c128_plan.cache)
        if rows is not None:
            y = y.new_zeros(x.shape).index_copy(0, rows, y)
        return y.view(hidden_states.shape), None

    def _entries(self, compressor: Any, *arguments: Any) -> Tensor:
        """Load an offloaded compressor's weights first.

        Accelerate does that when a module is called, but we only read the compressor's attributes.
        """
        if not compressor.position_bias.is_meta or not hasattr(compressor, "_hf_hook"):
            return super()._entries(compressor, *arguments)
        from accelerate.utils import align_module_device

        with align_module_device(compressor):
            return super()._entries(compressor, *arguments)
