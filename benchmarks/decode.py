"""Attention with a cache: a decode step and a continued prompt."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import c128_inductor as c128
from benchmarks import peers
from benchmarks.compress import LAYERS
from benchmarks.measure import (
    Case,
    Cost,
    Measurement,
    checked,
    compiled,
    on_torch_backend,
    replayed_us,
)
from benchmarks.workloads import (
    CHANNELS,
    ON_GPU,
    RATIO,
    WINDOW,
    lengths_of,
    offsets_of,
    query_key_pairs,
    random,
    repeatable_batch,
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
        cost = Cost(keys * sum(pages.row_bytes(_CHANNELS)), 4 * keys * _HEADS * _CHANNELS)
        ours, peer = (partial(_decode, *shape, side) for side in (_ours, _flashmla))
        yield Case("decode attention, FP8", name, ours, {"FlashMLA": peer}, [cost])


def cache_cases() -> Iterator[Case]:
    (context,) = lengths_of("128k")
    pairs = query_key_pairs([context + _NEW]) - query_key_pairs([context])
    width = _HEADS * _CHANNELS
    cost = Cost(2 * _NEW * width * torch.bfloat16.itemsize, 4 * width * pairs)
    sides = _continued, {"SGLang + FlashMLA": _flashmla_continued}
    yield Case("continued prompt", "128k+4k", *sides, [cost])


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
    """The kernels that read the pages. Neither side stores a key, normalises or rotates."""
    model, cache = _filled_cache(LAYERS, [context - 1] * batch, pages.FP8)
    step = cache.extend(range(batch), [1] * batch)
    common = {
        "q": random(batch, _HEADS, _CHANNELS),
        "sink": random(_HEADS, dtype=torch.float32),
        **vars(step._ratio_plan(RATIO).whole),
        **dict.fromkeys(["cos", "sin", "q_norm_eps"]),
        **{"ratio": RATIO, "window": WINDOW, "scale": _CHANNELS**-0.5, "indices": None},
    }
    calls = [
        common | {"window_pool": part.window, "entry_pool": part.entries, "ring": part._ring}
        for part in map(cache.__getitem__, model)
    ]
    reference = partial(torch.ops.c128.decode, **calls[0], backend="torch")
    return checked(side(calls), lambda: reference()[:1], replayed_us, LAYERS)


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
    batch = repeatable_batch(cache, [0], [_NEW])
    inputs = _prompt(_NEW, len(c128.entry_positions(batch, RATIO)))
    inputs |= {"offsets": batch, "cache": cache[layer]}
    window, attend = cache[layer].window.clone(), compiled(c128.compressed_attention)

    def reference() -> list[Tensor]:
        cache[layer].window.copy_(window)  # a call overwrites the keys that it began with
        return [on_torch_backend(c128.compressed_attention, **inputs)]

    return checked(lambda: [attend(**inputs)], reference)


def _flashmla_continued() -> Measurement:
    """The same new tokens, with the old keys and entries already in one array."""
    rows = lengths_of("128k")[0] + _NEW
    whole: dict[str, Any] = _prompt(rows, rows // RATIO + 2) | {"offsets": offsets_of([rows])}
    q, cos, sin, indices, counts = (
        x[-_NEW:].clone() for x in (whole["q"], *whole["rope"], *peers.key_lists([rows]))
    )
    keys = torch.cat([whole["kv"], whole["entries"]])
    bare = peers.flashmla(keys, indices, counts, whole["sink"])
    attend = peers.within_sglang_norm_and_rope(bare, whole["q_norm_eps"], cos, sin)
    return checked(lambda: [attend(q)], lambda: [c128.compressed_attention(**whole)[-_NEW:]])


def _prompt(rows: int, entries: int) -> dict[str, Any]:
    angles = random(rows, 32, dtype=torch.float32)
    return {
        "q": random(rows, _HEADS, _CHANNELS),
        "kv": random(rows, _CHANNELS),
        "entries": random(entries, _CHANNELS),
        "sink": random(_HEADS, dtype=torch.float32),
        "rope": (angles.cos(), angles.sin()),
        "ratio": RATIO,
        "q_norm_eps": 1e-6,
    }
