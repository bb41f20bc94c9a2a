"""The rotary table for each `rope_type` that ours does not compute, such as "dynamic"."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from c128_inductor._batch.batch import Batch
from c128_inductor.kernels.common.table import Sequences

# Releases after 5.17 also rotate each row's unfinished group, and give every angle twice.
_IS_NEWER = hasattr(modeling.DeepseekV4RotaryEmbedding, "recomposition_frequencies")


class TransformersRotary(nn.Module):
    """Calls transformers' own module.

    Its frequencies may follow the greatest position that it has been given. So tokens and entries
    have one each, as they do in the unpatched model.
    """

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.kind, device = attention.rope_layer_type, attention.sinks.device
        with torch.device("cpu" if device.type == "meta" else device):
            self.tokens = modeling.DeepseekV4RotaryEmbedding(attention.config)
            self.entries = modeling.DeepseekV4RotaryEmbedding(attention.config)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._table(self.tokens, positions)

    def of_entries(self, batch: Batch, ratio: int) -> tuple[Tensor, Tensor]:
        """The greatest position is made the one that transformers would reach."""
        _, length, position, *_ = Sequences(*batch._table(ratio).long().unbind(1))
        groups = (position + length) // ratio
        if _IS_NEWER:
            groups = position // ratio + (length + ratio - 1) // ratio
        last = (groups.max() - 1).clamp(min=0) * ratio
        positions = torch.cat([batch._entry_positions(ratio).minimum(last), last[None]])
        cos, sin = self._table(self.entries, positions)
        return cos[:-1], sin[:-1]

    def _table(self, rotary: nn.Module, positions: Tensor) -> tuple[Tensor, Tensor]:
        like = positions.new_empty(0, dtype=torch.float32)
        cos, sin = (x[0, :, :: 1 + _IS_NEWER] for x in rotary(like, positions[None], self.kind))
        return cos, sin
