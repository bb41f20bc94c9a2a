"""DeepSeek-V4's attention layer, its norm and its rotary table."""

from c128_inductor._config import AttentionConfig
from c128_inductor.nn import _forecast  # noqa: F401 (it registers on import)
from c128_inductor.nn._attention import CompressedAttention
from c128_inductor.nn._parts import RMSNorm
from c128_inductor.nn._rotary import RotaryEmbedding

__all__ = ["AttentionConfig", "CompressedAttention", "RMSNorm", "RotaryEmbedding"]
