"""The inner ops: packed tensors and a table in, no checks of arguments.

Exported programs hold these schemas, so they change only by trailing arguments with defaults.
"""

from typing import Any

import torch
from torch import Tensor

from c128_inductor._compat import unknown_size
from c128_inductor._kernel_op import KernelOp, kernel_op
from c128_inductor.kernels import table as tables
from c128_inductor.kernels.formulas import arithmetic_dtype

_ATTENTION_INPUTS = (
    "Tensor q, Tensor kv, Tensor? entries, Tensor table, Tensor? sink, Tensor? cos, Tensor? sin, "
    "int ratio, int window, float scale, float? q_norm_eps, str? backend=None"
)


@kernel_op(
    "plan",
    "(Tensor offsets, Tensor? lengths, SymInt rows, int ratio, str? backend=None) -> Tensor table",
)
def plan(offsets: Tensor, **_: Any) -> Tensor:
    return offsets.new_empty(offsets.shape[0] - 1, len(tables.Sequences._fields), dtype=torch.int32)


@kernel_op(
    "compress_forward",
    "(Tensor kv, Tensor score, Tensor ape, Tensor table, SymInt rows, str out_dtype, "
    "str? backend=None) -> Tensor entries",
)
def compress_forward(kv: Tensor, rows: int, out_dtype: str, **_: Any) -> Tensor:
    """The dtype goes by name: AOTInductor in torch 2.11 hands an op the wrong ScalarType."""
    return kv.new_empty(rows, kv.shape[1], dtype=getattr(torch, out_dtype))


@kernel_op(
    "compress_backward",
    "(Tensor grad_entries, Tensor kv, Tensor score, Tensor ape, Tensor table, str? backend=None) "
    "-> (Tensor grad_kv, Tensor grad_score, Tensor grad_ape)",
)
def compress_backward(kv: Tensor, score: Tensor, ape: Tensor, **_: Any) -> tuple[Any, ...]:
    return _empty_gradients(kv, score, ape)


@kernel_op(
    "attention_forward", f"({_ATTENTION_INPUTS}) -> (Tensor out, Tensor lse)", contiguous=["q"]
)
def attention_forward(q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=arithmetic_dtype(q.dtype))


@kernel_op(
    "attention_backward",
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_ATTENTION_INPUTS}) "
    "-> (Tensor grad_q, Tensor grad_kv, Tensor? grad_entries, Tensor? grad_sink)",
    contiguous=["grad_out", "out", "q"],
)
def attention_backward(
    q: Tensor, kv: Tensor, entries: Tensor | None, sink: Tensor | None, **_: Any
) -> tuple[Any, ...]:
    return _empty_gradients(q, kv, entries, sink)


@torch.library.custom_op("c128::require", mutates_args=())
def require(condition: Tensor, message: str) -> None:
    """A check of values that stays in a compiled graph, and fails there as it does in eager."""
    tables.require(condition, message)


require.register_fake(lambda condition, message: None)
torch.fx.has_side_effect(torch.ops.c128.require.default)


@torch.library.custom_op("c128::read_size", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def read_size(size: Tensor) -> int:
    """`size.item()` without the graph break. Tracing assumes only that it is not negative."""
    return int(size)


read_size.register_fake(lambda size: unknown_size())


def _empty_gradients(*inputs: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)


def _differentiate(forward: KernelOp, backward: KernelOp) -> None:
    """Connect two ops by name: `backward` takes and returns `grad_<name>` for `forward`'s."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        known = forward.bind(inputs) | forward.name_results(output)
        needed = {name: known[name] for name in backward.defaults if name in known}
        ctx.names = [name for name, value in needed.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(needed.pop(name) for name in ctx.names))
        ctx.constants = needed
        ctx.set_materialize_grads(False)

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        arguments = ctx.constants | dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        if grads[0] is None:  # only a later result's gradient is optional
            grads = (torch.zeros_like(arguments[forward.outputs[0]]), *grads[1:])
        arguments |= {f"grad_{name}": g for name, g in zip(forward.outputs, grads, strict=True)}
        results = backward.name_results(backward.overload(**arguments))
        passed = zip(forward.defaults, ctx.needs_input_grad, strict=False)
        return tuple(results.get(f"grad_{name}") for name, _ in passed)

    forward.definition.register_autograd(gradients, setup_context=save)


_differentiate(compress_forward, compress_backward)
_differentiate(attention_forward, attention_backward)
