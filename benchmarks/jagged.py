"""`jagged_attention`, causal, beside PyTorch's `varlen_attn`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks.measure import Case, Measurement, compiled, floor_us, stepped
from benchmarks.workloads import ON_GPU, lengths_of, offsets_of, random

HEADS, CHANNELS = (16, 128) if ON_GPU else (2, 16)


def cases() -> Iterator[Case]:
    for work, workload, trains, target in [
        ("forward", "ragged", False, 1.5),
        ("forward + backward", "ragged", True, 1.3),
        ("forward", "2048x1..64", False, 1.0),
    ]:
        lengths = lengths_of(workload)
        ours, peer = (partial(_measure, side, lengths, trains) for side in (_ours, _varlen))
        yield Case(
            f"jagged {work}",
            workload,
            ours,
            "varlen_attn" if ON_GPU else None,
            peer if ON_GPU else None,
            floor_us=_floor_us(lengths, trains),
            min_ratio=target,
        )


def _floor_us(lengths: list[int], trains: bool) -> float:
    """Forward: 2 products, moving q, k, v and out. Backward: 5 more, and their gradients too."""
    products, tensors = (7, 12) if trains else (2, 4)
    pairs, width = sum(n * (n + 1) // 2 for n in lengths), HEADS * CHANNELS
    moved = tensors * sum(lengths) * width * torch.bfloat16.itemsize
    return floor_us(moved, products * 2 * width * pairs)


def _measure(
    side: Callable[[Tensor, int], Callable[..., Tensor]], lengths: list[int], trains: bool
) -> Measurement:
    offsets, inputs = offsets_of(lengths), [random(sum(lengths), HEADS, CHANNELS) for _ in "qkv"]
    plain = partial(c128.jagged_attention, offsets=offsets, causal=True)
    return stepped(side(offsets, max(lengths)), plain, inputs, trains)


def _ours(offsets: Tensor, longest: int) -> Callable[..., Tensor]:
    return partial(compiled(c128.jagged_attention), offsets=offsets, causal=True)


def _varlen(offsets: Tensor, longest: int) -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    batch = offsets, offsets, longest, longest
    return lambda q, k, v: varlen_attn(q, k, v, *batch, window_size=(-1, 0))
