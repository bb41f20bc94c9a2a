"""The compressor, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import Case, Measurement, checked, compiled, floor_us
from benchmarks.workloads import CHANNELS, ON_GPU, RATIO, STANDARD, lengths_of, offsets_of, random

# One call pools a batch for this many layers, which share its plan. Their inputs far exceed L2.
LAYERS = 20 if ON_GPU else 2

# SGLang numbers a call's tokens in 16 bits.
MOST_TOKENS = 65536 - RATIO

_FORWARD_TARGETS = {torch.bfloat16: (1.1, 1.2, 1.25), torch.float32: (0.95, 0.95, 0.95)}
NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}

Layer = tuple[Tensor, Tensor, Tensor]  # kv, score, ape


def cases() -> Iterator[Case]:
    for dtype, targets in _FORWARD_TARGETS.items():
        for workload, target in zip(STANDARD, targets, strict=True):
            lengths = [min(length, MOST_TOKENS) for length in lengths_of(workload)]
            yield Case(
                f"compress forward, {NAMES[dtype]}",
                workload,
                partial(_forward, lengths, dtype),
                "SGLang",
                partial(_sglang, lengths, dtype),
                needs=("sglang",),
                floor_us=floor_us(_forward_bytes(lengths, dtype)),
                min_ratio=target,
            )
    for dtype, name in NAMES.items():
        lengths = lengths_of("64k")
        floor = floor_us(2 * _forward_bytes(lengths, dtype))
        yield Case(
            f"compress backward, {name}",
            "64k",
            partial(_backward, lengths, dtype),
            "the copy rate",
            partial(Measurement, floor),
            floor_us=floor,
            min_ratio=0.75,
        )


def _forward_bytes(lengths: list[int], dtype: torch.dtype) -> int:
    entries = sum(length // RATIO for length in lengths)
    return entries * (2 * RATIO + 1) * CHANNELS * dtype.itemsize


def _inputs(lengths: list[int], dtype: torch.dtype) -> tuple[list[Tensor], list[Layer]]:
    """Each layer's projection, and its inputs: the projection's halves and an ape."""
    projections = [random(sum(lengths), 2 * CHANNELS, dtype=dtype) for _ in range(LAYERS)]
    halves = (projection.split(CHANNELS, dim=1) for projection in projections)
    return projections, [
        (kv.detach(), score.detach(), random(RATIO, CHANNELS, dtype=dtype)) for kv, score in halves
    ]


def _compress_layers(layers: list[Layer], offsets: Tensor) -> list[Tensor]:
    batch = c128.Batch(offsets, layers[0][0].shape[0])
    return [c128.compress(*layer, offsets=batch) for layer in layers]


def _reference(layer: Layer, offsets: Tensor) -> Tensor:
    with c128.use_backend("torch"):
        return c128.compress(*layer, offsets=offsets)


def _forward(lengths: list[int], dtype: torch.dtype) -> Measurement:
    (_, layers), offsets = _inputs(lengths, dtype), offsets_of(lengths)
    run = partial(compiled(_compress_layers), layers, offsets)
    return checked(run, [_reference(layers[0], offsets)], calls=LAYERS)


def _sglang(lengths: list[int], dtype: torch.dtype) -> Measurement:
    projections, layers = _inputs(lengths, dtype)
    compress = peers.sglang_compress(lengths, dtype)
    reference = _reference(layers[0], offsets_of(lengths))[: sum(n // RATIO for n in lengths)]

    def run() -> list[Tensor]:
        return [compress(x, ape) for x, (_, _, ape) in zip(projections, layers, strict=True)]

    return checked(run, [reference], calls=LAYERS)


def _backward(lengths: list[int], dtype: torch.dtype) -> Measurement:
    (_, layers), offsets = _inputs(lengths, dtype), offsets_of(lengths)
    leaves = [tensor.requires_grad_() for layer in layers for tensor in layer]
    entries = compiled(_compress_layers)(layers, offsets)
    grads = [torch.randn_like(result) for result in entries]
    references = torch.autograd.grad(_reference(layers[0], offsets), layers[0], grads[0])
    run = partial(torch.autograd.grad, entries, leaves, grads, retain_graph=True)
    return checked(run, references, calls=LAYERS)
