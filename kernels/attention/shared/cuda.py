"""What the launchers of the kernels that are built on `hopper/` share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.attention.shared.backward import Tensors
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common.layout import dense, dense_floats, dense_int32
from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.runtime import nvcc

_TILE_INTS = 16  # the size of the kernels' Tile


def defines(
    dtype: torch.dtype, channels: int, listed: bool = False, windowed: bool = True
) -> dict[str, nvcc.Define]:
    return sm90.defines(dtype, channels) | {"C128_LISTED": listed, "C128_WINDOWED": windowed}


def tile_count(q: Tensor, table: Tensor) -> int:
    tokens, heads, _ = q.shape
    return tokens * heads // sm90.TILE_ROWS + (table.shape[0] + 1 if heads % sm90.TILE_ROWS else 0)


def new_tiles(q: Tensor, table: Tensor) -> Tensor:
    """Room for what `plan.cuh` writes."""
    return table.new_empty(tile_count(q, table) + 1, _TILE_INTS)


def record_of(options: Options) -> sm90.Record:
    """What `Params` reads, in the layouts that it needs."""
    indices = options.indices
    if indices is not None:  # the kernels need at least one column
        indices = dense_int32(indices if indices.shape[1] else F.pad(indices, (0, 1), value=-1))
    return sm90.logit_options(options) | {
        "sink": dense_floats(options.sink),
        "ratio": options.ratio,
        "window": options.window,
        "indices": indices,
    }


def backward_record(tensors: Tensors, sink_terms: Tensor | None) -> sm90.Record:
    """What the backward's first kernel takes beside the inputs and the keys' gradient."""
    return {
        "grad_out": dense(tensors.grad_out),
        "grad_lse": dense_floats(tensors.grad_lse),
        "out": dense(tensors.out),
        "lse": dense_floats(tensors.lse),
        "grad_q": tensors.grad_q,
        "sink_terms": sink_terms,
    }
