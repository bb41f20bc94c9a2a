"""Lowers an op to a call of its launcher on Inductor's own buffers."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import empty_strided, fallback_handler, register_lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from c128_inductor._ops.registry import KernelOp


class Launch(ir.ExternKernel):
    """`launcher(*inputs, **outputs)`: a node with no result, which writes to `outputs` and to
    the inputs that are `mutated`."""

    def __init__(
        self,
        module: str,
        launcher: str,
        inputs: list[Any],
        outputs: dict[str, Any],
        mutated: list[Any],
    ) -> None:
        values = [*inputs, *outputs.values()]
        buffers = self.unwrap_storage([x for x in values if isinstance(x, ir.IRNode)])
        constants = [x for x in values if not isinstance(x, ir.IRNode)]
        device = inputs[0].get_device()
        super().__init__(None, ir.NoneLayout(device=device), buffers, constants)
        self.module, self.launcher = module, launcher
        self.is_buffer = [isinstance(x, ir.IRNode) for x in values]
        self.prefixes = [""] * len(inputs) + [f"{name}=" for name in outputs]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [
            ir.MutationOutput(ir.NoneLayout(device=device), output, self)
            for output in [*mutated, *outputs.values()]
            if output is not None
        ]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        buffers, constants = iter(self.inputs), iter(self.constant_args)
        arguments = [
            prefix + wrapper.val_to_arg_str(next(buffers if is_buffer else constants))
            for prefix, is_buffer in zip(self.prefixes, self.is_buffer, strict=True)
        ]
        # The generated file imports the launcher itself, since a later process may load it from
        # the cache without lowering anything.
        alias = "_".join(["c128", *self.module.split(".")[-2:]])
        wrapper.add_import_once(f"import {self.module} as {alias}")
        wrapper.writeline(f"{alias}.{self.launcher}({', '.join(arguments)})")


def register(op: KernelOp) -> None:
    @register_lowering(op.overload, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        node = V.graph.current_node
        if V.graph.cpp_wrapper:  # C++ cannot call a Python launcher
            return fallback_handler(op.overload, add_to_fallback_set=False)(*args)

        examples = op.bind(torch.fx.map_arg(node.args, lambda x: x.meta["val"]))
        arguments = op.bind(args)
        inputs = [_realize(arguments[name], name in op.contiguous) for name in op.inputs]
        outputs = {name: _allocate(x) for name, x in op.name_results(node.meta.get("val")).items()}
        mutated = [x for name, x in zip(op.inputs, inputs, strict=True) if name in op.mutated]
        Launch(op.backend(examples).__name__, op.launcher, inputs, outputs, mutated)
        results = tuple(outputs.values())
        return results[0] if len(results) == 1 else results or None


def _realize(x: Any, contiguous: bool) -> Any:
    if not isinstance(x, ir.IRNode):
        return x
    if contiguous:
        x = ir.ExternKernel.require_contiguous(x)
    return ir.ExternKernel.realize_input(x)


def _allocate(example: torch.Tensor | None) -> ir.TensorBox | None:
    if example is None:
        return None
    size = convert_shape_to_inductor(example.shape)
    return empty_strided(size, None, dtype=example.dtype, device=example.device)
