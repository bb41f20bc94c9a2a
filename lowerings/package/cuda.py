"""A call of a CUDA library, as C++."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.runtime.nvcc import CudaLibrary
from c128_inductor.lowerings.package.source import Source

_INT, _UNSIGNED, _FLOAT, _BFLOAT = 0, 1, 2, 4  # DLPack's codes


def packaged(library: Any) -> CudaLibrary:
    """The same kernels, bound by `package.cuh`."""
    return replace(library, defines=(*library.defines, ("C128_PACKAGED", "1")))


def write_call(source: Source, file: str, function: str, arguments: tuple[Any, ...]) -> None:
    values = ", ".join(_value(source, x) for x in arguments)
    source.lines.append(f'static const CudaFunction function("{file}", "c128_{function}");')
    source.lines.append(f"function(stream, {{{values}}});")


def _value(source: Source, x: Any) -> str:
    if x is None:
        return "Value{}"
    if isinstance(x, Tensor):
        return f"tensor({source.tensor(x)}, {_code(x.dtype)}, {8 * x.dtype.itemsize})"
    if isinstance(x, dict):
        fields = ", ".join(f'{{"{name}", {_value(source, y)}}}' for name, y in x.items())
        return f"record({{{fields}}})"
    return f"real({source.real(x)})" if isinstance(x, float) else f"integer({source.integer(x)})"


def _code(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return _BFLOAT if dtype == torch.bfloat16 else _FLOAT
    return _INT if dtype.is_signed else _UNSIGNED
