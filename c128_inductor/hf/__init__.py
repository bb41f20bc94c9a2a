"""Runs transformers' models on our attention. Importing it registers attn_implementation="c128"."""

from c128_inductor.hf._interface import register as _register
from c128_inductor.hf._patch import patch, unpatch

__all__ = ["patch", "unpatch"]

_register()
