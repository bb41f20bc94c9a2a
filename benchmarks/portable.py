"""Some of the kernels' rows, with the Triton backend forced."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import c128_inductor as c128
from benchmarks import attention, compress
from benchmarks.measure import Case, Measurement
from benchmarks.workloads import ON_GPU

_ROWS = {
    ("attention forward, bare", "8k"),
    ("attention backward, bare", "8k"),
    ("compress forward, bf16", "64k"),
}


def cases() -> Iterator[Case]:
    for case in *attention.cases(), *compress.cases():
        if (case.work, case.workload) in _ROWS:
            yield replace(case, work=f"Triton {case.work}", ours=partial(_forced, case.ours))


def _forced(measure: Callable[[], Measurement]) -> Measurement:
    with c128.use_backend("triton" if ON_GPU else "torch"):
        return measure()
