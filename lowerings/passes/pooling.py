"""Rewrites `(kv * (score + ape).softmax(dim)).sum(dim)` into `compress`.

It works on Dynamo's graph: before autograd, so that training matches as inference does, and before
softmax is taken apart. There `kv` and `score` are `[..., R, D]`, and `dim` is that of `R`.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OperatorBase, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

from c128_inductor._checks import FLOATS
from c128_inductor._ops.compressor import compress_forward
from c128_inductor.kernels.common.formulas import arithmetic_dtype
from c128_inductor.kernels.common.table import Sequences
from c128_inductor.kernels.compressor.compress.inputs import Inputs

# The target of a method call is its name.
_SUMS = ("sum", torch.sum)
_PRODUCTS = ("mul", "multiply", operator.mul, torch.mul, torch.multiply)
_SOFTMAXES = ("softmax", torch.softmax, torch.special.softmax, F.softmax)
_ADDITIONS = ("add", operator.add, torch.add)
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")


class _Candidate(NamedTuple):
    kv: Node
    score: Node
    ape: Node
    softmax: Node
    steps: list[Node]  # what computes the sum from the first three, last first


def rewrite(module: GraphModule) -> int:
    """Replace each pooling, in checkpointed regions too, and count them."""
    count = 0
    for part in module.modules():
        if isinstance(part, GraphModule):
            count += sum(_replace(node) for node in list(part.graph.nodes) if _calls(node, _SUMS))
            part.recompile()
    return count


def pool(kv: Tensor, score: Tensor, ape: Tensor, dtype: torch.dtype, keepdim: bool) -> Tensor:
    """The call that replaces the sum. It treats all the groups as one dense sequence."""
    shape = *kv.shape[:-2], kv.shape[-1]
    kv, score, ape = (x.flatten(0, -2) for x in (kv, score, ape))
    entries = torch.ops.c128.compress(kv[None], score[None], ape, out_dtype=dtype).view(shape)
    return entries.unsqueeze(-2) if keepdim else entries


def _replace(total: Node) -> bool:
    fits = (x for x in _candidates(total) if _is_pooling(x, total) and _is_isolated(x, total))
    found = next(fits, None)
    if found is None or not _has_a_fast_backend(found):
        return False
    result, graph = _value(total), total.graph
    keepdim = result.dim() == _value(found.kv).dim()
    arguments: Any = found.kv, found.score, found.ape, result.dtype, keepdim
    with graph.inserting_before(total):
        pooled = graph.call_function(pool, arguments)
    with result.fake_mode:  # the ops install their lowerings and guards when they are traced
        pool(*torch.fx.map_arg(arguments, _value))
    total.replace_all_uses_with(pooled, propagate_meta=True)
    for node in total, *found.steps:
        graph.erase_node(node)
    return True


def _candidates(total: Node) -> Iterator[_Candidate]:
    """Each way to read `total` as the formula, going by the calls alone."""
    product, outer_casts = _uncast(_argument(total, 0, "input"))
    for kv, weights in _operands(product, _PRODUCTS):
        softmax, middle_casts = _uncast(weights)
        if not _calls(softmax, _SOFTMAXES):
            continue
        logits, inner_casts = _uncast(_argument(softmax, 0, "input"))
        steps = [*outer_casts, product, *middle_casts, softmax, *inner_casts, logits]
        for score, ape in _operands(logits, _ADDITIONS):
            # The kernel widens as it reads, so the narrow tensors are tried first.
            widened = [x for x in dict.fromkeys([kv, score]) if _widens(x)]
            narrow_kv, narrow_score = (x.args[0] if x in widened else x for x in (kv, score))
            yield _Candidate(narrow_kv, narrow_score, ape, softmax, steps + widened)
            yield _Candidate(kv, score, ape, softmax, steps)


def _is_pooling(found: _Candidate, total: Node) -> bool:
    """Whether shapes, dimensions and dtypes are those of `compress`."""
    values = [_value(node) for node in (found.kv, found.score, found.ape, total, *found.steps)]
    if not all(type(x) is FakeTensor and x.dtype in FLOATS for x in values):
        return False
    kv, score, ape, result = values[:4]
    if not 2 <= ape.dim() <= kv.dim() == score.dim():
        return False
    ratio, channels = kv.shape[-2:]
    group_dims = [spelling for d in (-2, kv.dim() - 2) for spelling in (d, (d,), [d])]
    return (
        all(_argument(node, 1, "dim") in group_dims for node in (found.softmax, total))
        and _same(kv.shape, score.shape)
        and _same(ape.shape, [1] * (ape.dim() - 2) + [ratio, channels])
        and statically_known_true(ratio > 0)
        # The ratio becomes a constant of the kernel. That suits the size of a parameter, but would
        # recompile for every value of a dynamic length.
        and (is_concrete_int(ratio) or _uncast(found.ape)[0].op == "placeholder")
        and kv.dtype == score.dtype
        and ape.dtype in (kv.dtype, torch.float32)
        and all(x.device == kv.device for x in values)
        and all(x.itemsize <= arithmetic_dtype(kv.dtype).itemsize for x in values)
        and is_contiguous_or_false(result)
    )


def _is_isolated(found: _Candidate, total: Node) -> bool:
    """Whether the steps serve the sum alone, and can all be put off until the sum."""
    if any(len(step.users) > 1 or step is found.kv for step in found.steps):
        return False
    waiting, node = set(found.steps), total.prev
    while waiting:
        if node not in waiting and _may_have_effects(node):
            return False
        waiting.discard(node)
        node = node.prev
    return True


def _may_have_effects(node: Node) -> bool:
    """True for a switch of mode, which returns nothing, for an in-place call, which returns its
    input, and for an op, which may do anything."""
    value = _value(node)
    in_place = any(value is _value(x) for x in node.all_input_nodes) and not _calls(node, _CASTS)
    return value is None or in_place or isinstance(node.target, (OperatorBase, OpOverloadPacket))


def _has_a_fast_backend(found: _Candidate) -> bool:
    """On a GPU, Inductor's own code beats the `torch` backend."""
    kv, score, ape = (_value(x) for x in (found.kv, found.score, found.ape))
    with kv.fake_mode:
        kv, score, ape = (x.flatten(0, -2) for x in (kv, score, ape))
        table = kv.new_empty(1, len(Sequences._fields), dtype=torch.int32)
    inputs = Inputs(kv=kv, score=score, ape=ape, table=table, overlap=False)
    return kv.is_cpu or compress_forward.kernel.choose(inputs).backend != "torch"


def _operands(node: Any, targets: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """Both orders of a plain call's two operands."""
    if not _calls(node, targets) or len(node.args) + len(node.kwargs) != 2:
        return []
    pair = _argument(node, 0, "input"), _argument(node, 1, "other")
    return [pair, (pair[1], pair[0])]


def _uncast(node: Any) -> tuple[Any, list[Node]]:
    """What `node` is a cast of, and the casts between, last first."""
    casts = []
    while _calls(node, _CASTS):
        casts.append(node)
        node = node.args[0]
    return node, casts


def _widens(node: Any) -> bool:
    if not _calls(node, _CASTS) or not isinstance(_value(node), Tensor):
        return False
    return _value(node).itemsize > _value(node.args[0]).itemsize


def _calls(node: Any, targets: tuple[Any, ...]) -> bool:
    is_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    return is_call and node.target in targets and "out" not in node.kwargs


def _argument(node: Node, position: int, name: str) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name)


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _same(shape: Any, other: Any) -> bool:
    return statically_known_true(sym_eq(tuple(shape), tuple(other)))
