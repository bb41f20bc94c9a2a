"""`jagged_attention`, beside FlashAttention-4, cuDNN and PyTorch's `varlen_attn`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import (
    TOLERANCE,
    Case,
    Cost,
    Measurement,
    compiled,
    measured,
    on_torch_backend,
    relative_error,
    step,
)
from benchmarks.workloads import ON_GPU, lengths_of, offsets_of, random

Attend = Callable[..., Tensor]


class Shape(NamedTuple):
    batch: str
    heads: int
    key_heads: int
    channels: int
    causal: bool = True
    window: int | None = None

    @property
    def lengths(self) -> list[int]:
        return lengths_of(self.batch)

    def cost(self, trains: bool) -> Cost:
        """Forward: 2 products, moving q, k, v and out. Backward: 5 more, and their gradients."""
        seen = torch.cat([torch.arange(1, n + 1) for n in self.lengths]).clamp(1, self.window)
        pairs = int(seen.sum()) if self.causal else sum(n * n for n in self.lengths)
        products, passes = (7, 3) if trains else (2, 1)
        elements = 2 * len(seen) * (self.heads + self.key_heads) * self.channels
        flops = products * 2 * self.heads * self.channels * pairs
        return Cost(passes * elements * torch.bfloat16.itemsize, flops)


SHAPES = {
    "ragged": Shape("ragged", 16, 16, 128),
    "4x8k, grouped": Shape("4x8k", 32, 8, 128),
    "ragged, 256 channels": Shape("ragged", 8, 8, 256),
    "256x16..512, not causal": Shape("256x16..512", 12, 12, 64, causal=False),
    "ragged, window": Shape("ragged", 32, 8, 128, window=1024 if ON_GPU else 32),
}


def cases() -> Iterator[Case]:
    for work, trains in ("jagged forward", False), ("jagged forward + backward", True):
        for name, shape in SHAPES.items():
            yield _case(work, name, shape, trains, _peers(shape))
    for name, shape in SHAPES.items():
        peer = partial(peers.flash_attention, shape.lengths, shape.causal, shape.window, True)
        work = "jagged forward + backward, deterministic"
        yield _case(work, name, shape, True, {"FlashAttention-4, deterministic": peer})
    short = SHAPES["ragged"]._replace(batch="2048x1..64")
    yield _case("jagged forward", short.batch, short, False, _peers(short))


def _peers(shape: Shape) -> dict[str, Callable[[], Attend]]:
    batch = shape.lengths, shape.causal
    found = {"FlashAttention-4": partial(peers.flash_attention, *batch, shape.window)}
    if shape.window is None:
        found["cuDNN"] = partial(peers.cudnn_sdpa, *batch)
    if ON_GPU and shape.heads == shape.key_heads:
        found["varlen_attn"] = partial(peers.varlen, *batch)
    return found


def _case(
    work: str, name: str, shape: Shape, trains: bool, others: dict[str, Callable[[], Attend]]
) -> Case:
    side = partial(measure, shape, trains)
    our_side = partial(side, lambda: ours(shape, compiled(c128.jagged_attention)))
    sides = {peer: partial(side, prepare) for peer, prepare in others.items()}
    group = name if name in SHAPES else "ragged"  # whose kernels it shares
    return Case(work, name, our_side, sides, [shape.cost(trains)], group=group)


def ours(shape: Shape, attend: Attend) -> Attend:
    offsets = offsets_of(shape.lengths)
    return partial(attend, offsets=offsets, causal=shape.causal, window=shape.window)


def measure(
    shape: Shape, trains: bool, prepare: Callable[[], Attend], **options: Any
) -> Measurement:
    """The reference takes `options`. It is slow, so it covers only the last key head's group."""
    rows, channels = sum(shape.lengths), shape.channels if ON_GPU else 16
    inputs = [random(rows, n, channels) for n in (shape.heads, shape.key_heads, shape.key_heads)]
    grad = torch.randn_like(inputs[0]) if trains else None

    def last(x: Tensor) -> Tensor:
        return x[:, -(x.shape[1] // shape.key_heads) :].contiguous()

    def error_of(results: list[Tensor]) -> float:
        narrow = [*map(last, inputs)], None if grad is None else last(grad)
        reference = partial(ours(shape, c128.jagged_attention), **options)
        references = on_torch_backend(step, reference, *narrow)
        return relative_error([*map(last, results)], references)

    return measured(partial(step, prepare(), inputs, grad), error_of, TOLERANCE[torch.bfloat16])
