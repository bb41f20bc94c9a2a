"""Says which CUDA libraries the layers will need, so that those can compile side by side.

A wrong guess costs only time: a library that is missing is still compiled when it is called.
"""

import gc
from collections.abc import Iterator
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import torch

from c128_inductor._ops.attention import attention_forward
from c128_inductor._ops.compressor import compress_forward
from c128_inductor._ops.indexer import scores_forward, target, topk
from c128_inductor._ops.planning import plan
from c128_inductor._ops.registry import KernelOp
from c128_inductor.kernels.runtime import library
from c128_inductor.kernels.runtime.device import why_not_hopper
from c128_inductor.nn._attention import CompressedAttention


def libraries_of_layers(device: torch.device) -> Iterator[library.Library]:
    """Of every layer on this device. A layer may have been copied, loaded or patched into being, so
    they are found among all objects. That is quick beside the compile that is about to start."""
    for layer in gc.get_objects():
        is_layer = issubclass(type(layer), CompressedAttention)
        if is_layer and hasattr(layer, "rotary_emb") and layer.sinks.device == device:
            yield from libraries_of(layer, device)


def libraries_of(layer: Any, device: torch.device) -> Iterator[library.Library]:
    for op, known in _calls(layer, device):
        inputs = op.record(**dict.fromkeys(field.name for field in fields(op.record)) | known)
        fits = not op.kernel.needs_hopper("cuda") or why_not_hopper(device) is None
        if fits and op.kernel.module("cuda").declines(inputs) is None:
            yield from op.kernel.libraries("cuda", inputs)


def _calls(layer: Any, device: torch.device) -> Iterator[tuple[KernelOp, dict[str, Any]]]:
    """The ops of a step without a cache, slowest to compile first, and what decides a library."""
    config, dtype = layer.config, next(layer.q_b_proj.parameters()).dtype
    if torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)

    def rows(*sizes: int) -> SimpleNamespace:
        """It is no tensor, since a graph may be being traced."""
        return SimpleNamespace(shape=(1, *sizes), dtype=dtype)

    query = {"q": rows(config.num_attention_heads, config.head_dim), "scale": 1.0}
    yield attention_forward, query | {"indices": rows(1) if config._is_sparse else None}
    compressors = [] if layer.compressor is None else [layer.compressor]
    if config._is_sparse:
        compressors.append(layer.compressor.indexer)
        index_q = rows(config.index_n_heads, config.index_head_dim)
        yield topk, {"q": index_q, "keys": rows(config.index_head_dim), "fp8": False}
        if layer.training:
            yield scores_forward, {"q": index_q}
            yield target, query
    for ape in (compressor.position_bias for compressor in compressors):
        yield compress_forward, {"kv": rows(ape.shape[1]), "ape": ape, "overlap": config._is_sparse}
    yield plan, {"name": "offsets"}


library.forecasts.append(libraries_of_layers)
