"""The softmax pooling of a span of rows in Triton, whatever the rows are read from.

An entry pools a *span*: its group, after the one before if they overlap. A program has a slice of
one entry's channels, and reads the span in blocks of `[ROWS, SLICE]`.

`read(source, j, column, inside, RATIO, SPAN)` gives kv and score at these columns of the span's
rows `j`, and which of them exist. It loads nothing but what is `inside`, and gives 0 elsewhere.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.runtime.triton_host import Config, padded

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)

_THREAD_CHANNELS = tl.constexpr(4)  # eight would more than double the backward's warp shuffles


def config_of(ape: Tensor, overlap: bool, backward: bool = False) -> Config:
    """A kernel's constants. The forward sums each channel within one thread, which is twice as fast
    as sharing the rows among warps. The backward holds a whole span, so that it reads it once."""
    most_rows, thread_rows, most_warps = (256, 8, 4) if backward else (16, 16, 1)
    ratio, width = ape.shape
    span, channels = ratio * (1 + overlap), width // (1 + overlap)
    rows = min(padded(span, 1), most_rows)
    warp_elements = 32 * min(rows, thread_rows) * _THREAD_CHANNELS.value
    slice_ = min(padded(channels), most_warps * warp_elements // rows)
    sizes = {"RATIO": ratio, "SPAN": span, "CHANNELS": channels, "ROWS": rows, "SLICE": slice_}
    return {**sizes, "num_warps": triton.cdiv(rows * slice_, warp_elements), "num_stages": 1}


def slices_of(config: Config) -> int:
    return triton.cdiv(config["CHANNELS"], config["SLICE"])


@triton.jit
def program_slice(CHANNELS: tl.constexpr, SLICE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's number among the programs for the same channels, and those channels.

    The slices of a row run side by side, which keeps the reads of a DRAM page together.
    """
    slices: tl.constexpr = (CHANNELS + SLICE - 1) // SLICE
    channel = tl.program_id(0) % slices * SLICE + tl.arange(0, SLICE)
    return (tl.program_id(0) // slices).to(tl.int64), channel


@triton.jit
def block_indices(
    first: tl.tensor,
    channel: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Of a block that starts at row `first`: `j`, `column`, `inside`, and the offsets in ape."""
    j = first + tl.arange(0, ROWS)[:, None]
    column = tl.max_contiguous(j // RATIO * CHANNELS + channel, [1, _THREAD_CHANNELS])
    in_ape = j % RATIO * (SPAN // RATIO * CHANNELS) + column
    return j, column, (j < SPAN) & (channel < CHANNELS), in_ape


@triton.jit
def logits_of(score: tl.tensor, bias: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.where(exists, score.to(tl.float32) + bias.to(tl.float32), float("-inf"))


@triton.jit
def pool(
    read: tl.constexpr,
    source: tl.tuple,
    ape: tl.tensor,
    channel: tl.tensor,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each channel: the entry, the largest logit, and 1 over the softmax's sum.

    Where all logits are -inf these are 0, a finite number, and 0.
    """
    total = tl.zeros(channel.shape, tl.float32)
    max_logit, weighted = total + _LOWEST, total
    for first in range(0, SPAN, ROWS):
        j, column, inside, in_ape = block_indices(first, channel, RATIO, SPAN, CHANNELS, ROWS)
        kv, score, exists = read(source, j, column, inside, RATIO, SPAN)
        logits = logits_of(score, tl.load(ape + in_ape, inside, 0), exists)
        new_max = tl.maximum(max_logit, tl.max(logits, 0))
        terms, rescale = tl.exp(logits - new_max), tl.exp(max_logit - new_max)
        total = total * rescale + tl.sum(terms, 0)
        weighted = weighted * rescale + tl.sum(terms * kv.to(tl.float32), 0)
        max_logit = new_max
    scale = tl.where(total == 0, 0, 1 / total)
    return weighted * scale, max_logit, scale
