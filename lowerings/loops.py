"""On the CPU, replaces the compressor by its formula, which Inductor fuses with its neighbours."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch.fx.experimental.symbolic_shapes import statically_known_true

from c128_inductor._kernel_op import KernelOp
from c128_inductor._ops import compress_backward, compress_forward
from c128_inductor.kernels.compress.torch import fold, formula, gradient_formula, groups, unfold


def serves(op: KernelOp, arguments: dict[str, Any]) -> bool:
    """Whether a compiled call becomes loops. One with a forced backend gets that backend."""
    return op in _FORMULAS and arguments["kv"].is_cpu and arguments["backend"] is None


def register() -> None:
    for op, replacement in _FORMULAS.items():
        _register(op, replacement)


def _register(op: KernelOp, replacement: Callable[..., Any]) -> None:
    def applies(match: Match) -> bool:
        return serves(op, op.bind(torch.fx.map_arg(match.args, lambda x: x.meta["val"])))

    def replace(match: Match, *args: Any) -> None:
        match.replace_by_example(replacement, list(args), run_functional_passes=False)

    pattern = CallFunctionVarArgs(op.overload)
    register_graph_pattern(pattern, applies, pass_dict=pass_patterns[0])(replace)


def _forward(
    kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, rows: int, out_dtype: str, overlap: bool
) -> Tensor:
    members, exists = groups(table, ape.shape[0], overlap, slice(0, rows))
    kv, score, ape = unfold(kv, score, ape, overlap)
    entries = formula(_indexable(kv), _indexable(score), ape, members, exists)
    return entries.to(getattr(torch, out_dtype))


def _backward(
    grad_entries: Tensor, kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, overlap: bool
) -> tuple[Tensor, Tensor, Tensor]:
    members, exists = groups(table, ape.shape[0], overlap, slice(0, grad_entries.shape[0]))
    kv, score, ape = unfold(kv, score, ape, overlap)
    inputs = _indexable(kv), _indexable(score), ape
    of_kv, of_score = gradient_formula(grad_entries, *inputs, members, exists)

    # Each row finds its place among the members, since scattering gradients would not fuse.
    rows = kv.shape[0]
    targets = members.where(exists[..., None], rows).flatten()
    numbers = torch.arange(targets.shape[0], device=kv.device)
    places = targets.new_full([rows + 1], -1).scatter(0, targets, numbers)[:rows]
    grad_kv, grad_score = (
        _indexable(x.flatten(0, 1))[places].where(places[..., None] >= 0, 0)
        for x in (of_kv, of_score)
    )
    grad_ape = of_score.sum(0).to(ape.dtype)
    return fold(grad_kv.to(kv.dtype), grad_score.to(score.dtype), grad_ape, overlap)


def _indexable(x: Tensor) -> Tensor:
    """With a row for unused indices to point at, even in an empty batch."""
    return x if statically_known_true(x.shape[0] > 0) else F.pad(x, (0, 0, 0, 1))


_FORMULAS: dict[KernelOp, Callable[..., Any]] = {
    compress_forward: _forward,
    compress_backward: _backward,
}
