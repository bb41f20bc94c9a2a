"""Quicker forms of DeepSeek-V4's hyper-connections and experts, for a decode step.

With our attention these take most of a token's time. Any other call runs transformers' own code.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4Experts,
    DeepseekV4HyperConnection,
)

from c128_inductor.kernels.runtime import backends
from c128_inductor.nn._small_steps import is_eager_step, is_plain, is_small_step, sum_of_products

_MOST_TOKENS = 1024


class PatchedHyperConnection(DeepseekV4HyperConnection):
    """Sinkhorn's iterations on a 4 by 4 matrix are over half of all the launches of a token.

    transformers runs the first, and returns the matrix without using it. One kernel runs the rest.
    """

    def forward(self, hidden_streams: Tensor) -> Any:
        x = hidden_streams
        is_step = is_eager_step(x) or is_small_step(x, _MOST_TOKENS * self.hc_mult)
        if not (is_step and _has_triton(x.device)):
            return super().forward(x)
        from c128_inductor.kernels.common.triton_sinkhorn import sinkhorn

        once: Any = _WithOneIteration(self)
        post, comb, collapsed = DeepseekV4HyperConnection.forward(once, x)
        return post, sinkhorn(comb, self.hc_sinkhorn_iters - 1, self.hc_eps), collapsed


class PatchedExperts(DeepseekV4Experts):
    """For one token transformers copies the chosen experts' weights, and then multiplies them.

    Written as sums of products, Inductor reads them where they lie.
    """

    config: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states
        is_step = is_small_step(x, 1) and self.config._experts_implementation == "batched_mm"
        if not (is_step and is_plain(self.gate_up_proj, x) and is_plain(self.down_proj, x)):
            return super().forward(x, top_k_index, top_k_weights)  # type: ignore[no-any-return]
        chosen = top_k_index[0].clamp(max=self.num_experts - 1)  # another rank's has no weight
        hidden = self._apply_gate(sum_of_products(x, self.gate_up_proj[chosen]))
        # Inductor stores what is viewed by strides. It would redo the gate for each output channel.
        hidden = hidden.as_strided(hidden.shape, hidden.stride())
        results = sum_of_products(hidden, self.down_proj[chosen])
        return (results * top_k_weights.mT).sum(0, keepdim=True).to(x.dtype)


PATCHED: dict[type, type] = {
    DeepseekV4HyperConnection: PatchedHyperConnection,
    DeepseekV4Experts: PatchedExperts,
}


class _WithOneIteration:
    """Stands in for a hyper-connection, which other threads may be using."""

    hc_sinkhorn_iters = 1

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


@torch.compiler.assume_constant_result
def _has_triton(device: torch.device) -> bool:
    return backends.why_unavailable("triton", device) is None
