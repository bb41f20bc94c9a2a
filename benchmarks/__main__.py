"""Times the ops and the layer beside each peer that is installed, and checks their results."""

import argparse
import contextlib
import dataclasses
import datetime
import gc
import importlib.metadata
import importlib.util
import json
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config

from benchmarks import (
    attention,
    compress,
    decode,
    jagged,
    layer,
    paged,
    peers,
    portable,
    report,
    sparse,
    startup,
)
from benchmarks.measure import Case, Measurement, ceilings
from benchmarks.workloads import CHANNELS, ON_GPU, RATIO
from c128_inductor.kernels.attention.compressed import cuda as attention_kernel
from c128_inductor.kernels.attention.shared import cuda as hopper
from c128_inductor.kernels.compressor.compress import cuda as compress_kernel
from c128_inductor.kernels.planning.plan import cuda as plan_kernel
from c128_inductor.kernels.runtime import nvcc

PARTS = {
    "startup": startup,
    "compress": compress,
    "attention": attention,
    "layer": layer,
    "paged": paged,
    "decode": decode,
    "sparse": sparse,
    "jagged": jagged,
    "portable": portable,
}
PACKAGES = (
    "torch", "triton", "apache-tvm-ffi", "transformers", "sglang", "sglang-kernel",
    "nvidia-cudnn-frontend",
)  # fmt: skip


def main() -> int:
    options = _parse_arguments()
    if ON_GPU:
        # A backward runs on its forward's stream, and the default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
        _build_in_background(with_peers=not options.ours_only)
    else:
        print("There is no GPU, so the sizes are tiny and the times mean nothing.")
    torch._functorch.config.donated_buffer = False  # each backward runs many times
    torch.manual_seed(0)

    run = _describe_machine(options.commit) | {"rows": []}
    print(report.describe_run(run), flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for case in _selected(options.parts or PARTS, options.match):
        start = time.perf_counter()
        run["rows"].append(row := _measure(case, options.ours_only))
        options.out.write_text(json.dumps({"runs": [run]}, indent=1))
        print(*filter(None, report.cells(row)), sep=" | ", end="")
        print(f" ({time.perf_counter() - start:.0f} s)", flush=True)

    if options.publish:
        report.publish([options.out])
    return any(report.is_broken(row[side]) for row in run["rows"] for side in ("ours", "peer"))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--match", default="", help='a regex that "<work> <workload>" must contain')
    parser.add_argument("--ours-only", action="store_true", help="skip other packages' kernels")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    parser.add_argument("--publish", action="store_true", help="update the docs from this run")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(unknown)}")
    if options.publish and not ON_GPU:
        parser.error("--publish needs a GPU")
    return options


def _build_in_background(with_peers: bool) -> None:
    """A row that needs a library waits for its lock, and reports its failure."""
    pool = ThreadPoolExecutor()
    pool.submit(nvcc.build, plan_kernel.SOURCE)
    pool.submit(nvcc.build, attention_kernel.SOURCE, **hopper.defines(torch.bfloat16, CHANNELS))
    for dtype in torch.bfloat16, torch.float32:
        defines = compress_kernel.defines(RATIO, False, CHANNELS, dtype, dtype, dtype)
        pool.submit(nvcc.build, compress_kernel.SOURCE, **defines)
    if with_peers:
        pool.submit(peers.sglang_library)
    pool.shutdown(wait=False)


def _describe_machine(commit: str | None) -> dict[str, Any]:
    versions = {"nvcc": ".".join(map(str, nvcc.nvcc_version()))}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "card": torch.cuda.get_device_name() if ON_GPU else "CPU",
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": commit or _git_commit(),
        "versions": versions,
        "ceilings": ceilings(),
    }


def _git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=report.ROOT, text=True).strip()
    return "unknown"


def _selected(parts: list[str], pattern: str) -> Iterator[Case]:
    for part in parts:
        for case in PARTS[part].cases():
            if re.search(pattern, f"{case.work} {case.workload}"):
                yield case


def _measure(case: Case, ours_only: bool) -> dict[str, Any]:
    row = vars(case) | {"ours": _attempt(case.ours), "peer": None}
    missing = [name for name in row.pop("needs") if importlib.util.find_spec(name) is None]
    if missing:
        row["peer"] = {"skipped": f"{missing[0]} is not installed"}
    elif case.needs and ours_only:
        row["peer"] = {"skipped": "--ours-only"}
    elif case.peer:
        row["peer"] = _attempt(case.peer)
    return row


def _attempt(measure: Callable[[], Measurement]) -> dict[str, Any]:
    """One side of a row, from an empty GPU. Its failure does not stop the others."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        return dataclasses.asdict(measure())
    except Exception as error:
        traceback.print_exc(limit=-4)
        return {"failed": type(error).__name__}


if __name__ == "__main__":
    sys.exit(main())
