"""The Triton backend, forced."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import c128_inductor as c128
from benchmarks import attention, compress
from benchmarks.measure import Case, Measurement, checked, compiled, on_torch_backend, step
from benchmarks.workloads import ON_GPU, RATIO

_PROBLEM = attention.Problem("8k")


def cases() -> Iterator[Case]:
    forward, backward = _PROBLEM.cost(False), _PROBLEM.cost(True)
    for work, trains, costs in [
        ("forward", False, [forward]),
        ("forward + backward", True, [forward, backward]),
    ]:
        ours = partial(_forced, partial(_attention, trains))
        yield Case(f"Triton attention {work}, bare", _PROBLEM.workload, ours, costs=costs)
    for case in compress.cases():
        if (case.work, case.workload) == ("compress forward, bf16", "64k"):
            ours = partial(_forced, case.ours)
            yield replace(case, work=f"Triton {case.work}", ours=ours, peers={})


def _forced(measure: Callable[[], Measurement]) -> Measurement:
    with c128.use_backend("triton" if ON_GPU else "torch"):
        return measure()


def _attention(trains: bool) -> Measurement:
    inputs = _PROBLEM.inputs()
    tensors = [inputs[name] for name in ("q", "kv", "entries")]
    grad = torch.randn_like(inputs["q"]) if trains else None
    ours, plain = (
        partial(step, partial(attend, offsets=inputs["offsets"], ratio=RATIO), tensors, grad)
        for attend in (compiled(c128.compressed_attention), c128.compressed_attention)
    )
    return checked(ours, partial(on_torch_backend, plain))
