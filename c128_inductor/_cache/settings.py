"""Reads from a model what its cache must hold: the layers, their ratios and their dtypes."""

import torch
from torch import Tensor, nn

from c128_inductor._checks import FLOATS
from c128_inductor._config import AttentionConfig
from c128_inductor.kernels.common.pages import FP8, SCALED_CHANNELS

_QUANTISED = (FP8, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8, torch.uint8, torch.int32)


def configs_of(model: nn.Module) -> dict[nn.Module, AttentionConfig]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    # Not `hasattr(layer, ...)`: a wrapper such as torch.compile's forwards its module's attributes.
    configs = {
        layer: layer.cache_config
        for layer in model.modules()
        if "cache_config" in vars(layer) or hasattr(type(layer), "cache_config")
    }
    if not configs:
        raise ValueError("model must hold a CompressedAttention, or a module with a cache_config")
    for config in configs.values():
        if not isinstance(config, AttentionConfig):
            raise TypeError(f"cache_config must be an AttentionConfig, got {type(config).__name__}")
    return configs  # type: ignore[return-value]


def overlaps_of(configs: list[AttentionConfig]) -> dict[int, bool]:
    """For each ratio, whether the groups of any of its layers overlap."""
    kinds = {(config._ratio, config._is_sparse) for config in configs if config._ratio is not None}
    return dict(sorted(kinds))


def check_dtype(name: str, dtype: torch.dtype | None, configs: list[AttentionConfig]) -> None:
    if dtype not in (None, FP8, *FLOATS):
        raise TypeError(f"{name} must be None, {FP8} or a float of 16 bits or more, got {dtype}")
    for config in configs if dtype == FP8 else []:
        if config.head_dim % SCALED_CHANNELS or config.head_dim == SCALED_CHANNELS:
            raise ValueError(
                f"the FP8 format needs a head_dim that is a multiple of {SCALED_CHANNELS} from "
                f"{2 * SCALED_CHANNELS} on, got {config.head_dim}"
            )


def like_activations(layer: nn.Module, model: nn.Module) -> Tensor:
    """An empty tensor on the layer's device, in the dtype of its activations.

    That is the dtype of its largest weight, since small ones may be kept wider. If that weight is
    quantised, the model's other matrices tell it. FP8 weights with no such matrix go with bf16.
    """
    weights = [*layer.parameters(), *(x for x in layer.buffers() if x.dtype in _QUANTISED)]
    largest = max(weights, key=Tensor.numel, default=torch.empty(0))
    dtype = largest.dtype
    if dtype not in FLOATS:
        parts = [x for x in model.modules() if isinstance(x, nn.Embedding | nn.Linear)]
        matrices = [getattr(part, "weight", None) for part in parts]
        floats = [x for x in matrices if isinstance(x, Tensor) and x.dtype in FLOATS]
        if not floats and dtype.is_floating_point:
            dtype = torch.bfloat16
        else:
            floats = floats or [x for x in weights if x.dtype in FLOATS]
            dtype = max(floats, key=Tensor.numel, default=torch.empty(0)).dtype
    return torch.empty(0, dtype=dtype, device=largest.device)
