"""The compressor, forward and backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import Case, Cost, Measurement, checked, compiled, replayed_us
from benchmarks.workloads import (
    CHANNELS,
    ON_GPU,
    RATIO,
    SPARSE_RATIO,
    STANDARD,
    lengths_of,
    offsets_of,
    random,
)

# One call pools a batch for this many layers, which share its plan. Their inputs far exceed L2.
LAYERS = 20 if ON_GPU else 2

# SGLang numbers a call's tokens in 16 bits.
MOST_TOKENS = 65536 - RATIO

NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}

Layer = tuple[Tensor, Tensor, Tensor]  # kv, score, ape


def cases() -> Iterator[Case]:
    for dtype, name in NAMES.items():
        for workload in STANDARD:
            lengths = [min(length, MOST_TOKENS) for length in lengths_of(workload)]
            sides = partial(_forward, lengths, dtype), {"SGLang": partial(_sglang, lengths, dtype)}
            costs = [Cost(_forward_bytes(lengths, dtype))]
            yield Case(f"compress forward, {name}", workload, *sides, costs)
    lengths = lengths_of("64k")
    for work, measure, dtype, overlap in [
        ("backward, bf16", _backward, torch.bfloat16, False),
        ("backward, fp32", _backward, torch.float32, False),
        ("forward, overlap", _forward, torch.bfloat16, True),
        ("backward, overlap", _backward, torch.bfloat16, True),
    ]:
        moved = _forward_bytes(lengths, dtype, overlap) * (2 if measure is _backward else 1)
        ours, group = (
            partial(measure, lengths, dtype, overlap),
            "overlap" if overlap else "backward",
        )
        yield Case(f"compress {work}", "64k", ours, {}, [Cost(moved)], group, section="ours")


def _ape_shape(overlap: bool) -> tuple[int, int]:
    """Of a sparse layer with overlap, and else of a heavily compressed one."""
    return (SPARSE_RATIO, 2 * CHANNELS) if overlap else (RATIO, CHANNELS)


def _forward_bytes(lengths: list[int], dtype: torch.dtype, overlap: bool = False) -> int:
    ratio, width = _ape_shape(overlap)
    entries = sum(length // ratio for length in lengths)
    return entries * (2 * ratio * width + CHANNELS) * dtype.itemsize


def _inputs(
    lengths: list[int], dtype: torch.dtype, overlap: bool = False
) -> tuple[list[Tensor], list[Layer]]:
    """Each layer's projection, and its inputs: the projection's halves and an ape."""
    ratio, width = _ape_shape(overlap)
    projections = [random(sum(lengths), 2 * width, dtype=dtype) for _ in range(LAYERS)]
    halves = (projection.split(width, dim=1) for projection in projections)
    return projections, [
        (kv.detach(), score.detach(), random(ratio, width, dtype=dtype)) for kv, score in halves
    ]


def _compress_layers(layers: list[Layer], offsets: Tensor, overlap: bool) -> list[Tensor]:
    kv, _, ape = layers[0]
    batch = c128.Batch(offsets, kv.shape[0], ratios=[ape.shape[0]])
    return [c128.compress(*layer, offsets=batch, overlap=overlap) for layer in layers]


def _reference(layer: Layer, offsets: Tensor, overlap: bool = False) -> Tensor:
    with c128.use_backend("torch"):
        return c128.compress(*layer, offsets=offsets, overlap=overlap)


def _forward(lengths: list[int], dtype: torch.dtype, overlap: bool = False) -> Measurement:
    (_, layers), offsets = _inputs(lengths, dtype, overlap), offsets_of(lengths)
    run = partial(compiled(_compress_layers), layers, offsets, overlap)
    return checked(
        run, lambda: [_reference(layers[0], offsets, overlap)], replayed_us, LAYERS, dtype
    )


def _sglang(lengths: list[int], dtype: torch.dtype) -> Measurement:
    projections, layers = _inputs(lengths, dtype)
    compress = peers.sglang_compress(lengths, dtype)

    def reference() -> list[Tensor]:
        return [_reference(layers[0], offsets_of(lengths))[: sum(n // RATIO for n in lengths)]]

    def run() -> list[Tensor]:
        return [compress(x, ape) for x, (_, _, ape) in zip(projections, layers, strict=True)]

    return checked(run, reference, replayed_us, LAYERS, dtype)


def _backward(lengths: list[int], dtype: torch.dtype, overlap: bool = False) -> Measurement:
    (_, layers), offsets = _inputs(lengths, dtype, overlap), offsets_of(lengths)
    leaves = [tensor.requires_grad_() for layer in layers for tensor in layer]
    entries = compiled(_compress_layers)(layers, offsets, overlap)
    grads = [torch.randn_like(result) for result in entries]

    def reference() -> tuple[Tensor, ...]:
        return torch.autograd.grad(_reference(layers[0], offsets, overlap), layers[0], grads[0])

    run = partial(torch.autograd.grad, entries, leaves, grads, retain_graph=True)
    return checked(run, reference, replayed_us, LAYERS, dtype)
