"""`torch.compile(backend="c128")`: our rewrites of Dynamo's graph, then Inductor."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from c128_inductor.lowerings.passes import pooling

_REWRITES = {"pooling": pooling.rewrite}


def rewrite(module: GraphModule) -> list[str]:
    """Change `module` in place, and name a rewrite for each time that it fired."""
    return [name for name, apply in _REWRITES.items() for _ in range(apply(module))]


class _Backend:
    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        inductor = torch._TorchCompileInductorWrapper(mode, options, dynamic=None)
        rewrite(module)
        return inductor(module, inputs)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this, and expects the CUDA graphs to be freed."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = _Backend()
