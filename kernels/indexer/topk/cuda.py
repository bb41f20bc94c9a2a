"""The indexer's selection on Hopper, `hopper.cu`. A library is built for each dtype and head
size."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, dense_floats
from c128_inductor.kernels.indexer.shared.cuda import declines_query, library
from c128_inductor.kernels.indexer.topk.inputs import Inputs

SOURCE = Path(__file__).with_name("hopper.cu")

# 256 MiB. The host knows no sequence's length, so a token has room for all the batch's entries.
SCRATCH_RANKS = 1 << 26
_VECTOR = 4  # ranks that are read at once


def declines(inputs: Inputs) -> str | None:
    q, keys = inputs.q, inputs.keys
    if keys.dtype != q.dtype:
        return f"it takes pages of q's dtype, not {keys.dtype} beside {q.dtype}"
    return declines_query(q)


def forward(inputs: Inputs, *, indices: Tensor) -> None:
    if not indices.numel():
        return
    q, entry_rows = inputs.q, inputs.entry_rows
    pitch = (entry_rows // _VECTOR + 1) * _VECTOR
    ranks = q.new_empty(max(1, min(len(q), SCRATCH_RANKS // pitch)), pitch, dtype=torch.int32)
    tensors = dense(q), dense(inputs.keys), dense_floats(inputs.weights), inputs.table
    pages = None if inputs.pages is None else inputs.pages.contiguous()
    library(SOURCE, q).forward(*tensors, pages, inputs.ratio, entry_rows, ranks, indices)
