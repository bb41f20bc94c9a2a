"""The indexer's target in plain PyTorch: the log of an entry's weights, summed over the heads."""

import torch
from torch import Tensor

from c128_inductor.kernels.attention.shared.torch_logits import logits_of
from c128_inductor.kernels.common.formulas import inverse_rms, rotate, widen
from c128_inductor.kernels.indexer.shared.torch_listed import Listed, Lists
from c128_inductor.kernels.indexer.target.inputs import Attended, Inputs


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> Tensor:
    return _target(inputs, _lists(inputs).whole())


def forward(inputs: Inputs, *, target: Tensor) -> None:
    for listed in _lists(inputs).in_blocks(inputs.q.shape[1]):
        target[listed.block] = _target(inputs, listed)


def _lists(inputs: Inputs) -> Lists:
    return Lists("entries", inputs.entries, inputs.indices, inputs.table, inputs.ratio)


def _target(inputs: Inputs, listed: Listed) -> Tensor:
    return log_weights_of(inputs, listed.block, listed.keys, listed.seen)


def log_weights_of(inputs: Attended, block: slice, keys: Tensor, seen: Tensor) -> Tensor:
    """`[n, K]`, for a block's own keys `[n, K, D]` or for shared ones `[K, D]`."""
    q = widen(inputs.q[block])
    if inputs.q_norm_eps is not None:
        q = q * inverse_rms(q, inputs.q_norm_eps)
    if inputs.cos is not None and inputs.sin is not None:
        q = rotate(q, inputs.cos[block, None].to(q.dtype), inputs.sin[block, None].to(q.dtype))
    log_weights = logits_of(q @ keys.mT, inputs) - inputs.lse[block, :, None]
    return log_weights.logsumexp(1).where(seen, -torch.inf)
