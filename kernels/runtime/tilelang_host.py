"""Loads TileLang on first use, which takes seconds and can fail on a mismatched library."""

import functools
import importlib

from c128_inductor.kernels.runtime import nvcc

# Why the import failed, if it was tried and did. Reading this never imports TileLang.
import_failure: str | None = None


@functools.cache
def why_unavailable() -> str | None:
    """Why TileLang kernels cannot be built on this machine, or None if they can."""
    global import_failure
    if reason := nvcc.why_unavailable():
        return reason
    try:
        importlib.import_module("tilelang")
    except Exception as error:  # its native libraries raise all kinds
        import_failure = f"TileLang failed to import: {type(error).__name__}: {error}"
    return import_failure
