"""The indexer's selection on Hopper, `hopper.cu`. A library is built for each dtype and head
size."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.indexer.scores import cuda as scores

SOURCE = Path(__file__).with_name("hopper.cu")

# 256 MiB. The host knows no sequence's length, so a token has room for all the batch's entries.
SCRATCH_RANKS = 1 << 26
_VECTOR = 4  # ranks that are read at once


def declines(q: Tensor, keys: Tensor, *inputs: object) -> str | None:
    if keys.dtype != q.dtype:
        return f"it takes pages of q's dtype, not {keys.dtype} beside {q.dtype}"
    return scores.declines(q)


def forward(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    table: Tensor,
    pages: Tensor | None,
    ratio: int,
    k: int,
    *,
    indices: Tensor,
) -> None:
    if not indices.numel():
        return
    entry_rows = len(keys) if pages is None else len(pages) * PAGE_ROWS
    pitch = (entry_rows // _VECTOR + 1) * _VECTOR
    ranks = q.new_empty(max(1, min(len(q), SCRATCH_RANKS // pitch)), pitch, dtype=torch.int32)
    inputs = dense(q), dense(keys), dense(weights.float()), table
    pages = None if pages is None else pages.contiguous()
    scores.library(SOURCE, q).forward(*inputs, pages, ratio, entry_rows, ranks, indices)
