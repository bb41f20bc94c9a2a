"""Lowers an op to a call of its launcher on Inductor's own buffers."""

from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import empty_strided, fallback_handler, lowerings, register_lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from c128_inductor._ops.registry import KernelOp
from c128_inductor.kernels.runtime.backends import device_of


class Launch(ir.ExternKernel):
    """`launcher(Inputs(**inputs), **keywords)`: a node with no result that mutates `written`."""

    def __init__(
        self,
        op: KernelOp,
        module: str,
        device: torch.device,
        inputs: dict[str, Any],
        keywords: dict[str, Any],
        written: list[Any],
    ) -> None:
        self.field_names, self.keyword_names = [*inputs], [*keywords]
        values = inputs | keywords
        # The elements of a list go by the list's name and their number.
        self.lists = {name: len(x) for name, x in values.items() if isinstance(x, (list, tuple))}
        for name in self.lists:
            values |= {f"{name}[{i}]": x for i, x in enumerate(values.pop(name))}
        buffers = {name: x for name, x in values.items() if isinstance(x, ir.IRNode)}
        constants = {name: x for name, x in values.items() if name not in buffers}
        layout = ir.NoneLayout(device=device)
        super().__init__(
            None, layout, self.unwrap_storage([*buffers.values()]), [*constants.values()]
        )
        self.kernel_op, self.module = op, module
        self.value_names = [*buffers, *constants]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [
            ir.MutationOutput(layout, x, self) for x in tree_leaves(written) if x is not None
        ]

    def should_allocate(self) -> bool:
        return False

    def codegen(self, wrapper: Any) -> None:
        texts = map(wrapper.val_to_arg_str, [*self.inputs, *self.constant_args])
        values = dict(zip(self.value_names, texts, strict=True))
        for name, count in self.lists.items():
            values[name] = f"[{', '.join(values[f'{name}[{i}]'] for i in range(count))}]"

        def by_name(names: list[str]) -> list[str]:
            return [f"{name}={values[name]}" for name in names]

        record = self.kernel_op.record
        inputs = ", ".join(by_name(self.field_names))
        inputs = f"{_imported(wrapper, record.__module__)}.{record.__name__}({inputs})"
        arguments = ", ".join([inputs, *by_name(self.keyword_names)])
        launcher = f"{_imported(wrapper, self.module)}.{self.kernel_op.launcher}"
        wrapper.writeline(f"{launcher}({arguments})")


def _imported(wrapper: Any, module: str) -> str:
    """The name of `module` in the generated file. That file imports what it calls, since a later
    process may load it from the cache without lowering anything."""
    alias = "_".join(["c128", *module.split(".")[-2:]])
    wrapper.add_import_once(f"import {module} as {alias}")
    return alias


def register(op: KernelOp) -> None:
    @register_lowering(op.overload, type_promotion_kind=None)
    def lower(*args: Any) -> Any:
        node = V.graph.current_node
        if V.graph.cpp_wrapper:  # C++ cannot call a Python launcher
            return fallback_handler(op.overload, add_to_fallback_set=False)(*args)

        examples, _, backend = op.bind(torch.fx.map_arg(node.args, lambda x: x.meta["val"]))
        module = op.kernel.launcher_module(examples, backend).__name__
        arguments = op.bind(args)
        inputs, given = (
            {name: _realize(x, name in op.contiguous) for name, x in values.items()}
            for values in (vars(arguments.inputs), op.for_launcher(arguments.others))
        )
        outputs = {name: _allocate(x) for name, x in op.name_results(node.meta.get("val")).items()}
        written = [*(inputs[name] for name in op.mutated), *outputs.values()]
        Launch(op, module, device_of(examples), inputs, given | outputs, written)
        results = tuple(outputs.values())
        return results[0] if len(results) == 1 else results or None


def register_read_size() -> None:
    """A C++ wrapper cannot call an op that returns a size, so there it is `item()`."""
    read_size = torch.ops.c128.read_size.default

    @register_lowering(read_size, type_promotion_kind=None)
    def lower(size: Any) -> Any:
        if V.graph.cpp_wrapper:
            return lowerings[torch.ops.aten._local_scalar_dense.default](size)
        return fallback_handler(read_size, add_to_fallback_set=False)(size)


def _realize(x: Any, contiguous: bool) -> Any:
    if isinstance(x, list):
        return [_realize(y, contiguous) for y in x]
    if not isinstance(x, ir.IRNode):
        return x
    if contiguous:
        x = ir.ExternKernel.require_contiguous(x)
    return ir.ExternKernel.realize_input(x)


def _allocate(example: Any) -> Any:
    if example is None:
        return None
    if isinstance(example, list):
        return [_allocate(x) for x in example]
    size = convert_shape_to_inductor(example.shape)
    return empty_strided(size, None, dtype=example.dtype, device=example.device)
