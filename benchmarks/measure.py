"""How a row is described, timed and checked."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks.workloads import ON_GPU, random

OURS = "ours"

# Of ‖result - reference‖ / ‖reference‖. Rounding both to bf16 alone gives up to 2.4e-3.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-5}

_REPEATS, _PROFILED_CALLS = 9, 5
_HOST_CALLS = 100 if ON_GPU else 2  # too few to fill the card's queue, which would block the host
_BUDGET_US = 1e6  # of the repeats, since a model's step takes a second

_warming_up = ContextVar("warming_up", default=False)

Timer = Callable[[Callable[[], object]], float]


@dataclass(frozen=True)
class Measurement:
    us: float | None
    error: float = 0.0
    tolerance: float = 0.0
    peak_gib: float | None = None
    check_failed: str | None = None  # what the check raised, if it could not finish
    figures: dict[str, float] = field(default_factory=dict)  # other than times, by their heading


class Cost(NamedTuple):
    """What a piece of work must move and multiply."""

    moved_bytes: int
    flops: int = 0

    def floor_us(self, rates: dict[str, float]) -> float:
        moving = self.moved_bytes / rates["copy_tb_s"]
        return max(moving, self.flops / rates["matmul_tflop_s"]) / 1e6


@dataclass(frozen=True)
class Case:
    """A row of the table. Nothing is allocated or compiled until one of its sides is called."""

    work: str
    workload: str
    ours: Callable[[], Measurement]
    peers: Mapping[str, Callable[[], Measurement]] = field(default_factory=dict)
    costs: Sequence[Cost] = ()  # their floors add up to the row's
    group: str = ""  # a part's groups can compile side by side
    section: str | None = None  # of the report, if not its part's
    warms_up: bool = True  # false if it needs the machine to itself throughout

    @property
    def sides(self) -> dict[str, Callable[[], Measurement]]:
        return {OURS: self.ours, **self.peers}


@contextlib.contextmanager
def warming_up() -> Iterator[None]:
    """Within this a side only runs, so that it compiles: it is neither checked nor timed."""
    token = _warming_up.set(True)
    try:
        yield
    finally:
        _warming_up.reset(token)


def is_warming_up() -> bool:
    return _warming_up.get()


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def on_torch_backend(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with c128.use_backend("torch"):
        return function(*args, **kwargs)


def median_us(run: Callable[[], object]) -> float:
    """The calls are queued back to back, so the host's share hides behind long kernels."""
    if not ON_GPU:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    events[0].record()
    run()
    events[1].record()
    events[1].synchronize()
    first_us = events[0].elapsed_time(events[1]) * 1e3
    repeats = min(_REPEATS, int(_BUDGET_US / first_us))
    if not repeats:
        return first_us
    del events[repeats + 1 :]
    for event in events:
        run()
        event.record()
    events[-1].synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1e3


def replayed_us(run: Callable[[], object]) -> float:
    """The time inside a CUDA graph, for work that may be shorter than its launch."""
    if not ON_GPU:
        return median_us(run)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        run()
    return median_us(graph.replay)


def host_us(run: Callable[[], object]) -> float:
    """How long a call keeps the host busy. The card is given time to catch up between rounds."""
    rounds = []
    for _ in range(_REPEATS if ON_GPU else 1):
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            run()
        rounds.append(time.perf_counter() - start)
        if ON_GPU:
            torch.cuda.synchronize()
    return statistics.median(rounds) / _HOST_CALLS * 1e6


def device_us(run: Callable[[], object]) -> float:
    """How long a call keeps the card busy, by the profiler, so that no time on the host counts."""
    if not ON_GPU:
        return median_us(run)
    run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            run()
        torch.cuda.synchronize()
    spans = [
        (event.time_range.start, event.time_range.end)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    if len(spans) < _PROFILED_CALLS:
        raise RuntimeError(f"the profiler saw {len(spans)} kernels in {_PROFILED_CALLS} calls")
    return covered(spans) / _PROFILED_CALLS


def steady_us(run: Callable[[], object]) -> float:
    """The median of several `device_us`. At its power limit a card's speed wanders by 3%."""
    return statistics.median(device_us(run) for _ in range(_REPEATS if ON_GPU else 1))


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union: kernels that overlap count once."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def relative_error(results: Sequence[Tensor], references: Sequence[Tensor]) -> float:
    """The worst over the tensors, and NaN if any is. It works in pieces, as some are 8 GiB."""

    def error(result: Tensor, reference: Tensor) -> Tensor:
        pieces = zip(result.detach().chunk(16), reference.detach().chunk(16), strict=True)
        norms = [torch.stack([(a.float() - b).norm(), b.float().norm()]) for a, b in pieces]
        difference, size = torch.stack(norms).norm(dim=0)
        return difference / size.clamp(min=1e-30)

    return (
        torch.stack([error(*pair) for pair in zip(results, references, strict=True)]).max().item()
    )


def not_finite(result: Tensor) -> float:
    """The error of a result that has no reference: the share of it that is NaN or infinite."""
    return int((~result.isfinite()).sum()) / result.numel()


def measured(
    run: Callable[[], Any],
    error_of: Callable[[Any], float],
    tolerance: float,
    timer: Timer = device_us,
    calls: int = 1,
) -> Measurement:
    """Check the first result of `run`, then time one of its `calls`, whatever the check found."""
    result = run()
    if is_warming_up():
        if timer in (device_us, steady_us):
            device_us(lambda: random(1) + 1)  # the profiler is slow to start
        return Measurement(None)
    error, check_failed = 0.0, None
    try:
        error = error_of(result)
    except Exception as failure:
        check_failed = describe(failure)
    del result
    return Measurement(timer(run) / calls, error, tolerance, check_failed=check_failed)


def checked(
    run: Callable[[], Sequence[Tensor]],
    reference: Callable[[], Sequence[Tensor]],
    timer: Timer = device_us,
    calls: int = 1,
    dtype: torch.dtype = torch.bfloat16,
) -> Measurement:
    """`measured`, where the first results of `run` must be close to those of `reference`."""

    def error_of(results: Sequence[Tensor]) -> float:
        references = reference()
        return relative_error(results[: len(references)], references)

    return measured(run, error_of, TOLERANCE[dtype], timer, calls)


def step(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor | None
) -> list[Tensor]:
    """The result, and then the inputs' gradients if it is given its own."""
    leaves = [x.detach().requires_grad_(grad is not None) for x in inputs]
    out = function(*leaves)
    return [out.detach(), *(() if grad is None else torch.autograd.grad(out, leaves, grad))]


def peak_gib(run: Callable[[], object]) -> float | None:
    """Of all that is allocated while `run` runs, whenever it was allocated."""
    if not ON_GPU:
        return None
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() / 2**30


def ceilings() -> dict[str, float]:
    """What the card does on a large copy (bytes read and written) and a large bf16 product."""
    side = 8192 if ON_GPU else 64
    source, target, matrix = random(16, side, side), random(16, side, side), random(side, side)
    return {
        "copy_tb_s": 2 * source.nbytes / median_us(lambda: target.copy_(source)) / 1e6,
        "matmul_tflop_s": 2 * side**3 / median_us(lambda: matrix @ matrix) / 1e6,
    }
