"""What Inductor needs to know about the ops. Importing this module imports Inductor."""

import functools
import hashlib
from pathlib import Path

from torch._dynamo import symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._inductor import config

from c128_inductor._ops import registry
from c128_inductor.kernels.runtime import backends
from c128_inductor.lowerings import launch, loops
from c128_inductor.lowerings.passes import grouped_gradient, pooling


def install() -> None:
    """Register the lowerings, and key this thread's compile caches by all that decides them.

    The caches hash a graph, which names an op but not the code behind it. They also hash
    Inductor's config, whose `unsafe_marked_cacheable_functions` is meant for such keys. Ours goes
    under `pooling.pool`, the one function of ours that a graph may hold, so that those graphs can
    be cached too.
    """
    _register()
    _guard_the_forced_backend()
    state = f"{_fingerprint()} {backends.forced_backend} {sorted(backends.faults_met)}"
    key = {f"{pooling.__name__}.{pooling.pool.__name__}": state}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | key


def _guard_the_forced_backend() -> None:
    """Dynamo guards on the globals that it sees read, and it does not look inside an op."""
    if tracer := getattr(symbolic_convert.tls, "current_tx", None):
        forced = AttrSource(tracer.import_source(backends.__name__), "forced_backend")
        install_guard(forced.make_guard(GuardBuilder.CONSTANT_MATCH))


@functools.cache
def _register() -> None:
    for op in registry.KERNEL_OPS:
        launch.register(op)
    launch.register_read_size()
    grouped_gradient.register()
    loops.register()


@functools.cache
def _fingerprint() -> str:
    """A hash of the Python sources. CUDA sources are left out, since a compiled graph reads them
    only when it runs."""
    package = Path(registry.__file__).parents[1]
    folders = (package, package / "kernels", package / "lowerings")  # rglob skips links
    digest = hashlib.sha256()
    for source in sorted({file for folder in folders for file in folder.rglob("*.py")}):
        digest.update(source.read_bytes())
    return digest.hexdigest()
