"""With no command, says which backend serves each op and why, and checks a small batch."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

from c128_inductor import _build
from c128_inductor._self_check import check
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import HOPPER, CompileError, cache_folder


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m c128_inductor", description=__doc__)
    summary = "compile a model's kernels into the cache, which takes no GPU"
    build = parser.add_subparsers(dest="command").add_parser("build", help=summary)
    build.add_argument(
        "config",
        nargs="?",
        type=Path,
        help="a transformers config.json, or its folder; by default DeepSeek-V4-Flash and the "
        "usual head sizes of ordinary attention",
    )
    build.add_argument("--arch", default=HOPPER, type=_arch, help="the GPU's; by default Hopper")
    build.add_argument("--jobs", default=os.cpu_count(), type=int, help="compilers at a time")
    options = parser.parse_args()
    if options.command is None:
        return not check()
    if options.jobs < 1:
        build.error(f"--jobs must be at least 1, got {options.jobs}")
    if reason := nvcc.why_unsupported():
        build.error(reason)
    try:
        work = _build.work_of(options.config) if options.config else _build.default_work()
        libraries = _build.libraries_of(work, options.arch)
    except (TypeError, ValueError) as error:
        build.error(f"cannot use {options.config}: {error}")

    start = time.monotonic()
    print(f"Building {len(libraries)} libraries for sm_{options.arch}", flush=True)
    try:
        for done, file in enumerate(_build.build(libraries, options.arch, options.jobs), 1):
            seconds = time.monotonic() - start
            print(f"[{done}/{len(libraries)}] {seconds:3.0f} s  {file.name}", flush=True)
            if file.parent != cache_folder():
                build.exit(1, f"{cache_folder()} cannot be written. Set C128_CACHE_DIR\n")
    except CompileError as error:
        build.exit(1, f"{error}\n")
    print(f"They are in {cache_folder()}")
    return 0


def _arch(text: str) -> str:
    """Such as 90a, sm_80 or 8.6."""
    if not (found := re.fullmatch(r"(?:sm_?)?(\d+)\.?(\d)a?", text.lower())):
        raise argparse.ArgumentTypeError(f"it must be like 90a or 80, got {text!r}")
    number = "".join(found.groups())
    return HOPPER if number == "90" else number


if __name__ == "__main__":
    sys.exit(main())
