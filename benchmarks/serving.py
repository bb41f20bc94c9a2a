"""What decides how fast a model generates: the host's time, a layer's step, and `generate`."""

import inspect
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.layer import SIZES, flash_layer
from benchmarks.measure import (
    Case,
    Cost,
    Measurement,
    checked,
    compiled,
    host_us,
    measured,
    not_finite,
    on_torch_backend,
    relative_error,
    replayed_us,
)
from benchmarks.model import flash_model
from benchmarks.workloads import (
    CHANNELS,
    HEAVY,
    ON_GPU,
    RATIO,
    SPARSE,
    SPARSE_RATIO,
    offsets_of,
    random,
    repeatable_batch,
)
from c128_inductor.kernels.common import pages

_LENGTHS = [100, 156]  # of the batch whose host time is measured
_DECODES = 64
_CONTEXT = 2**17 if ON_GPU else 3 * RATIO
_PROMPT, _NEW_TOKENS = (1024, 29) if ON_GPU else (40, 5)

# A step's result passes through a dozen roundings to bf16.
_TOLERANCE = 3e-2


def host_cases() -> Iterator[Case]:
    peer = {"varlen_attn": _varlen} if ON_GPU else {}
    yield Case("host time, jagged_attention", "256 tokens", _jagged, peer, group="jagged")
    yield Case("host time, compressed_attention", "256 tokens", _compressed, peer)
    for work, in_place in ("host time, Cache.extend", False), ("host time, extend(out=)", True):
        yield Case(work, "64 decodes", partial(_extend, in_place), {"an eager add": _add})


def step_cases() -> Iterator[Case]:
    with torch.device("meta"):
        layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**SIZES)).bfloat16()
    weights = Cost(sum(x.nbytes for x in layer.parameters()))
    for batch in 1, _DECODES:
        step = partial(layer_step, HEAVY, batch, _CONTEXT)
        costs = [weights] if batch == 1 else []
        yield Case("layer, decode step", f"{batch}x128k", step, costs=costs, group=str(batch))
    step = partial(layer_step, SPARSE, _DECODES, _CONTEXT)
    sides = partial(step, pages.FP8), {"ours, bf16 pages and index keys": step}
    yield Case("sparse layer, decode step, FP8", "64x128k", *sides, group="sparse")
    step = partial(layer_step, HEAVY, 1, 8 * _CONTEXT, with_size=True)
    yield Case("layer, decode step; its cache", "1x1M", step, group="1M")


def generate_cases() -> Iterator[Case]:
    peer = {"transformers": partial(_generate, False)}
    yield Case("generate, a token", "1x1k", partial(_generate, True), peer)
    static = partial(_generate, True, cache_implementation="static")
    yield Case("generate, a token, static cache", "1x1k", static, peer, group="static")


def _heads() -> list[Tensor]:
    return [random(sum(_LENGTHS), 16, 128) for _ in range(3)]


def _batch() -> c128.Batch:
    return c128.Batch(offsets_of(_LENGTHS), sum(_LENGTHS))


def _on_host(attend: Callable[[], Tensor], reference: Callable[[], Tensor]) -> Measurement:
    return checked(lambda: [attend()], lambda: [on_torch_backend(reference)], host_us)


def _jagged() -> Measurement:
    attend = partial(c128.jagged_attention, *_heads(), offsets=_batch(), causal=True)
    return _on_host(attend, attend)


def _varlen() -> Measurement:
    heads = _heads()
    reference = partial(c128.jagged_attention, *heads, offsets=_batch(), causal=True)
    return _on_host(partial(peers.varlen(_LENGTHS, causal=True), *heads), reference)


