"""The indexer's target on Hopper, `hopper.cu`. A library is built for each dtype and head size."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, dense_floats, dense_int32
from c128_inductor.kernels.common.sm90 import launch as sm90
from c128_inductor.kernels.indexer.shared.cuda import HEADS, library_for
from c128_inductor.kernels.indexer.target.inputs import Inputs
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("hopper.cu")
NEEDS_HOPPER = True
CHANNELS = (*sm90.CHANNELS, 576)  # the last is latent attention's


def declines(inputs: Inputs) -> str | None:
    return sm90.declines_heads(inputs.q, inputs.cos, inputs.scale, CHANNELS)


def library(inputs: Inputs) -> Library:
    return library_for(SOURCE, inputs.q)


def forward(inputs: Inputs, *, target: Tensor) -> None:
    count = -(-inputs.q.shape[1] // HEADS)
    parts = target[None] if count == 1 else target.new_empty(count, *target.shape)
    if parts.numel():
        record = sm90.logit_options(inputs) | {
            "entries": dense(inputs.entries),
            "lse": dense_floats(inputs.lse),
            "indices": dense_int32(inputs.indices),
            "table": inputs.table,
            "ratio": inputs.ratio,
            "target": parts,
        }
        library(inputs).load(target.device).forward(dense(inputs.q), record)
    if count != 1:
        torch.logsumexp(parts, 0, out=target)
