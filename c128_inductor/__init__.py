"""DeepSeek-V4's compressed attention as PyTorch ops: differentiable, ragged and compilable."""

import importlib
from types import ModuleType

from c128_inductor import (
    _entry_point,  # noqa: F401 (they register on import)
    _old_names,  # noqa: F401
    nn,
)
from c128_inductor._batch.batch import Batch, mark_ragged
from c128_inductor._cache.model import Cache
from c128_inductor._explain import explain
from c128_inductor._functional.attention import compressed_attention
from c128_inductor._functional.chunks import (
    prepare_chunk_indices,
    prepare_chunk_offsets,
    prepare_lens,
)
from c128_inductor._functional.compress import compress
from c128_inductor._functional.indexer import index_blocks, index_topk, indexer_loss
from c128_inductor._functional.jagged import jagged_attention
from c128_inductor._functional.paged import (
    compress_decode,
    compress_prefill,
    plan_decode,
    plan_prefill,
)
from c128_inductor._functional.positions import (
    apply_rope,
    entry_offsets,
    entry_positions,
    positions,
)
from c128_inductor._functional.quantize import fake_quantize
from c128_inductor._functional.reduce import sequence_reduce
from c128_inductor._functional.sdpa import route_sdpa
from c128_inductor._functional.sparse import sparse_attention
from c128_inductor._functional.tensor_cache import tensor_cache
from c128_inductor._ops.decompositions import decompositions
from c128_inductor._ops.registry import trace_hooks as _trace_hooks
from c128_inductor._package import package
from c128_inductor.kernels.runtime.backends import use_backend

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Cache",
    "apply_rope",
    "compress",
    "compress_decode",
    "compress_prefill",
    "compressed_attention",
    "decompositions",
    "entry_offsets",
    "entry_positions",
    "explain",
    "fake_quantize",
    "index_blocks",
    "index_topk",
    "indexer_loss",
    "jagged_attention",
    "mark_ragged",
    "nn",
    "package",
    "plan_decode",
    "plan_prefill",
    "positions",
    "prepare_chunk_indices",
    "prepare_chunk_offsets",
    "prepare_lens",
    "route_sdpa",
    "sequence_reduce",
    "sparse_attention",
    "tensor_cache",
    "use_backend",
]


def _install_lowerings() -> None:
    """This imports Inductor, so it waits until an op is traced."""
    from c128_inductor import lowerings

    lowerings.install()


_trace_hooks.append(_install_lowerings)


def __getattr__(name: str) -> ModuleType:
    """These load transformers, DTensor and more of PyTorch, so they are imported on first use."""
    if name in ("distributed", "hf", "interop"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
