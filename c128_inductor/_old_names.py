"""Keeps the pickles of earlier releases loading, by answering to the names that they hold.

A pickle names each class and function by its module, and each attribute by its name. Add a line
here when one of those moves or is renamed.
"""

import functools
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

_PACKAGE = "c128_inductor"

# From the old name to the current one, both within the package.
_MOVED = {
    "_batch.Batch": "_batch.batch.Batch",
    "_batch.mark_ragged": "mark_ragged",
    "_cache.books.Books": "_cache.allocator.PageAllocator",
    "_cache.books.Held": "_cache.allocator.SequenceState",
    "_cache.books.Pool": "_cache.allocator.PagePool",
    "_cache.step.Mixed": "_cache.plan.MixedRows",
    "_cache.step.Part": "_cache.plan.PagedSequences",
    "_cache.step.Rings": "_cache.plan.RingSizes",
    "_cache.step.Step": "_cache.plan.Step",
    "_cache.step.Stream": "_cache.plan.RatioPlan",
    "_chunks.prepare_chunk_indices": "prepare_chunk_indices",
    "_chunks.prepare_chunk_offsets": "prepare_chunk_offsets",
    "_chunks.prepare_lens": "prepare_lens",
    "_decompositions.decompositions": "decompositions",
    "_functions.compress": "compress",
    "_functions.compressed_attention": "compressed_attention",
    "_indexer.index_topk": "index_topk",
    "_indexer.indexer_loss": "indexer_loss",
    "_jagged.jagged_attention": "jagged_attention",
    "_paged.compress_decode": "compress_decode",
    "_paged.compress_prefill": "compress_prefill",
    "_paged.plan_decode": "plan_decode",
    "_paged.plan_prefill": "plan_prefill",
    "_positions.apply_rope": "apply_rope",
    "_positions.entry_offsets": "entry_offsets",
    "_positions.entry_positions": "entry_positions",
    "_positions.positions": "positions",
    "_report.Call": "_explain.Call",
    "_report.Report": "_explain.Report",
    "_report.explain": "explain",
    "_sdpa._routed": "_functional.sdpa._routed",
    "_sdpa.route_sdpa": "route_sdpa",
    "_slice.Slice": "distributed.Slice",
    "_tensor_cache.tensor_cache": "tensor_cache",
    "hf._generation.Skipped": "hf._cache_layers.UnfilledCacheLayer",
    "hf._generation.Stored": "hf._cache.PagedCacheLayer",
    "hf._patch._forward": "hf._forward.body_forward",
    "hf._patch._plan_ahead": "hf._forward.plan_ahead",
    "hf._patch._prepare_inputs": "hf._forward.prepare_inputs",
    "kernels.backends.use_backend": "use_backend",
}

# For each class, by its current name: from an attribute's old name to the current one.
_RENAMED_ATTRIBUTES = {
    "Cache": {"_books": "_allocator", "_numbers": "_layer_numbers"},
    "PageAllocator": {"held": "sequences"},
    "SequenceState": {"floor": "min_length"},
}

_CURRENT_NAMES = {f"{_PACKAGE}.{old}": f"{_PACKAGE}.{new}" for old, new in _MOVED.items()}
_OLD_MODULES = {name.rpartition(".")[0] for name in _CURRENT_NAMES}


def find_moved(module: str, name: str) -> Any:
    """The `__getattr__` of a module that used to define `name`."""
    if (current := _CURRENT_NAMES.get(f"{module}.{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(current)


def rename_attributes(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """A pickled object's attributes under their current names, for `__setstate__`."""
    renamed = _RENAMED_ATTRIBUTES[kind.__name__]
    return {renamed.get(name, name): value for name, value in state.items()}


def add_safe_global(kind: type) -> None:
    """Let `torch.load(weights_only=True)` build `kind`, under its current and its old names."""
    current = f"{kind.__module__}.{kind.__qualname__}"
    old_names = [(kind, old) for old, new in _CURRENT_NAMES.items() if new == current]
    torch.serialization.add_safe_globals([kind, *old_names])


class _OldModuleImporter:
    """Imports a module that no longer exists as an empty one, which looks names up on demand."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks Python for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(find_moved, module.__name__)


# It goes last, so that a module that still exists is found first.
sys.meta_path.append(_OldModuleImporter())
