"""What Inductor needs to know about the ops. Importing this module imports Inductor."""

import functools
import hashlib
from pathlib import Path

from torch._inductor import config

import c128_inductor
from c128_inductor._kernel_op import KERNEL_OPS
from c128_inductor.kernels import backends, nvcc
from c128_inductor.lowerings import grouped_gradient, launch


def install() -> None:
    """Register the lowerings, and key this thread's compile caches by all that decides them.

    The caches hash a graph, which names an op but not the code behind it. They also hash
    Inductor's config, and this field of it is meant for such keys.
    """
    _register()
    key = {"c128_inductor": f"{_fingerprint()} {backends.forced_backend}"}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | key


@functools.cache
def _register() -> None:
    for op in KERNEL_OPS:
        launch.register(op)
    grouped_gradient.register()


@functools.cache
def _fingerprint() -> str:
    """Of the Python sources and the toolchain. A CUDA source is read when a graph runs."""
    package = Path(c128_inductor.__file__).parent
    folders = (package, package / "kernels", package / "lowerings")  # rglob skips links
    digest = hashlib.sha256(repr(nvcc.why_unavailable()).encode())
    for source in sorted({file for folder in folders for file in folder.rglob("*.py")}):
        digest.update(source.read_bytes())
    return digest.hexdigest()
