"""The scores of listed entries on Hopper, `hopper.cu`. A library is built for each dtype and head
size."""

from pathlib import Path

import torch
from torch import Tensor

from c128_inductor.kernels.common.layout import dense, dense_floats, dense_int32
from c128_inductor.kernels.indexer.scores.inputs import Inputs
from c128_inductor.kernels.indexer.shared.cuda import declines_query, library

SOURCE = Path(__file__).with_name("hopper.cu")


def declines(inputs: Inputs) -> str | None:
    return declines_query(inputs.q)


def forward(inputs: Inputs, *, scores: Tensor) -> None:
    if scores.numel():
        library(SOURCE, inputs.q).forward(*_arguments(inputs), scores)


def backward(
    inputs: Inputs, *, grad_scores: Tensor, grad_q: Tensor, grad_keys: Tensor, grad_weights: Tensor
) -> None:
    q = inputs.q
    key_sums = q.new_zeros(grad_keys.shape, dtype=torch.float32)
    weight_sums = q.new_empty(grad_weights.shape, dtype=torch.float32)
    exact = peaks = None
    if torch.are_deterministic_algorithms_enabled():
        exact, peaks = key_sums.double(), key_sums.new_zeros(len(key_sums))
    if len(q):
        results = grad_q, weight_sums, key_sums, exact, peaks
        library(SOURCE, q).backward(dense(grad_scores.float()), *_arguments(inputs), *results)
    grad_keys.copy_(key_sums)
    grad_weights.copy_(weight_sums)


def _arguments(inputs: Inputs) -> tuple[object, ...]:
    """Those that both C++ functions take."""
    tensors = dense(inputs.q), dense(inputs.keys), dense_floats(inputs.weights)
    return *tensors, dense_int32(inputs.indices), inputs.table, inputs.ratio
