"""Runs the measurements in processes that warm up side by side, and then take turns on the card.

Each peer has its own process, so that its crash costs no one else's results.
"""

import dataclasses
import gc
import multiprocessing
import multiprocessing.connection
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch._dynamo.config
import torch._functorch.config
import torch._inductor.config

from benchmarks import measure
from benchmarks.measure import OURS, Case, Measurement
from benchmarks.parts import PARTS
from benchmarks.report import Json
from benchmarks.workloads import ON_GPU

# What a worker has imported overrides the packages' metadata, which may describe a shadowed copy.
_MODULES = {"nvidia-cudnn-frontend": "cudnn", "transformers": "transformers"}
_MEMORY_RETRIES, _MEMORY_WAIT_S = 8, 3
_SLOW_TO_COMPILE = OURS, "FlashAttention-4", "flex_attention"  # a process for each group of rows


class Task(NamedTuple):
    """One side of a row."""

    part: str
    work: str
    workload: str
    side: str
    process: str  # the tasks of a part that have the same one share a worker

    @classmethod
    def of(cls, part: str, case: Case, side: str) -> "Task":
        maker = side.partition(",")[0]
        process = f"{maker} {case.group}".strip() if maker in _SLOW_TO_COMPILE else side
        return cls(part, case.work, case.workload, side, process)

    def __str__(self) -> str:
        return f"{self.work} | {self.workload} | {self.side}"


class Worker:
    """A process that says when it is ready, and measures its tasks when it is told to."""

    def __init__(self, tasks: list[Task], warms_up: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self.tasks = tasks
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, tasks, warms_up))
        self.process.start()
        theirs.close()

    def is_ready(self, timeout: float) -> bool:
        return self._receive(timeout) is not None

    def results(self, timeout: float) -> Iterator[tuple[Task, Json]]:
        alive = self.process.is_alive()
        if alive:
            self.pipe.send("measure")
        for task in self.tasks:
            result = self._receive(timeout) if alive else None
            alive = result is not None
            yield task, result or {"failed": "its process crashed or timed out"}
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def _receive(self, timeout: float) -> Json | None:
        """The next message. Without one the worker is stopped."""
        try:
            if self.pipe.poll(timeout):
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            pass
        self.stop()
        return None


def run(tasks: list[Task], jobs: int, timeout: float) -> Iterator[tuple[Task, Json]]:
    """Each task's result. While one is measured, every other worker is idle and holds no tensor."""
    shares: dict[tuple[str, str], list[Task]] = {}
    for task in tasks:
        shares.setdefault((task.part, task.process), []).append(task)
    warm = _warm_up(list(shares.values()), jobs, timeout) if jobs > 1 else {}

    # Those that did not warm up must compile in their turn, so they go last.
    for share in sorted(shares.values(), key=lambda share: share[0] not in warm):
        if (worker := warm.get(share[0])) is None:
            worker = Worker(share, warms_up=False)
            worker.is_ready(timeout)
        yield from worker.results(timeout)


def _warm_up(shares: list[list[Task]], jobs: int, timeout: float) -> dict[Task, Worker]:
    """The workers that got ready in time, by their first task. The rest are stopped."""
    start, waiting = time.monotonic(), list(shares)
    busy: list[Worker] = []
    warm = {}
    while (waiting or busy) and (left := start + timeout - time.monotonic()) > 0:
        while waiting and len(busy) < jobs:
            busy.append(Worker(waiting.pop(0), warms_up=True))
        spoke = multiprocessing.connection.wait([worker.pipe for worker in busy], left)
        for worker in [worker for worker in busy if worker.pipe in spoke]:
            busy.remove(worker)
            first = worker.tasks[0]
            if worker.is_ready(0):
                warm[first] = worker
            state = "ready" if first in warm else "crashed"
            elapsed = time.monotonic() - start
            print(f"{elapsed:4.0f} s: {first.part}, {first.process}: {state}", flush=True)
    for worker in busy:
        worker.stop()
    return warm


def _serve(pipe: multiprocessing.connection.Connection, tasks: list[Task], warms_up: bool) -> None:
    _configure(tasks[0])
    cases = {(case.work, case.workload): case for case in PARTS[tasks[0].part].cases()}
    chosen = [(cases[task.work, task.workload], task.side) for task in tasks]
    for case, side in chosen:
        if warms_up and case.warms_up:
            _rehearse(case.sides[side])
    gc.freeze()  # or each collection would walk all that the compilers have left
    pipe.send({})
    pipe.recv()
    for case, side in chosen:
        pipe.send(_attempt(case.sides[side]) | {"versions": _imported_versions()})
        _release_memory()


def _configure(task: Task) -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 64  # each workload's graph is kept from the warm-up
    torch._functorch.config.donated_buffer = False  # each backward runs many times
    if ON_GPU and task.side.startswith(OURS):
        # A backward runs on its forward's stream, and the default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())


def _rehearse(side: Callable[[], Measurement]) -> None:
    """Compiles what `side` runs. A failure is left for the measurement to report."""
    for _ in range(_MEMORY_RETRIES):
        with measure.warming_up():
            failure = _attempt(side).get("failed", "")
        _release_memory()
        if "out of memory" not in failure:
            return
        time.sleep(_MEMORY_WAIT_S)  # the other workers are using the card too


def _attempt(side: Callable[[], Measurement]) -> Json:
    torch.manual_seed(0)
    try:
        return dataclasses.asdict(side())
    except Exception as error:
        if not measure.is_warming_up():
            traceback.print_exc(limit=-4)
        return {"failed": measure.describe(error)}


def _release_memory() -> None:
    """After an error that has broken the CUDA context this raises, which ends the worker."""
    gc.collect()
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _imported_versions() -> dict[str, str]:
    return {
        package: version
        for package, module in _MODULES.items()
        if (version := getattr(sys.modules.get(module), "__version__", None))
    }
