"""The scores of listed entries on Hopper, `hopper.cu`. A library is built for each dtype and head
size."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, dense_floats, dense_int32
from c128_inductor.kernels.common.sm90.launch import Record, copy_scattered, scatter_sums
from c128_inductor.kernels.indexer.scores.inputs import Inputs
from c128_inductor.kernels.indexer.shared.cuda import declines_query, library_for
from c128_inductor.kernels.runtime.library import Library

SOURCE = Path(__file__).with_name("hopper.cu")
NEEDS_HOPPER = True


def declines(inputs: Inputs) -> str | None:
    return declines_query(inputs.q)


def library(inputs: Inputs) -> Library:
    return library_for(SOURCE, inputs.q)


def forward(inputs: Inputs, *, scores: Tensor) -> None:
    if scores.numel():
        record = _record(inputs) | {"scores": scores}
        library(inputs).load(scores.device).forward(dense(inputs.q), record)


def backward(
    inputs: Inputs, *, grad_scores: Tensor, grad_q: Tensor, grad_keys: Tensor, grad_weights: Tensor
) -> None:
    q = inputs.q
    key_sums = q.new_zeros(grad_keys.shape, dtype=torch.float32)
    weight_sums = q.new_empty(grad_weights.shape, dtype=torch.float32)
    if len(q):
        record = {
            **_record(inputs),
            **scatter_sums(key_sums, ordered=torch.are_deterministic_algorithms_enabled()),
            "grad_scores": dense_floats(grad_scores),
            "grad_q": grad_q,
            "grad_weights": weight_sums,
        }
        library(inputs).load(q.device).backward(dense(q), record)
    copy_scattered(key_sums, grad_keys)
    grad_weights.copy_(weight_sums)


def _record(inputs: Inputs) -> Record:
    return {
        "keys": dense(inputs.keys),
        "weights": dense_floats(inputs.weights),
        "indices": dense_int32(inputs.indices),
        "table": inputs.table,
        "ratio": inputs.ratio,
    }
