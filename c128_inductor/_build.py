"""Fills the cache with the libraries that a model needs, on a machine that may have no GPU.

It finds them by running small layers of the model's head sizes on the CPU, and asking each op's
fast backend what it would compile for the same inputs.
"""

import json
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

import c128_inductor as c128
from c128_inductor._config import HEAVY, SLIDING, SPARSE, AttentionConfig
from c128_inductor._ops.registry import Arguments, KernelOp, listeners
from c128_inductor.kernels.attention.jagged.tiling import CONFIGS
from c128_inductor.kernels.common.pages import FP8
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.backends import COMPILED
from c128_inductor.kernels.runtime.library import HOPPER, Library

Work = Callable[[], None]

_OFFSETS = torch.tensor([0, 3, 8])


def default_work() -> list[Work]:
    """DeepSeek-V4-Flash's layers, and ordinary attention at the usual head sizes, in bf16."""
    configs = [AttentionConfig(layer_type=kind) for kind in (HEAVY, SPARSE, SLIDING)]
    layers = [partial(_run_layer, config, torch.bfloat16) for config in configs]
    return [*layers, *(partial(_attend, widths, torch.bfloat16) for widths in CONFIGS)]


def work_of(file: Path) -> list[Work]:
    """That of a transformers model. A file that cannot be used raises ValueError."""
    config = _read(file)
    text = config.get_text_config()
    dtype = torch.float16 if torch.float16 in (config.dtype, text.dtype) else torch.bfloat16
    if text.model_type == "deepseek_v4":
        configs = [AttentionConfig._from_hf(text, kind) for kind in set(text.layer_types)]
        return [partial(_run_layer, x, dtype) for x in configs]
    if hasattr(text, "kv_lora_rank") and hasattr(text, "index_topk"):
        return [partial(_attend_to_latents, text, dtype)]
    softcap = getattr(text, "attn_logit_softcapping", None)
    return [partial(_attend, _head_sizes(text), dtype, softcap=softcap)]


def libraries_of(work: list[Work], arch: str) -> list[Library]:
    found: dict[Library, None] = {nvcc.probe(arch): None}

    def note(op: KernelOp, arguments: Arguments) -> None:
        kernel, inputs = op.kernel, arguments.inputs
        for backend in set(kernel.backends) & set(COMPILED):
            fits = arch == HOPPER or not kernel.needs_hopper(backend)
            if fits and kernel.module(backend).declines(inputs) is None:
                found.update(dict.fromkeys(kernel.libraries(backend, inputs)))

    listeners.append(note)
    try:
        for run in work:
            run()
    finally:
        listeners.remove(note)
    return list(found)


def build(libraries: list[Library], arch: str, jobs: int) -> Iterator[Path]:
    """Each library's file, as soon as it is there. TileLang compiles in Python, hence processes."""
    files = {library: library.find(arch) for library in libraries}
    yield from filter(None, files.values())
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        pending = [pool.submit(x.build, arch) for x, file in files.items() if file is None]
        try:
            yield from (future.result() for future in as_completed(pending))
        finally:
            pool.shutdown(cancel_futures=True)


def _read(file: Path) -> Any:
    try:
        import transformers

        fields = json.loads((file / "config.json" if file.is_dir() else file).read_bytes())
        if not isinstance(fields, dict) or "model_type" not in fields:
            raise ValueError('it has no "model_type", so it is not a transformers config')
        if fields["model_type"] not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers does not know the model_type {fields['model_type']!r}")
        return transformers.AutoConfig.for_model(**fields)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    except Exception as error:  # transformers' validators raise classes of their own
        raise ValueError(str(error)) from error


def _head_sizes(config: Any) -> tuple[int, int]:
    """Of the keys and of the values."""
    if hasattr(config, "qk_nope_head_dim"):
        return config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
    if not hasattr(config, "num_attention_heads"):
        raise ValueError(f"a model of the type {config.model_type!r} has no num_attention_heads")
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if size < 1:
        raise ValueError(f"the head size must be at least 1, got {size}")
    return size, size


def _attend(widths: tuple[int, int], dtype: torch.dtype, softcap: float | None = None) -> None:
    k, v = (torch.zeros(8, 1, width, dtype=dtype) for width in widths)
    c128.jagged_attention(k, k, v, offsets=_OFFSETS, kv_offsets=_OFFSETS.clone(), softcap=softcap)


def _attend_to_latents(config: Any, dtype: torch.dtype) -> None:
    """The ops of a patched DeepSeek-V3.2 or GLM-5."""
    width = config.kv_lora_rank + config.qk_rope_head_dim
    q = torch.zeros(8, config.num_attention_heads, width, dtype=dtype)
    index_q = q.new_zeros(8, config.index_n_heads, config.index_head_dim)
    scored, kv = (index_q, index_q[:, 0], index_q[..., 0]), q[:, 0]
    indices = c128.index_topk(*scored, config.index_topk, ratio=1, offsets=_OFFSETS)
    _, lse = c128.sparse_attention(
        q, kv, indices, offsets=_OFFSETS, value_dim=config.kv_lora_rank, return_lse=True
    )
    c128.indexer_loss(*scored, indices, q, kv, lse, ratio=1, offsets=_OFFSETS)


def _run_layer(config: AttentionConfig, dtype: torch.dtype) -> None:
    """Trains and generates. No kernel depends on the sizes of the projections."""
    config = replace(config, hidden_size=8, q_lora_rank=8, o_lora_rank=8)
    layer = c128.nn.CompressedAttention(config).to(dtype)
    x = torch.zeros(8, config.hidden_size, dtype=dtype)
    for bias_dtype in dtype, torch.float32:  # as transformers loads it, and under autocast
        for name, parameter in layer.named_parameters():
            if name.endswith("position_bias"):
                parameter.data = parameter.data.to(bias_dtype)
        layer(x, _OFFSETS, return_indexer_loss=config._is_sparse)
        for pages, index_pages in product(_page_dtypes(layer), (None, FP8)):
            cache = c128.Cache(layer, 1, 1, dtype=pages, index_dtype=index_pages)
            layer(x[:1], cache.extend([0], [1]), cache=cache)


def _page_dtypes(layer: torch.nn.Module) -> list[torch.dtype | None]:
    try:
        c128.Cache(layer, 1, 1, dtype=FP8)
    except ValueError:  # its heads do not fit the format
        return [None]
    return [None, FP8]
