"""Has the grouped output projection write its gradient where attention's backward reads it.

That gradient is a `bmm` of shape `[groups, N, C]`, and attention takes it as `[N, groups * C]`.
The transposing copy between them is as large as q. BLAS can write the rows interleaved instead.
"""

import torch
from torch._inductor import ir
from torch._inductor.fx_passes.post_grad import register_lowering_pattern
from torch._inductor.kernel.bmm import aten_bmm
from torch._inductor.lowering import permute
from torch._inductor.pattern_matcher import Arg, CallFunction, Match
from torch.fx import Node

aten = torch.ops.aten


def register() -> None:
    product = CallFunction(aten.bmm.default, Arg(), Arg())
    transposed = CallFunction(aten.permute.default, product, [1, 0, 2])
    copy = CallFunction(aten.clone.default, transposed, memory_format=torch.contiguous_format)
    register_lowering_pattern(copy, lambda match: _feeds_attention(match.output_node()))(_lower)


def _feeds_attention(node: Node) -> bool:
    """Keeps the rewrite out of graphs that do not use this library."""
    return any(
        user.target is torch.ops.c128.attention_backward.default
        or (user.target is aten.reshape.default and _feeds_attention(user))
        for user in node.users
    )


def _lower(match: Match, a: ir.TensorBox, b: ir.TensorBox) -> ir.TensorBox:
    size = groups, _, columns = [*a.get_size()[:2], b.get_size()[2]]
    strides = [columns, groups * columns, 1]
    layout = ir.FixedLayout(a.get_device_or_error(), a.get_dtype(), size, strides)
    operands = [ir.ExternKernel.realize_input(x) for x in (a, b)]
    return permute(aten_bmm.bind(operands, layout).output_node(), [1, 0, 2])
