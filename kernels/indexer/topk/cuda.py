"""The indexer's selection on Hopper, `hopper.cu`.

A library is built for each dtype and head size, for up to 32 heads or 64, and with FP8 or without.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, dense_floats, dense_int32
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.common.sm90.launch import Record
from c128_inductor.kernels.indexer.shared import cuda as indexer
from c128_inductor.kernels.indexer.shared import key_pages
from c128_inductor.kernels.indexer.topk.inputs import Inputs
from c128_inductor.kernels.runtime import nvcc
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("hopper.cu")
NEEDS_HOPPER = True

# 256 MiB. The host knows no sequence's length, so a token has room for all the batch's entries, or
# for those of its candidates.
SCRATCH_RANKS = 1 << 26
_VECTOR = 4  # ranks that are read at once
_FP8_CHANNELS = 128  # other heads are rounded first, and multiplied in 16 bits


def declines(inputs: Inputs) -> str | None:
    q, keys = inputs.q, inputs.keys
    if keys.dtype not in (q.dtype, torch.uint8):
        return f"it takes pages of FP8 or of q's dtype, not {keys.dtype} beside {q.dtype}"
    return indexer.declines_query(q)


def forward(inputs: Inputs, *, indices: Tensor) -> None:
    if not indices.numel():
        return
    if inputs.q.shape[2] != _FP8_CHANNELS:
        inputs = inputs.rounded()
    q, entry_rows = inputs.q, inputs.entry_rows
    rounded = None
    if inputs.fp8 and not inputs.has_fp8_pages:
        shape = -(-entry_rows // PAGE_ROWS), key_pages.page_bytes(_FP8_CHANNELS)
        rounded = q.new_empty(shape, dtype=torch.uint8)
    record = _scratch(inputs) | {
        "keys": dense(inputs.keys),
        "weights": dense_floats(inputs.weights),
        "table": inputs.table,
        "pages": None if inputs.pages is None else inputs.pages.contiguous(),
        "ratio": inputs.ratio,
        "entry_rows": entry_rows,
        "rounded": rounded,
        "block_size": inputs.block_size,
        "candidates": None if inputs.candidates is None else dense_int32(inputs.candidates),
        "indices": indices,
    }
    library(inputs).load(q.device).forward(dense(q), record)


def _scratch(inputs: Inputs) -> Record:
    """Room for the ranks of one pass. Blocks need those of their entries besides their own."""
    q, entries, size = inputs.q, inputs.entry_rows, inputs.block_size
    columns: dict[str, Any]
    if size is None:
        columns = {"ranks": entries}
    elif inputs.candidates is None:
        columns = {"ranks": (entries + size - 1) // size, "entry_ranks": entries}
    else:
        columns = {"ranks": torch.sym_min(entries, inputs.candidates.shape[1] * size)}
    pitches = {name: (count // _VECTOR + 1) * _VECTOR for name, count in columns.items()}
    tokens = torch.sym_max(1, torch.sym_min(q.shape[0], SCRATCH_RANKS // sum(pitches.values())))
    longest = inputs.longest if size is None else None
    if longest is not None:  # the sequences share the rows, so one pass serves them all
        tokens = torch.sym_min(q.shape[0], max(longest, 1))
    rooms = {name: q.new_empty(tokens, pitch, dtype=torch.int32) for name, pitch in pitches.items()}
    return {**rooms, "shares_rows": longest is not None}


def library(inputs: Inputs) -> Library:
    _, heads, channels = inputs.q.shape
    fp8 = inputs.fp8 and channels == _FP8_CHANNELS
    return nvcc.library(SOURCE, **defines(inputs.q.dtype, channels, heads, fp8))


def defines(dtype: torch.dtype, channels: int, heads: int, fp8: bool) -> dict[str, nvcc.Define]:
    return indexer.defines(dtype, channels, 32 if heads <= 32 else 64) | {"C128_FP8": fp8}
