"""Runs a transformers DeepSeek-V4 model on our attention. Importing this needs transformers."""

from c128_inductor.hf._patch import patch, unpatch

__all__ = ["patch", "unpatch"]
