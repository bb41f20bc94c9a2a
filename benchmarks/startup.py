"""The layer's first step in a new process, with an empty disk cache and then with a full one."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.layer import flash_layer
from benchmarks.measure import Case, Measurement
from benchmarks.workloads import RATIO, random


def cases() -> Iterator[Case]:
    for turn, workload in enumerate(["empty cache", "full cache"]):
        yield Case("first step", workload, functools.partial(_turn, turn), warms_up=False)


def _turn(turn: int) -> Measurement:
    return _both_turns()[turn]


@functools.cache
def _both_turns() -> list[Measurement]:
    with tempfile.TemporaryDirectory() as cache:
        return [_in_process(cache), _in_process(cache)]


def _in_process(cache: str) -> Measurement:
    child = subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | {"C128_CACHE_DIR": cache},
        cwd=Path(__file__).parent.parent,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return Measurement(float(child.stdout.splitlines()[-1]))


def _first_step_us() -> float:
    """Eager, so that it times our kernels' compilation and not Inductor's."""
    layer = flash_layer()
    x = random(1, 2 * RATIO, layer.config.hidden_size).requires_grad_()
    start = time.perf_counter()
    layer(x).sum().backward()
    if not x.grad.isfinite().all():  # this also waits for the device
        raise ArithmeticError("the gradient is not finite")
    return (time.perf_counter() - start) * 1e6


if __name__ == "__main__":
    print(_first_step_us())
