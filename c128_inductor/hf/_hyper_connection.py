"""DeepSeek-V4's hyper-connection, with fewer launches in an eager decode step."""

from typing import Any

from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

from c128_inductor.kernels.runtime import backends
from c128_inductor.nn._small_steps import is_eager_step


class PatchedHyperConnection(DeepseekV4HyperConnection):
    """Sinkhorn's iterations on a 4 by 4 matrix are over half of all the launches of a token.

    transformers runs the first, and returns the matrix without using it. One kernel runs the rest.
    """

    def forward(self, hidden_streams: Tensor) -> Any:
        if not is_eager_step(hidden_streams) or backends.why_unavailable(
            "triton", hidden_streams.device
        ):
            return super().forward(hidden_streams)
        from c128_inductor.kernels.common.triton_sinkhorn import sinkhorn

        once = object.__new__(DeepseekV4HyperConnection)  # other threads may be using `self`
        vars(once).update(vars(self), hc_sinkhorn_iters=1)
        post, comb, collapsed = DeepseekV4HyperConnection.forward(once, hidden_streams)
        return post, sinkhorn(comb, self.hc_sinkhorn_iters - 1, self.hc_eps), collapsed


PATCHED: dict[type, type] = {DeepseekV4HyperConnection: PatchedHyperConnection}