def _compressed() -> Measurement:
    rows = sum(_LENGTHS)
    inputs = random(rows, 64, CHANNELS), random(rows, CHANNELS), random(rows // RATIO, CHANNELS)
    options = {"ratio": RATIO, "sink": random(64, dtype=torch.float32)}
    attend = partial(c128.compressed_attention, *inputs, offsets=_batch(), **options)
    return _on_host(attend, attend)


def _extend(in_place: bool) -> Measurement:
    """For a cache of both ratios, whose sequences hold 4,096 tokens at first."""
    layers = torch.nn.ModuleList(map(flash_layer, [HEAVY, SPARSE]))
    cache, slots = c128.Cache(layers, _DECODES, _DECODES * 8192), list(range(_DECODES))
    for _ in range(256):
        cache.extend(slots, [16] * _DECODES)
    out = cache.extend([], [], pad_to=_DECODES) if in_place else None
    extend = partial(cache.extend, slots, [1] * _DECODES, pad_to=_DECODES, out=out)
    return measured(extend, lambda step: float((c128.positions(step) != 4096).any()), 0, host_us)


def _add() -> Measurement:
    x = random(_DECODES)
    return measured(lambda: x + x, not_finite, 0, host_us)


@torch.no_grad()
def layer_step(
    layer_type: str,
    sequences: int,
    context: int,
    dtype: torch.dtype | None = None,
    with_size: bool = False,
) -> Measurement:
    """A compiled layer in a CUDA graph, on a cache of random keys and entries."""
    layer = flash_layer(layer_type, head_dim=max(CHANNELS, 128))  # the least for FP8 pages
    cache = c128.Cache(layer, sequences, sequences * context, dtype=dtype, index_dtype=dtype)
    cache.extend(range(sequences), [context - 1] * sequences)
    for memory in cache.layers[0].modules():
        _fill(memory)
    batch = repeatable_batch(cache, range(sequences), [1] * sequences, pad_to=sequences)
    inputs, step = (random(sequences, layer.config.hidden_size), batch), compiled(layer)
    options = {"return_indices": True} if layer_type == SPARSE else {}

    def error_of(result: Any) -> float:
        """Rounding can change a selection, so the reference is given ours."""
        y, given = (result[0], {"indices": result[1]}) if options else (result, {})
        return relative_error([y], [on_torch_backend(layer, *inputs, cache=cache, **given)])

    run = partial(step, *inputs, cache=cache, **options)
    timed = measured(run, error_of, _TOLERANCE, replayed_us)
    size = sum(x.nbytes for x in cache.buffers()) / 2**30
    return replace(timed, peak_gib=size) if with_size else timed


def _fill(memory: Any) -> None:
    memory.groups.normal_()
    if memory.window is not None:
        rows = torch.arange(len(memory.window) * pages.PAGE_ROWS, device=memory.window.device)
        pages.write(memory.window, rows, random(len(rows), memory._channels))
    rows = torch.arange(len(memory.entries) * pages.PAGE_ROWS, device=memory.entries.device)
    for piece in rows.split(2**17):
        memory._write_entries(piece, random(len(piece), memory._channels))


def _generate(is_patched: bool, **options: Any) -> Measurement:
    """A token's time, from the moments at which logits appear. `generate` waits for each."""
    model, times = flash_model().eval(), []
    model = c128.hf.patch(model) if is_patched else model
    prompt = torch.randint(model.config.vocab_size, (1, _PROMPT), device=model.device)

    class Clock:
        def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
            times.append(time.perf_counter())
            return logits

    # transformers reads this for each token, and working it out would take 3% of a compiled one.
    vars(Clock.__call__)["__signature__"] = inspect.signature(Clock.__call__)

    def generate() -> Any:
        times.clear()
        return model.generate(
            prompt,
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            logits_processor=[Clock()],
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )

    def token_us(run: Callable[[], object]) -> float:
        run()
        spans = itertools.pairwise(times[::SPARSE_RATIO])  # each closes one of the sparse groups
        return statistics.median(b - a for a, b in spans) / SPARSE_RATIO * 1e6

    return measured(generate, lambda output: not_finite(torch.cat(output.logits)), 0, token_us)
