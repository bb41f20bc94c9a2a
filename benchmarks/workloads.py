"""The batches and sizes that are timed. Without a GPU they shrink, so that the code still runs."""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")

CHANNELS = 512 if ON_GPU else 64
ROTARY_CHANNELS = CHANNELS // 8
RATIO = WINDOW = 128
SPARSE_RATIO, TOP = 4, 512 if ON_GPU else 16

HEAVY, SPARSE = "heavily_compressed_attention", "compressed_sparse_attention"
SLIDING = "sliding_attention"

_LENGTHS = {
    "8k": [8192],
    "ragged": [37, 90, 127, 128, 129, 255, 411, 640,
               1000, 1337, 1900, 2500, 3333, 4096, 6500, 10285],
    "ragged 16k": [37, 90, 127, 128, 129, 255, 401, 411, 640, 1000, 1337, 1900, 2500, 3333, 4096],
    "16k": [16384],
    "32k": [32768],
    "4x8k": [8192] * 4,
    "256x16..512": [16 + 37 * i % 497 for i in range(256)],
    "64k": [65536],
    "128k": [131072],
    "512k": [524288],
    "2048x16": [16] * 2048,
    "2048x1..64": [1 + 37 * i % 64 for i in range(2048)],
}  # fmt: skip
STANDARD = ("8k", "ragged", "64k")


def lengths_of(workload: str) -> list[int]:
    lengths = _LENGTHS[workload]
    return lengths if ON_GPU else [min(length, 2 * RATIO) for length in lengths[:5]]


def offsets_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def query_key_pairs(lengths: list[int], ratio: int = RATIO) -> int:
    """How many keys all the tokens see together. Below ratio 128 the entries are selected."""
    seen = torch.cat([torch.arange(1, length + 1) for length in lengths])
    entries = seen // ratio if ratio == RATIO else (seen // ratio).clamp(max=TOP)
    return int((seen.clamp(max=WINDOW) + entries).sum())


def random_selection(lengths: list[int], ratio: int, top: int = TOP) -> Tensor:
    """`top` of each token's visible entries, drawn uniformly, as `index_topk` would list them."""
    lists = []
    for length in lengths:
        entries = torch.arange(max(length // ratio, top), device=DEVICE)
        for seen in (torch.arange(1, length + 1, device=DEVICE)[:, None] // ratio).split(4096):
            draws = torch.rand(len(seen), len(entries), device=DEVICE)
            chosen = draws.masked_fill_(entries >= seen, -1).topk(top).indices.sort().values
            lists.append(chosen.where(chosen < seen, -1).int())
    return torch.cat(lists)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def repeatable_batch(cache: Any, slots: Any, counts: list[int], **options: Any) -> Any:
    """A step's check still runs on this batch, but passes however often it is timed."""
    cache._origin.has_uncounted = True
    return copy.copy(cache.extend(slots, counts, **options))
