"""Replaces each of our ops in a graph with what a package can hold, while the graph is traced."""

import contextlib
import copy
import warnings
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from c128_inductor._compat import is_dynamic
from c128_inductor._ops.decompositions import decompositions
from c128_inductor._ops.registry import KERNEL_OPS, KernelOp, by_name, defaults_of
from c128_inductor.kernels.runtime import backends, toolkit
from c128_inductor.kernels.runtime.backends import BackendDeclinedError, device_of
from c128_inductor.kernels.runtime.library import arch_of
from c128_inductor.lowerings.package import cuda
from c128_inductor.lowerings.package.call import call
from c128_inductor.lowerings.package.recorder import Files, Recorder

# TileLang's libraries call its runtime, so they cannot be packaged.
PACKAGED = ("cuda", "triton")

_ASSERT = torch.ops.aten._assert_async.msg


class Inliner(TorchFunctionMode):
    """It is a mode so that it also sees the inner ops that a composite op calls."""

    def __init__(self) -> None:
        super().__init__()
        self.files: Files = {}
        self.device: Any = None  # that the files are for
        self.formulas = decompositions() | {torch.ops.c128.note_sdpa.default: lambda reason: None}
        self.formulas |= dict.fromkeys([_ASSERT, torch._assert_async], _assert)
        self.kernel_ops = {op.overload: op for op in KERNEL_OPS}

    def rewrite(self, module: torch.fx.GraphModule) -> None:
        """A table of decompositions would not do: PyTorch applies it after it has removed
        mutations, and a launcher fills its results in place."""
        for name, child in module.named_children():
            if isinstance(child, torch.fx.GraphModule):  # the caller's program shares this subgraph
                setattr(module, name, subgraph := copy.deepcopy(child))
                self.rewrite(subgraph)
        for node in module.graph.nodes:
            if node.op == "call_function" and self._is_ours(node):
                node.target = self._replacement(node.target)
        module.recompile()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        overload = getattr(function, "default", function)
        if overload in self.formulas:
            return self._replacement(overload)(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _is_ours(self, node: torch.fx.Node) -> bool:
        if node.target not in self.formulas and getattr(node.target, "namespace", "") == "c128":
            raise ValueError(f"a package cannot hold {node.target}: export only the forward pass")
        return node.target in self.formulas

    def _replacement(self, overload: Any) -> Callable[..., Any]:
        def inlined(*args: Any, **kwargs: Any) -> Any:
            if op := self.kernel_ops.get(overload):
                named = by_name(defaults_of(overload), args) | kwargs
                return self._kernel_op(op, [*named.values()])
            formula = self.formulas[overload]
            with contextlib.nullcontext() if formula is _assert else self:
                return formula(*args, **kwargs)

        torch.fx.has_side_effect(inlined)  # it may be a check, or update its inputs
        return inlined

    def _kernel_op(self, op: KernelOp, args: list[Any]) -> Any:
        inputs, _, forced = op.bind(args)
        device = device_of(inputs)
        if not _has_kernels(device):
            return self.formulas[op.overload](*args)
        self.device = device
        mutated = [getattr(inputs, name) for name in op.mutated]
        args = [x if any(x is y for y in mutated) else _settled(x) for x in args]
        inputs, others, _ = op.bind(args)
        launcher = getattr(_choose(op.kernel, inputs, forced), op.launcher)
        results = op.allocate(inputs, **others)

        fake_mode: Any = detect_fake_mode(tree_leaves(args))
        guards = fake_mode.shape_env.guards
        known = len(guards)
        recorder = Recorder(self.files, tree_leaves(results) if op.outputs else [], mutated)
        with self:
            recorder.run(launcher, inputs, **op.name_results(results))
        if assumed := [x.expr for x in guards[known:] if not _is_usual(x.expr)]:
            raise ValueError(
                f"a package cannot serve {op.kernel.name} with these dynamic sizes, since its "
                f"kernel depends on {assumed[0]}. Export with that size static"
            )
        return results


def _has_kernels(device: torch.device) -> bool:
    return any(backends.BACKENDS[x] == device.type for x in PACKAGED)


def _assert(condition: Tensor, message: str = "an assertion failed") -> None:
    """Inductor tunes its GPU kernels on made-up inputs, which could trip an assertion. It takes
    what a `call` writes to be zeros, so the assertion reads a failure that a `call` has copied."""
    if _has_kernels(condition.device):
        failed = condition.new_empty((), dtype=torch.bool)
        copy_flag = "AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(written0, read0, 1));"
        call(copy_flag, [condition.logical_not().reshape(())], [failed], [], [])
        condition = ~failed
    _ASSERT(condition, message)


def _is_usual(guard: Any) -> bool:
    """A package checks no guard. Tracing always takes a size to be neither 0 nor 1, which is
    harmless, but any other assumption could make a result wrong."""
    return isinstance(guard, sympy.Ne) and guard.rhs in (0, 1)


def _settled(x: Any) -> Any:
    """An argument whose sizes are plain integers where they are known, and whose strides are
    static where a copy can make them so. Launchers choose a kernel by those."""
    if isinstance(x, torch.SymInt):
        return x if is_dynamic(x) else int(x)
    if not isinstance(x, Tensor):
        return x
    if any(map(is_dynamic, x.stride())):
        x = x.contiguous()
    if any(isinstance(n, torch.SymInt) and not is_dynamic(n) for n in (*x.shape, *x.stride())):
        x = x.contiguous().view(tree_map_only(torch.SymInt, _settled, [*x.shape]))
    return x


def _choose(kernel: backends.Kernel, inputs: Any, forced: str | None) -> Any:
    """The module of the best backend that a package can hold."""
    if forced == "torch":
        raise ValueError(
            "a package for a GPU holds kernels, and this program was exported with the torch "
            "backend forced. Export it outside `use_backend`"
        )
    wanted = [forced] if forced in PACKAGED and forced in kernel.backends else PACKAGED
    reasons = []
    for backend in filter(kernel.backends.__contains__, wanted):
        try:
            module = kernel.choose(inputs, backend).module
        except BackendDeclinedError as error:
            reasons.append(str(error))
            continue
        if backend != "cuda" or (reason := _why_unbuilt(module, inputs)) is None:
            return module
        reasons.append(f"the cuda backend cannot serve {kernel.name}: {reason}")
        if forced != "cuda":
            warnings.warn(f"c128: the package gets Triton kernels, since {reason}", stacklevel=1)
    raise BackendDeclinedError(f"no kernel can be packaged: {'; '.join(reasons)}")


def _why_unbuilt(module: Any, inputs: Any) -> str | None:
    """A package's libraries are not those that Python loads, so a full cache may lack them."""
    reason = toolkit.why_missing()
    library, arch = cuda.packaged(module.library(inputs)), arch_of(device_of(inputs))
    return reason if reason and library.find(arch) is None else None
