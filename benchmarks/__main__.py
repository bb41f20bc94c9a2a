"""Times the ops and the layer beside each peer that is installed, and checks their results."""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import peers, report, workers
from benchmarks.measure import OURS, Case, ceilings
from benchmarks.parts import PARTS
from benchmarks.report import Json
from benchmarks.workloads import ON_GPU
from c128_inductor.kernels.runtime import toolkit

PACKAGES = (
    "torch", "triton", "tilelang", "apache-tvm-ffi", "transformers", "sglang", "sglang-kernel",
    "nvidia-cudnn-frontend", "flash-attn-4", "nvidia-cutlass-dsl",
)  # fmt: skip


def main() -> int:
    options, start = _parse_arguments(), time.monotonic()
    if not ON_GPU:
        print("There is no GPU, so the sizes are tiny and the times mean nothing.")
    run = _describe_machine(options.commit)
    rows, tasks = _plan(options, run["ceilings"])
    run["rows"] = list(rows.values())
    options.out.parent.mkdir(parents=True, exist_ok=True)

    for task, result in workers.run(tasks, options.jobs, options.timeout):
        run["versions"] |= result.pop("versions", {})
        row = rows[task.work, task.workload]
        if task.side == OURS:
            row["ours"] = result
        else:
            row["peers"][task.side] = result
        draft = options.out.with_suffix(".tmp")  # a run that is cut off leaves a whole file
        draft.write_text(json.dumps({"runs": [run]}, indent=1))
        draft.replace(options.out)
        print(f"{time.monotonic() - start:4.0f} s: {task}: {report.outcome(result)}", flush=True)

    print(report.describe_run(run))
    for row in rows.values():
        print(*filter(None, report.cells(row)), sep=" | ")
    if options.publish:
        report.publish([options.out])
    return not all(report.is_sound(row["ours"]) for row in rows.values())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--match", default="", help='a regex that "<work> <workload>" must contain')
    parser.add_argument("--ours-only", action="store_true", help="skip other packages' kernels")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile side by side")
    parser.add_argument(
        "--timeout", type=float, default=600, help="seconds for that, and for each measurement"
    )
    parser.add_argument("--out", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    parser.add_argument("--publish", action="store_true", help="replace the published results")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}, not {', '.join(unknown)}")
    if options.publish and not ON_GPU:
        parser.error("--publish needs a GPU")
    if options.publish and (options.parts or options.match or options.ours_only):
        parser.error("--publish needs a whole run; benchmarks.report merges partial ones")
    return options


def _describe_machine(commit: str | None) -> Json:
    versions = {"nvcc": toolkit.dotted(toolkit.version())}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    rates = ceilings()
    torch.cuda.empty_cache()
    return {
        "card": torch.cuda.get_device_name() if ON_GPU else "CPU",
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": commit or _git_commit(),
        "versions": versions,
        "ceilings": rates,
    }


def _git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(command, cwd=report.ROOT, text=True).strip()
    return "unknown"


def _plan(
    options: argparse.Namespace, rates: dict[str, float]
) -> tuple[dict[tuple[str, str], Json], list[workers.Task]]:
    """The empty rows, by work and workload, and the measurements that will fill them."""
    rows, tasks = {}, []
    for part in options.parts or PARTS:
        for case in PARTS[part].cases():
            if not re.search(options.match, f"{case.work} {case.workload}"):
                continue
            skipped = {
                name: {"skipped": reason}
                for name in case.peers
                if (reason := _why_skipped(name, options.ours_only))
            }
            rows[case.work, case.workload] = _empty_row(part, case, rates) | {"peers": skipped}
            sides = [side for side in case.sides if side not in skipped]
            tasks += [workers.Task.of(part, case, side) for side in sides]
    return rows, tasks


def _why_skipped(peer: str, ours_only: bool) -> str | None:
    if ours_only and not peer.startswith(OURS):
        return "--ours-only"
    return peers.why_missing(peer)


def _empty_row(part: str, case: Case, rates: dict[str, float]) -> Json:
    return {
        "section": case.section or PARTS[part].section,
        "work": case.work,
        "workload": case.workload,
        "floor_us": sum(cost.floor_us(rates) for cost in case.costs) or None,
        "ours": None,
    }


if __name__ == "__main__":
    sys.exit(main())
