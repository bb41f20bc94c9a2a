"""Which backends would serve a layer."""

import torch

from c128_inductor._batch import DEFAULT_RATIO
from c128_inductor.kernels.backends import Choice, choose
from c128_inductor.nn import AttentionConfig, RotaryEmbedding


def choices(config: AttentionConfig, device: torch.device, dtype: torch.dtype) -> dict[str, Choice]:
    """For each op, the choice that a layer of this config meets."""
    ratio = config._ratio or DEFAULT_RATIO
    q = torch.zeros(1, config.num_attention_heads, config.head_dim, device=device, dtype=dtype)
    kv, ape, sink = q[:, 0], q.new_zeros(ratio, config.head_dim), q[0, :, 0]
    offsets = torch.tensor([0, 1], device=device)
    table = offsets.new_zeros(1, 5, dtype=torch.int32)
    cos, sin = RotaryEmbedding(config)(offsets[:1])
    options = (ratio, config.sliding_window, 1.0, config.rms_norm_eps)
    inputs = {
        "plan": (offsets, None, 1, ratio),
        "compress": (kv, kv, ape, table),
        "attention": (q, kv, kv, table, sink, cos, sin, *options),
    }
    return {op: choose(op, arguments) for op, arguments in inputs.items()}
