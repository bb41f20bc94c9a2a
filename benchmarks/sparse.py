"""The sparse layer's ops: attention to listed entries, and their selection."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import attention
from benchmarks.measure import Case, Measurement, compiled, floor_us, median_us, relative_error
from benchmarks.workloads import ON_GPU, SPARSE_RATIO, TOP, lengths_of, offsets_of, random

_HEADS, _CHANNELS = (64, 128) if ON_GPU else (8, 16)
_CHUNK = 2048  # of the peer's tokens, which bounds its scores to 0.7 GiB


def cases() -> Iterator[Case]:
    for workload in "8k", "ragged":
        problem = attention.Problem(workload, sparse=True)
        yield attention.beside("SGLang + FlashMLA", "sparse attention forward", problem, 1.1)
        yield attention.beside("cuDNN, bare", "sparse attention backward", problem, 1.0)

        lengths = lengths_of(workload)
        pairs = sum(int((torch.arange(1, n + 1) // SPARSE_RATIO).sum()) for n in lengths)
        floor = floor_us(0, 2 * pairs * _HEADS * _CHANNELS)
        ours, peer = (partial(_select, lengths, side) for side in (_ours, _formula))
        yield Case("index_topk", workload, ours, "the formula, compiled", peer, (), floor, 3.0)


def _select(lengths: list[int], side: Callable[[list[int]], Callable[..., Tensor]]) -> Measurement:
    """Close scores may swap places, so the check is of the sum of each token's chosen scores."""
    rows = sum(lengths)
    keys = random(rows // SPARSE_RATIO + 2, _CHANNELS)
    inputs = random(rows, _HEADS, _CHANNELS), keys, random(rows, _HEADS, dtype=torch.float32).abs()
    table = c128.Batch(offsets_of(lengths), rows, ratios=[SPARSE_RATIO])._table()

    def total(indices: Tensor) -> Tensor:
        scores = torch.ops.c128.scores_forward(*inputs, indices, table, SPARSE_RATIO, "torch")
        return scores.nan_to_num(neginf=0).sum(1)

    with c128.use_backend("torch"):
        best = c128.index_topk(*inputs, TOP, ratio=SPARSE_RATIO, offsets=offsets_of(lengths))
    run = partial(side(lengths), *inputs)
    error = relative_error([total(run())], [total(best)])
    return Measurement(median_us(run), error, 1e-3)


def _ours(lengths: list[int]) -> Callable[..., Tensor]:
    options = {"k": TOP, "ratio": SPARSE_RATIO, "offsets": offsets_of(lengths)}
    return partial(compiled(c128.index_topk), **options)


def _formula(lengths: list[int]) -> Callable[..., Tensor]:
    @torch.compile(dynamic=True)
    def best(q: Tensor, keys: Tensor, weights: Tensor, seen: Tensor) -> Tensor:
        scores = ((q @ keys.T).relu() * weights[..., None]).sum(1)
        hidden = torch.arange(len(keys), device=q.device) >= seen[:, None]
        return scores.masked_fill(hidden, -torch.inf)

    def select(q: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        indices, row, entry = q.new_full((len(q), TOP), -1, dtype=torch.int64), 0, 0
        for length in lengths:
            for start in range(0, length, _CHUNK):
                stop = min(start + _CHUNK, length)
                rows, count = slice(row + start, row + stop), stop // SPARSE_RATIO
                seen = torch.arange(start + 1, stop + 1, device=q.device) // SPARSE_RATIO
                scores = best(q[rows], keys[entry : entry + count], weights[rows], seen)
                indices[rows, : min(TOP, count)] = scores.topk(
                    min(TOP, count), sorted=False
                ).indices
            row, entry = row + length, entry + length // SPARSE_RATIO
        return indices

    return select
