"""Calls a projection. A single token's is compiled as a sum of products.

cuBLAS takes two kernels for each small matrix, and Inductor fuses sums with each other.
"""

from typing import Any

import torch
from torch import Tensor, nn

from c128_inductor._compat import is_dynamic, is_exporting, runs_only_forward

_DEVICES = ("cuda",)
_DTYPES = (torch.bfloat16, torch.float16)
_MOST_WEIGHTS = 2**30


def project(module: Any, x: Tensor) -> Tensor:
    """`module(x)`. Any module but a bare `nn.Linear` is called, so its hooks and adapters work."""
    if _is_one_compiled_token(x) and _is_bare_linear(module, x):
        return (x.float().unsqueeze(-2) * module.weight.float()).sum(-1).to(x.dtype)
    return module(x)


def _is_one_compiled_token(x: Tensor) -> bool:
    if not torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or is_exporting():
        return False
    if x.device.type not in _DEVICES or torch.is_autocast_enabled(x.device.type):
        return False
    return type(x) is Tensor and all(not is_dynamic(n) and n == 1 for n in x.shape[:-1])


def _is_bare_linear(module: nn.Module, x: Tensor) -> bool:
    if type(module) is not nn.Linear or module.bias is not None or not runs_only_forward(module):
        return False
    weight = module.weight
    is_plain = type(weight) is nn.Parameter and weight.dtype == x.dtype and x.dtype in _DTYPES
    return is_plain and weight.shape[1] == x.shape[-1] and weight.numel() <= _MOST_WEIGHTS
