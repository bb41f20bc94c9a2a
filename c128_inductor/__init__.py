"""DeepSeek-V4's compressed attention as PyTorch ops: differentiable, ragged and compilable."""

from c128_inductor import _front_ops, nn  # noqa: F401 (the first registers torch.ops.c128.*)
from c128_inductor._batch import Batch, mark_ragged
from c128_inductor._decompositions import decompositions
from c128_inductor._functions import (
    apply_rope,
    compress,
    compressed_attention,
    entry_offsets,
    positions,
)
from c128_inductor.kernels.backends import use_backend

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "apply_rope",
    "compress",
    "compressed_attention",
    "decompositions",
    "entry_offsets",
    "mark_ragged",
    "nn",
    "positions",
    "use_backend",
]
