"""Attention with a cache: a decode step, a continued prompt, and a sequence's memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import c128_inductor as c128
from benchmarks import attention, peers
from benchmarks.compress import LAYERS
from benchmarks.layer import flash_layer
from benchmarks.measure import Case, Measurement, checked, compiled, floor_us
from benchmarks.workloads import (
    CHANNELS,
    ON_GPU,
    RATIO,
    WINDOW,
    lengths_of,
    query_key_pairs,
    random,
)
from c128_inductor.kernels.common import pages

SHAPES = {"1x128k": (1, 2**17), "64x8k": (64, 2**13), "64x128k": (64, 2**17)}
SHAPES |= {"256x32k": (256, 2**15), "16x1M": (16, 2**20)}

_HEADS = 64
_CHANNELS = max(CHANNELS, 128)  # the least that the FP8 format takes
_NEW = 4096 if ON_GPU else 32


def cases() -> Iterator[Case]:
    for name, (batch, context) in SHAPES.items():
        shape = (batch, context) if ON_GPU else (min(batch, 2), 3 * RATIO)
        keys = shape[0] * (WINDOW + shape[1] // RATIO)
        floor = floor_us(keys * sum(pages.row_bytes(_CHANNELS)), 4 * keys * _HEADS * _CHANNELS)
        ours, peer = (partial(_decode, *shape, side) for side in (_ours, _flashmla))
        yield Case(
            "decode attention, FP8", name, ours, "FlashMLA", peer, ("sgl_kernel",), floor, 0.8
        )

    work = "continued prompt"
    yield Case(work, "128k+4k", _continued, "ours, stateless", _stateless, min_ratio=0.75)
    yield Case("layer, decode step; its cache", "1x1M", _layer_step, max_gib=12 / 1024)


def _filled_cache(
    layers: int, lengths: list[int], dtype: torch.dtype
) -> tuple[nn.ModuleList, c128.Cache]:
    """Sequences of these lengths and random keys, with room for a prompt more."""
    model = nn.ModuleList(nn.ParameterList([random(1)]) for _ in range(layers))
    for layer in model:
        layer.cache_config = c128.nn.AttentionConfig(head_dim=_CHANNELS)
    cache = c128.Cache(model, len(lengths), sum(lengths) + _NEW, dtype=dtype)
    cache.extend(range(len(lengths)), lengths)
    for pool in (pool for layer in model for pool in (cache[layer].window, cache[layer].entries)):
        rows = torch.arange(len(pool) * pages.PAGE_ROWS, device=pool.device)
        pages.write(pool, rows, random(len(rows), _CHANNELS))
    return model, cache


Side = Callable[[list[dict[str, Any]]], Callable[[], list[Tensor]]]


def _decode(batch: int, context: int, side: Side) -> Measurement:
    """The op alone, as the peer stores no keys. Only ours has the norm and RoPE."""
    model, cache = _filled_cache(LAYERS, [context - 1] * batch, pages.FP8)
    step = cache.extend(range(batch), [1] * batch)
    angles = random(batch, 32, dtype=torch.float32)
    rope = {"cos": angles.cos(), "sin": angles.sin(), "q_norm_eps": 1e-6}
    common = {
        "q": random(batch, _HEADS, _CHANNELS),
        "sink": random(_HEADS, dtype=torch.float32),
        **vars(step._ratio_plan(RATIO).whole),
        **(rope if side is _ours else dict.fromkeys(rope)),
        **{"ratio": RATIO, "window": WINDOW, "scale": _CHANNELS**-0.5, "indices": None},
    }
    calls = [
        common | {"window_pool": part.window, "entry_pool": part.entries, "ring": part._ring}
        for part in map(cache.__getitem__, model)
    ]
    reference = torch.ops.c128.decode(**calls[0], backend="torch")[0]
    return checked(side(calls), [reference], calls=LAYERS)


def _ours(calls: list[dict[str, Any]]) -> Callable[[], list[Tensor]]:
    return compiled(lambda: [torch.ops.c128.decode(**call)[0] for call in calls])


def _flashmla(calls: list[dict[str, Any]]) -> Callable[[], list[Tensor]]:
    first = calls[0]
    _, _, position, key_row, entry_row = first["table"][: len(first["q"]), :, None].unbind(1)
    back = torch.arange(WINDOW, device=position.device)
    entries = torch.arange((int(position[0]) + 1) // RATIO, device=position.device)
    rows = (
        key_row + (position - back) % first["ring"],
        pages.rows_of(first["pages"])[entry_row + entries],
    )
    attend = peers.flashmla_decode(first["q"], first["sink"], *rows)
    return lambda: [attend(call["window_pool"], call["entry_pool"]) for call in calls]


def _continued() -> Measurement:
    (layer,), cache = _filled_cache(1, lengths_of("128k"), torch.bfloat16)
    batch, angles = cache.extend([0], [_NEW]), random(_NEW, 32, dtype=torch.float32)
    inputs = random(_NEW, _HEADS, _CHANNELS), random(_NEW, _CHANNELS)
    entries = random(len(c128.entry_positions(batch, RATIO)), _CHANNELS)
    options = {"ratio": RATIO, "q_norm_eps": 1e-6, "rope": (angles.cos(), angles.sin())}
    options |= {"offsets": batch, "cache": cache[layer], "sink": random(_HEADS).float()}

    window, attend = cache[layer].window.clone(), compiled(c128.compressed_attention)
    with c128.use_backend("torch"):
        reference = c128.compressed_attention(*inputs, entries, **options)
    cache[layer].window.copy_(window)  # a call overwrites the keys that it began with
    return checked(lambda: [attend(*inputs, entries, **options)], [reference])


def _stateless() -> Measurement:
    """The time at `64k`, scaled to as many query-key pairs."""
    (context,), whole = lengths_of("128k"), attention.ours(attention.Problem("64k"), False)
    pairs = query_key_pairs([context + _NEW]) - query_key_pairs([context])
    return replace(whole, us=whole.us * pairs / query_key_pairs(lengths_of("64k")))


@torch.no_grad()
def _layer_step() -> Measurement:
    layer, context = flash_layer(), 2**20 if ON_GPU else 3 * RATIO
    cache = c128.Cache(layer, max_sequences=1, max_tokens=context)
    cache.extend([0], [context - 1])
    for buffer in cache.buffers():
        buffer.normal_()
    inputs = random(1, layer.config.hidden_size), cache.extend([0], [1], pad_to=1)
    with c128.use_backend("torch"):
        reference = layer(*inputs, cache=cache)
    step = compiled(layer)
    measured = checked(lambda: [step(*inputs, cache=cache)], [reference])
    return replace(measured, peak_gib=sum(x.nbytes for x in cache.buffers()) / 2**30)
