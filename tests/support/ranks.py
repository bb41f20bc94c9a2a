"""Runs a function on every rank of a group of real processes, which talk over loopback."""

import datetime
import multiprocessing.connection
import os
import traceback

import torch
import torch.distributed as dist

SECONDS = 900


class Ranks:
    """The processes start at the first call, and again after one that failed."""

    def __init__(self, count, folder):
        self.count, self.folder, self.workers, self.starts = count, folder, [], 0

    def run(self, function, *arguments):
        if not self.workers:
            self._start()
        for _, pipe in self.workers:
            pipe.send((function, arguments))
        waiting = [pipe for _, pipe in self.workers]
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS)
            if failure := ready[0].recv() if ready else "the ranks hang":
                self.stop()
                raise AssertionError(failure)
            waiting.remove(ready[0])

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []

    def _start(self):
        context, self.starts = multiprocessing.get_context("spawn"), self.starts + 1
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            arguments = rank, self.count, self.folder / f"store{self.starts}", theirs
            process = context.Process(target=_serve, args=arguments)
            process.start()
            self.workers.append((process, ours))


def _serve(rank, count, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_COMPILE_THREADS="1")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, rank)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            function(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")
