"""How a row is described, timed and checked."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks.workloads import ON_GPU, random

# Of ‖result - reference‖ / ‖reference‖. Rounding both to bf16 alone gives up to 2.4e-3.
TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-5}

_REPEATS = 9
_BUDGET_US = 1e6  # of the repeats, since the worst tiles of `flex_attention` take seconds


@dataclass(frozen=True)
class Measurement:
    us: float
    error: float = 0.0
    tolerance: float = 0.0
    peak_gib: float | None = None


@dataclass(frozen=True)
class Case:
    """A row of the table. Nothing is allocated or compiled until `ours` or `peer` is called."""

    work: str
    workload: str
    ours: Callable[[], Measurement]
    peer_name: str | None = None
    peer: Callable[[], Measurement] | None = None
    needs: tuple[str, ...] = ()  # the packages that the peer comes from
    floor_us: float | None = None
    # The targets. A ratio is the peer's time over ours.
    min_ratio: float | None = None
    max_gib: float | None = None
    max_us: float | None = None


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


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
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        run()
    return median_us(graph.replay)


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


def checked(
    run: Callable[[], Sequence[Tensor]],
    references: Sequence[Tensor],
    timer: Callable[[Callable[[], object]], float] = replayed_us,
    calls: int = 1,
) -> Measurement:
    """Check the first results of `run`, which also warms it up, then time one of its `calls`."""
    error = relative_error(run()[: len(references)], references)
    return Measurement(timer(run) / calls, error, TOLERANCE[references[0].dtype])


def stepped(
    function: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    trains: bool,
) -> Measurement:
    """`function(*inputs)`, with its backward if it `trains`, checked against `plain` on the `torch`
    backend. The result has the shape of the first input."""
    inputs, grad = [x.requires_grad_(trains) for x in inputs], torch.randn_like(inputs[0])

    def step(function: Callable[..., Tensor]) -> list[Tensor]:
        out = function(*inputs)
        return [out.detach(), *(torch.autograd.grad(out, inputs, grad) if trains else ())]

    with c128.use_backend("torch"):
        references = step(plain)
    return checked(lambda: step(function), references, median_us if trains else replayed_us)


@functools.cache
def ceilings() -> dict[str, float]:
    """What the card does on a large copy (bytes read and written) and a large bf16 product."""
    side = 8192 if ON_GPU else 64
    source, target, matrix = random(16, side, side), random(16, side, side), random(side, side)
    return {
        "copy_tb_s": 2 * source.nbytes / median_us(lambda: target.copy_(source)) / 1e6,
        "matmul_tflop_s": 2 * side**3 / median_us(lambda: matrix @ matrix) / 1e6,
    }


def floor_us(moved_bytes: int, flops: int = 0) -> float:
    card = ceilings()
    return max(moved_bytes / card["copy_tb_s"], flops / card["matmul_tflop_s"]) / 1e6
