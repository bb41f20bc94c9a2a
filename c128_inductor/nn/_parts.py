"""The layer's submodules, with the parameters of transformers' classes for the same jobs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from c128_inductor._batch.forms import Jagged
from c128_inductor._config import AttentionConfig
from c128_inductor.kernels.common.formulas import widen


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` that also trains on a NestedTensor made inside a compiled graph.

    The result has the input's dtype even if the weight has another, as happens under autocast.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.is_nested:
            form = Jagged("x", x)
            dims = ["*"] * (x.dim() - 2 - len(self.normalized_shape)) + [*self.normalized_shape]
            values = form.pack("x", x, *dims)
            if form.batch.lengths is None:
                return form.unpack(self._normalize(values))
            # Zero the holes both ways, or a NaN there would reach the weight's gradient.
            is_token = form.batch._locate()[1].view(-1, *[1] * len(dims))
            return form.unpack(self._normalize(values.where(is_token, 0)).where(is_token, 0))
        return self._normalize(x)

    def _normalize(self, x: Tensor) -> Tensor:
        wide = widen(x)
        weight = None if self.weight is None else self.weight.to(wide.dtype)
        return F.rms_norm(wide, self.normalized_shape, weight, self.eps).to(x.dtype)


class GroupedLinear(nn.Linear):
    """`[N, groups, in_features]` to `[N, groups, rank]`, with a matrix for each group."""

    def __init__(self, in_features: int, rank: int, groups: int) -> None:
        super().__init__(in_features, groups * rank, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        matrices = self.weight.reshape(x.shape[1], -1, self.in_features)
        return torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1)


class Compressor(nn.Module):
    """Holds a compressor's weights. It has no `forward`, since the layer calls its submodules."""

    def __init__(self, config: AttentionConfig, ratio: int, channels: int) -> None:
        super().__init__()
        width = 2 * channels if config._is_sparse else channels
        self.kv_proj = nn.Linear(config.hidden_size, width, bias=False)
        self.gate_proj = nn.Linear(config.hidden_size, width, bias=False)
        self.position_bias = nn.Parameter(torch.zeros(ratio, width))
        self.kv_norm = RMSNorm(channels, config.rms_norm_eps)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.position_bias)


class Indexer(Compressor):
    """Holds a compressor for the indexer's keys, and projections for its queries and weights."""

    def __init__(self, config: AttentionConfig, ratio: int) -> None:
        heads, channels = config.index_n_heads, config.index_head_dim
        super().__init__(config, ratio, channels)
        self.q_b_proj = nn.Linear(config.q_lora_rank, heads * channels, bias=False)
        self.scorer = nn.Module()
        self.scorer.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
        self.requires_grad_(config.train_indexer)  # DDP waits for every gradient that it expects
