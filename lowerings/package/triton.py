"""A launch of a Triton kernel, as a cubin and C++.

Inductor can embed a user's Triton kernel, but not one that takes tuples or functions as ours do.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import OutOfResources
from triton.runtime.jit import MockTensor

from c128_inductor._compat import is_dynamic
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.triton_host import Config
from c128_inductor.lowerings.package.source import Source, Variable

_ANY_SIZE = 3  # Triton assumes nothing about an integer that is neither 1 nor a multiple of 16
_CASTS = {"i32": "narrowed", "i64": "int64_t", "u1": "bool", "i1": "bool"}
_WARP = 32


def compile_first(
    kernel: Any,
    configs: Sequence[Config],
    device: torch.device,
    arguments: Sequence[Any],
    options: dict[str, Any],
) -> tuple[Any, Config]:
    """The kernel for any sizes, with the config that `triton_host.launch` would take."""
    stand_ins = [
        _stand_in(x, parameter.is_constexpr)
        for x, parameter in zip(arguments, kernel.params, strict=False)
    ]
    limit = properties_of(device).shared_memory
    for config in configs:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            compiled = kernel.run(*stand_ins, grid=(1,), warmup=True, **options, **config)
        if compiled.metadata.shared <= limit:
            return compiled, config
    raise OutOfResources(compiled.metadata.shared, limit, "shared memory")


def write_launch(
    source: Source, file: str, compiled: Any, grid: Sequence[Any], arguments: Sequence[Any]
) -> None:
    about = compiled.metadata
    assert about.num_ctas == 1 and not about.global_scratch_size and not about.profile_scratch_size
    sizes = [source.integer(x) for x in (*grid, 1, 1)[:3]]
    values = ", ".join([*sizes, *_parameters(source, compiled.src.signature.values(), arguments)])
    shape = f"{_WARP * about.num_warps}, {about.shared}"
    source.lines.append(f'{{ static const TritonKernel kernel("{file}", "{about.name}", {shape});')
    source.lines.append(f"kernel(stream, {values}); }}")


def _stand_in(x: Any, is_constant: bool) -> Any:
    """What Triton compiles for in place of a traced argument."""
    if isinstance(x, tuple):
        parts = [_stand_in(y, is_constant) for y in x]
        return type(x)(*parts) if hasattr(x, "_fields") else tuple(parts)
    if isinstance(x, tl.constexpr):
        return tl.constexpr(_stand_in(x.value, True))
    if isinstance(x, Tensor):
        return MockTensor(x.dtype)
    if isinstance(x, torch.SymInt):
        return _ANY_SIZE if is_dynamic(x) and not is_constant else int(x)
    return _ANY_SIZE if isinstance(x, Variable) else x


def _parameters(source: Source, types: Any, arguments: Sequence[Any]) -> Iterator[str]:
    """A compiled kernel takes the leaves of its arguments that did not become constants."""
    for kind, x in zip(types, arguments, strict=False):
        if isinstance(kind, tuple):
            yield from _parameters(source, kind, x)
        elif kind.startswith("*"):
            yield f"address({source.tensor(x)})"
        elif kind == "fp32":
            yield f"float({source.real(x)})"
        elif kind != "constexpr":
            yield f"{_CASTS[kind]}({source.integer(x)})"
