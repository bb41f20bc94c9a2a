"""An op that runs a few lines of C++ inside a package's model, and its lowering."""

import hashlib
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.codegen.cpp_utils import cexpr
from torch._inductor.lowering import lowerings, register_lowering
from torch._inductor.virtualized import V

from c128_inductor.kernels.runtime.library import KERNELS

_HEADERS = KERNELS / "common" / "binding" / "value.h", Path(__file__).with_name("runtime.h")
_ALIGNMENT = 16  # bytes


@torch.library.custom_op("c128_package::call", mutates_args=["written"])
def call(
    code: str, read: list[Tensor], written: list[Tensor], numbers: list[int], strides: list[int]
) -> None:
    """Run `code`, which names `stream`, `read<i>`, `written<i>` and `number<i>`.

    The tensors reach it aligned, and with `strides`: those of `read` and then of `written`.
    """
    raise NotImplementedError("this op runs only inside a package")


call.register_fake(lambda *args: None)


class Call(ir.ExternKernel):
    """A node with no result that mutates `written`."""

    def __init__(self, code: str, read: list[Any], written: list[Any], numbers: list[Any]) -> None:
        layout = ir.NoneLayout(device=written[0].get_device())
        super().__init__(None, layout, self.unwrap_storage([*read, *written]), numbers)
        parameters = ["void* stream"]
        parameters += [f"AtenTensorHandle read{i}" for i in range(len(read))]
        parameters += [f"AtenTensorHandle written{i}" for i in range(len(written))]
        parameters += [f"int64_t number{i}" for i in range(len(numbers))]
        self.definition = f"({', '.join(parameters)}) {{\n{code}\n}}"
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [ir.MutationOutput(layout, x, self) for x in written]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        name = f"call_{hashlib.sha256(self.definition.encode()).hexdigest()[:16]}"
        function = f"namespace c128 {{\nstatic void {name}{self.definition}\n}}\n"
        for text in *(file.read_text() for file in _HEADERS), function:
            _define_once(wrapper, text)
        tensors = map(wrapper.val_to_arg_str, self.inputs)
        numbers = (cexpr(V.graph.sizevars.simplify(sympy.sympify(x))) for x in self.constant_args)
        wrapper.writeline(f"c128::{name}({', '.join(['stream', *tensors, *numbers])});")


def _define_once(wrapper: Any, text: str) -> None:
    defined = vars(wrapper).setdefault("c128_definitions", set())
    if text not in defined:
        defined.add(text)
        wrapper.header.splice(text)


@register_lowering(torch.ops.c128_package.call.default, type_promotion_kind=None)
def _lower(
    code: str, read: list[Any], written: list[Any], numbers: list[Any], strides: list[Any]
) -> None:
    remaining = iter(strides)
    read, given = (
        [_laid_out(x, [next(remaining) for _ in x.get_size()]) for x in tensors]
        for tensors in (read, written)
    )
    Call(code, read, given, numbers)
    for target, x in zip(written, given, strict=True):
        if x.get_name() != ir.ExternKernel.realize_input(target).get_name():
            lowerings[torch.ops.aten.copy_.default](target, ir.TensorBox.create(x))


def _laid_out(x: Any, strides: list[Any]) -> Any:
    """`x`, or a copy if Inductor has laid it out otherwise than tracing did."""
    kernel: Any = ir.ExternKernel
    x = kernel.realize_input(kernel.require_exact_strides(x, strides) if strides else x)
    offset = x.get_layout().offset * x.get_dtype().itemsize
    if V.graph.sizevars.statically_known_multiple_of(offset, _ALIGNMENT):
        return x
    x = kernel.copy_input(x)
    return kernel.realize_input(kernel.require_exact_strides(x, strides) if strides else x)
