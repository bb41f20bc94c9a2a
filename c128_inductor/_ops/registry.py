"""Turns one declaration into an op: its registration, its choice of backend and its lowering."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from c128_inductor._compat import decompose_in_place, define_op, mutated_arguments, schema_of
from c128_inductor.kernels.runtime import backends

KERNEL_OPS: list["KernelOp"] = []

# Each is told of every op that runs through the dispatcher, and its arguments.
listeners: list[Callable[["KernelOp", dict[str, Any]], None]] = []


class KernelOp:
    """`torch.ops.c128.<name>`, which allocates its results and has a launcher fill them.

    `allocate` takes the op's arguments and returns empty results, so it is the fake
    implementation too. The launcher gets the arguments that its `torch` backend names.
    It updates in place those that the schema marks with `!`.
    """

    def __init__(
        self,
        name: str,
        folder: str,
        schema: str,
        allocate: Callable[..., Any],
        contiguous: Sequence[str],
    ) -> None:
        self.kernel, _, direction = name.partition("_")
        backends.OPS[self.kernel] = folder
        self.launcher = direction or "forward"
        self.allocate = allocate
        self.contiguous = contiguous
        self.formula: Callable[..., Any] | None = None
        self.mutated = mutated_arguments(name + schema)
        self.definition = define_op(
            f"c128::{name}", self._run, schema=schema, mutates_args=self.mutated
        )
        self.definition.register_fake(self._trace)
        self.overload = getattr(torch.ops.c128, name).default

        declared = schema_of(self.overload)
        self.defaults = {argument.name: argument.default_value for argument in declared.arguments}
        self.outputs = [result.name for result in declared.returns]
        self.inputs = _positional_names(self.kernel, self.launcher)
        forward = "forward" if self.launcher == "backward" else self.launcher
        self.forward_inputs = _positional_names(self.kernel, forward)

    def decomposition(self, formula: Callable[..., Any]) -> Callable[..., Any]:
        """Declare the op in standard ATen ops, with no loop. It gets the arguments by name."""
        self.formula = formula
        if self.mutated:
            decompose_in_place(self.overload)
        return formula

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """Arguments by name. The dispatcher drops trailing ones that equal their defaults."""
        return self.defaults | dict(zip(self.defaults, args, strict=False))

    def request(self, arguments: dict[str, Any]) -> tuple[str, list[Any], str | None]:
        """What a backend is chosen by: the kernel, its forward's inputs and the forced backend."""
        return self.kernel, [arguments[name] for name in self.forward_inputs], arguments["backend"]

    def backend(self, arguments: dict[str, Any]) -> ModuleType:
        return backends.launcher_module(*self.request(arguments))

    def name_results(self, results: Any) -> dict[str, Any]:
        if len(self.outputs) < 2:
            return dict.fromkeys(self.outputs, results)
        return dict(zip(self.outputs, results, strict=True))

    def _run(self, *args: Any) -> Any:
        arguments = self.bind(args)
        for listener in listeners:
            listener(self, arguments)
        launch = getattr(self.backend(arguments), self.launcher)
        results = self.allocate(**arguments)
        launch(*(arguments[name] for name in self.inputs), **self.name_results(results))
        return results

    def _trace(self, *args: Any) -> Any:
        """Every compile passes here before it reads a cache, and no eager call does."""
        from c128_inductor import lowerings

        arguments = self.bind(args)
        self.backend(arguments)  # for its warning or error, which a cached graph would skip
        lowerings.install()
        return self.allocate(**arguments)


def kernel_op(
    name: str, folder: str, schema: str, contiguous: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], KernelOp]:
    """Declare `<kernel>_<launcher>`, or `<kernel>` if its only launcher is `forward`.

    Launchers take any strides, but the fast ones would copy the arguments named in `contiguous`,
    so Inductor is asked to produce those in that layout.
    """

    def declare(allocate: Callable[..., Any]) -> KernelOp:
        KERNEL_OPS.append(KernelOp(name, folder, schema, allocate, contiguous))
        return KERNEL_OPS[-1]

    return declare


def empty_gradients(*inputs: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)


def differentiate(forward: KernelOp, backward: KernelOp) -> None:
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


def _positional_names(kernel: str, launcher: str) -> list[str]:
    definition = importlib.import_module(backends.module_name(kernel, "torch"))
    return inspect.getfullargspec(getattr(definition, launcher)).args
