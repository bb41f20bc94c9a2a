"""Turns one declaration into an op: its registration, its backend, its gradient and its FLOPs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from c128_inductor._compat import (
    decompose_in_place,
    define_op,
    dispatch_is_idle,
    fail,
    flatten,
    has_dual_level,
    is_eager,
    is_under_func_grad,
    may_have_tangent,
    mutated_arguments,
    schema_of,
)
from c128_inductor._ops.transforms import as_function, differentiable, vjp, vmap_by_loop
from c128_inductor.kernels.runtime import backends


class Arguments(NamedTuple):
    """The arguments of one call of an op."""

    inputs: Any  # the kernel's record
    others: dict[
        str, Any
    ]  # for a forward, what sizes its results; for a backward, what it is given
    backend: str | None  # the forced one


KERNEL_OPS: list["KernelOp"] = []

# Each is told of every op that runs through the dispatcher.
listeners: list[Callable[["KernelOp", Arguments], None]] = []

# Each runs whenever an op is traced. Every compile does that before it reads a cache, and no eager
# call does.
trace_hooks: list[Callable[[], None]] = []


class KernelOp:
    """`torch.ops.c128.<name>`, which allocates its results and has a backend's launcher fill them.

    The launcher updates in place the inputs that the schema marks with `!`.
    """

    def __init__(
        self,
        name: str,
        record: type,
        schema: str,
        allocate: Callable[..., Any],
        contiguous: Sequence[str],
    ) -> None:
        kernel, launcher = name.rsplit("_", 1) if "_" in name else (name, "forward")
        self.kernel = backends.Kernel(kernel, package=record.__module__.rpartition(".")[0])
        self.launcher = launcher
        self.record, self.allocate, self.contiguous = record, allocate, contiguous
        self.formula: Callable[..., Any] | None = None
        self.count_flops: Callable[[Any], int] | None = None
        self.mutated = mutated_arguments(name + schema)
        self._definition = define_op(
            f"c128::{name}", self._run, self._by_formula, schema=schema, mutates_args=self.mutated
        )
        self._definition.register_fake(self._trace)
        self.overload = getattr(torch.ops.c128, name).default

        self._defaults = defaults_of(self.overload)
        known = {"backend", *(field.name for field in fields(record))}
        self._others = [name for name in self._defaults if name not in known]
        declared = schema_of(self.overload).arguments
        self._floats = [x.name for x in declared if "float" in str(x.type)]
        self.outputs = [result.name for result in schema_of(self.overload).returns]
        self._function: Callable[..., Any] | None = None  # for torch.func
        self._has_gradient = False
        if not self.mutated:
            self._definition.register_vmap(vmap_by_loop(self.overload))
        KERNEL_OPS.append(self)

    def __call__(self, options: Any = None, /, **arguments: Any) -> Any:
        """Call the op with arguments by name, and with the fields of a record of `options`."""
        if options is not None and is_dynamo_compiling():  # that of torch 2.11 cannot trace `vars`
            arguments |= {name: getattr(options, name) for name in options.__dataclass_fields__}
        elif options is not None:
            arguments |= vars(options)
        if not dispatch_is_idle(arguments.values()):
            return self._dispatch(**arguments, backend=backends.forced_backend)

        # A round trip through the dispatcher takes as long as the rest of a small call.
        for name in self._floats:
            if type(arguments[name]) is int:
                arguments[name] = float(arguments[name])
        if self.mutated:
            increment_version([arguments[name] for name in self.mutated])
        others = {name: arguments.pop(name) for name in self._others}
        inputs: Any = object.__new__(self.record)  # its frozen `__init__` sets a field at a time
        vars(inputs).update(arguments)
        return self._launch(inputs, others, backends.forced_backend)

    def decomposition(self, formula: Callable[..., Any]) -> None:
        """Declare the op in standard ATen ops, with no loop. It is called as `allocate` is."""
        self.formula = formula
        if self.mutated:
            decompose_in_place(self.overload)

    def flops(self, count: Callable[[Any], int]) -> None:
        """Declare the op's FLOPs as a function of its inputs. See `flops.py`."""
        self.count_flops = count

    def gradient(
        self, schema: str, *, flops: Callable[[Any], int], contiguous: Sequence[str] = ()
    ) -> "KernelOp":
        """Declare `<kernel>_backward`, and make it this op's gradient.

        The two are connected by name. The backward takes any of this op's arguments and results,
        and `grad_<result>` for each result. It returns `grad_<input>` for some of the inputs.
        For an input that is a list it also takes `needs_grad_<input>`, a flag for each tensor, and
        returns the gradients of those that are flagged.

        Forward-mode and higher derivatives are those of this op's formula.
        """

        def allocate(inputs: Any, **_: Any) -> tuple[Any, ...]:
            def like(name: str) -> Any:
                x = getattr(inputs, name.removeprefix("grad_"))
                if isinstance(x, Sequence):
                    needed = itertools.compress(x, getattr(inputs, f"needs_{name}"))
                    return [y.new_empty(y.shape) for y in needed]
                return None if x is None else x.new_empty(x.shape)

            return tuple(map(like, backward.outputs))

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            known = by_name(self._defaults, inputs) | self.name_results(output)
            needed = {name: known[name] for name in backward._defaults if name in known}
            ctx.names = [name for name, value in needed.items() if isinstance(value, Tensor)]
            ctx.lists = {name: len(x) for name, x in needed.items() if isinstance(x, list)}
            tensors = [needed.pop(name) for name in ctx.names]
            ctx.save_for_backward(*tensors, *(x for name in ctx.lists for x in needed.pop(name)))
            ctx.constants, ctx.others = needed, {name: known[name] for name in self._others}
            ctx.set_materialize_grads(False)

        def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            needs = dict(zip(self._defaults, ctx.needs_input_grad, strict=False))
            if all(grad is None for grad in grads):
                return tuple(
                    [None] * len(x) if isinstance(x, list) else None for x in needs.values()
                )
            saved = iter(ctx.saved_tensors)
            arguments = ctx.constants | {name: next(saved) for name in ctx.names}
            for name, count in ctx.lists.items():
                arguments[name] = [next(saved) for _ in range(count)]
                arguments[f"needs_grad_{name}"] = needs[name]
            if grads[0] is None:  # the schemas make only the later results' gradients optional
                grads = (torch.zeros_like(arguments[self.outputs[0]]), *grads[1:])
            arguments |= {f"grad_{name}": g for name, g in zip(self.outputs, grads, strict=True)}
            results = backward.name_results(self._run_backward(backward, arguments, ctx.others))
            for name in ctx.lists:
                given = iter(results[f"grad_{name}"])
                results[f"grad_{name}"] = [next(given) if x else None for x in needs[name]]
            return tuple(results.get(f"grad_{name}") for name in needs)

        name = f"{self.kernel.name}_backward"
        backward = KernelOp(name, self.record, schema, allocate, contiguous)
        backward.flops(flops)
        self._definition.register_autograd(gradients, setup_context=save)
        self._has_gradient = True
        if "Tensor[]" not in schema:  # a Function would miss the tensors in a list
            self._function = as_function(self.overload, save, gradients)
        return backward

    def bind(self, args: Sequence[Any]) -> Arguments:
        """The arguments that the dispatcher gave in the schema's order."""
        named = by_name(self._defaults, args)
        others = {name: named.pop(name) for name in self._others}
        backend = named.pop("backend")
        return Arguments(self.record(**named), others, backend)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function(inputs, **others)`, given the arguments in the schema's order."""
        inputs, others, _ = self.bind(args)
        return function(inputs, **others)

    def for_launcher(self, others: dict[str, Any]) -> dict[str, Any]:
        """What the launcher reads beside the record. A forward's results show their own sizes."""
        return others if self.launcher == "backward" else {}

    def name_results(self, results: Any) -> dict[str, Any]:
        if len(self.outputs) < 2:
            return dict.fromkeys(self.outputs, results)
        return dict(zip(self.outputs, results, strict=True))

    def _dispatch(self, **arguments: Any) -> Any:
        # A graph enters its level of forward-mode AD unseen, and would then drop the tangent.
        if is_dynamo_compiling() and self._has_gradient and may_have_tangent(arguments):
            fail(NotImplementedError, "an input has a tangent, and only eager code takes those")
        if is_under_func_grad() and self._function:
            args = (self._defaults | arguments).values()
            return self._by_formula("", *args) if has_dual_level() else self._function(*args)
        return self.overload(**arguments)

    def _by_formula(self, name: str, *args: Any) -> Any:
        if not self._has_gradient:
            message = f"{name} has a tangent or a gradient, and {self.overload} has no derivative"
            raise NotImplementedError(message)
        return self.apply(self._exact_formula, *args)

    def _exact_formula(self, inputs: Any, **others: Any) -> Any:
        assert self.formula is not None
        with torch.autocast(backends.device_of(inputs).type, enabled=False):
            return self.formula(inputs, **others)

    def _run_backward(self, backward: "KernelOp", arguments: dict[str, Any], others: Any) -> Any:
        """`others` sized this op's results."""
        formula = functools.partial(self._backward_formula, backward, others)
        if may_have_tangent(arguments):
            return formula(**arguments)
        if torch.is_grad_enabled() and (is_eager() or is_under_func_grad()):  # as by `create_graph`
            return differentiable(backward.overload, formula, arguments)
        return backward.overload(**arguments)

    def _backward_formula(self, backward: "KernelOp", others: Any, /, **arguments: Any) -> Any:
        """What `backward` returns, from ATen ops."""
        inputs = backward.bind([*(backward._defaults | arguments).values()]).inputs
        names = [name.removeprefix("grad_") for name in backward.outputs]
        leaves, structure = flatten([getattr(inputs, name) for name in names])
        flags = [arguments.get(f"needs_grad_{x}", getattr(inputs, x) is not None) for x in names]

        def results(given: list[Any]) -> list[Any]:
            changed = dict(zip(names, structure.unflatten(given), strict=True))
            return flatten(self._exact_formula(replace(inputs, **changed), **others))[0]

        grads = [arguments[f"grad_{name}"] for name in self.outputs]
        found = structure.unflatten(vjp(results, leaves, flatten(flags)[0], grads))
        return tuple([y for y in x if y is not None] if isinstance(x, list) else x for x in found)

    def _run(self, *args: Any) -> Any:
        return self._launch(*self.bind(args))

    def _launch(self, inputs: Any, others: dict[str, Any], backend: str | None) -> Any:
        for listener in dict.fromkeys(listeners) if listeners else ():  # threads may repeat one
            listener(self, Arguments(inputs, others, backend))
        launch = getattr(self.kernel.launcher_module(inputs, backend), self.launcher)
        results = self.allocate(inputs, **others)
        launch(inputs, **self.for_launcher(others), **self.name_results(results))
        return results

    def _trace(self, *args: Any) -> Any:
        inputs, others, backend = self.bind(args)
        # A graph from a cache is not lowered again, so this is where it warns or fails.
        self.kernel.launcher_module(inputs, backend)
        for hook in trace_hooks:
            hook()
        return self.allocate(inputs, **others)


def kernel_op(
    name: str, record: type, schema: str, contiguous: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], KernelOp]:
    """Declare an op by decorating `allocate(inputs, **others)`, which returns its empty results.

    Args:
        name: `<kernel>_<launcher>`, or `<kernel>` if the only launcher is `forward`.
        record: the dataclass of the inputs. The folder that defines it holds the op's backends.
        schema: an argument for each field of the record, `backend`, and any others.
        contiguous: the inputs that the fast launchers would copy if they had other strides.
            Inductor is asked to make them contiguous.
    """
    return lambda allocate: KernelOp(name, record, schema, allocate, contiguous)


def defaults_of(overload: Any) -> dict[str, Any]:
    """An op's arguments in the schema's order, each with its default or None."""
    return {argument.name: argument.default_value for argument in schema_of(overload).arguments}


def by_name(defaults: dict[str, Any], args: Sequence[Any]) -> dict[str, Any]:
    """The dispatcher drops the trailing arguments that equal their defaults, so this adds them."""
    return defaults | dict(zip(defaults, args, strict=False))
