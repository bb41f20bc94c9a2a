"""What the compiler makes of a function: our ops in it, their backends and the rewrites."""

from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import groupby
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from c128_inductor._ops.helpers import sdpa_listeners
from c128_inductor._ops.registry import Arguments, KernelOp, listeners


@dataclass(frozen=True)
class Call:
    """One op in a graph, its backend, and the reason of each faster backend that declined."""

    op: str
    backend: str
    declined: dict[str, str]

    def __str__(self) -> str:
        by_reason = groupby(self.declined, key=self.declined.get)
        reasons = "; ".join(f"not {' or '.join(names)}: {reason}" for reason, names in by_reason)
        return f"{self.op:<16}{self.backend}" + (f" ({reasons})" if reasons else "")


@dataclass(frozen=True)
class Report:
    """The calls in the order that they ran, and a rewrite's name for each time that it fired."""

    calls: list[Call] = field(default_factory=list)
    rewrites: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = Counter([*map(str, self.calls), *(f"{'rewrite':<16}{x}" for x in self.rewrites)])
        counted = [
            line if count == 1 else f"{line}, {count} times" for line, count in lines.items()
        ]
        return "\n".join(counted) or "no c128 op is in the graph"


_report: ContextVar[Report] = ContextVar("report")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Report what `torch.compile(fn, backend="c128")` does with these arguments.

    It traces `fn` and runs it once, and generates no code. Print the result, or read its `calls`,
    each with an `op`, a `backend` and the reasons in `declined`, and its `rewrites`.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {type(fn).__name__}")

    def call() -> None:
        fn(*args, **kwargs)

    # Dynamo counts compiles by code object, so a new one spends nobody's limit.
    fresh = FunctionType(call.__code__.replace(), globals(), closure=call.__closure__)
    report = Report()
    token = _report.set(report)
    sdpa_listeners.append(_note_sdpa)
    try:
        with torch.compiler.set_stance(force_backend=_observed):  # over any compile inside `fn`
            torch.compile(fresh, backend=_observed, dynamic=False)()
    finally:
        sdpa_listeners.remove(_note_sdpa)
        _report.reset(token)
    return report


def _note_sdpa(reason: str) -> None:
    if report := _report.get(None):
        report.calls.append(Call("sdpa", "pytorch", {"jagged_attention": reason}))


def _observed(module: GraphModule, _: Any) -> Callable[..., Any]:
    """A compile backend that rewrites a graph, and runs it eagerly while the report listens."""
    from c128_inductor.lowerings.backend import rewrite

    rewrites = rewrite(module)

    def run(*inputs: Any) -> Any:
        _report.get().rewrites.extend(rewrites)
        listeners.append(_note)
        try:
            return module(*inputs)
        finally:
            listeners.remove(_note)

    return run


def _note(op: KernelOp, arguments: Arguments) -> None:
    from c128_inductor.lowerings import loops

    if report := _report.get(None):  # other threads have none
        choice = op.kernel.choose(arguments.inputs, arguments.backend)
        backend = "inductor" if loops.serves(op, arguments) else choice.backend
        report.calls.append(Call(op.kernel.name, backend, choice.declined))
