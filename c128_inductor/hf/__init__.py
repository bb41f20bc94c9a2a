"""One line that puts a transformers DeepSeek-V4 model on our attention. It needs transformers."""

from c128_inductor.hf._patch import patch, unpatch

__all__ = ["patch", "unpatch"]
