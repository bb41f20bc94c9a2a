"""The indexer's inner ops. As in `_ops`, a schema changes only by trailing arguments."""

from typing import Any

import torch
from torch import Tensor

from c128_inductor._ops.registry import differentiate, empty_gradients, kernel_op
from c128_inductor.kernels.common.formulas import arithmetic_dtype
from c128_inductor.kernels.common.table import Visible
from c128_inductor.kernels.indexer.scores import torch as scoring
from c128_inductor.kernels.indexer.target import torch as targeting
from c128_inductor.kernels.indexer.topk import torch as selection

_SCORES_INPUTS = (
    "Tensor q, Tensor keys, Tensor weights, Tensor indices, Tensor table, int ratio, "
    "str? backend=None"
)


@kernel_op(
    "topk",
    "indexer/topk",
    "(Tensor q, Tensor keys, Tensor weights, Tensor table, Tensor? pages, int ratio, int k, "
    "str? backend=None) -> Tensor indices",
    contiguous=["q"],
)
def topk(q: Tensor, k: int, **_: Any) -> Tensor:
    return q.new_empty(q.shape[0], k, dtype=torch.int32)


@topk.decomposition
def _(
    q: Tensor, keys: Tensor, weights: Tensor, table: Tensor, ratio: int, k: int, **rest: Any
) -> Tensor:
    keys = selection.entry_keys(keys, rest["pages"], table, ratio, q.dtype)
    visible = Visible.of(table, ratio, slice(0, q.shape[0]))
    return selection.formula(q, keys, weights, visible, k).contiguous()


@kernel_op(
    "scores_forward", "indexer/scores", f"({_SCORES_INPUTS}) -> Tensor scores", contiguous=["q"]
)
def scores_forward(q: Tensor, indices: Tensor, **_: Any) -> Tensor:
    return q.new_empty(indices.shape, dtype=arithmetic_dtype(q.dtype))


@scores_forward.decomposition
def _(q: Tensor, keys: Tensor, weights: Tensor, **batch: Any) -> Tensor:
    return scoring.formula(q, weights, _all_listed("index_keys", keys, **batch))


@kernel_op(
    "scores_backward",
    "indexer/scores",
    f"(Tensor grad_scores, {_SCORES_INPUTS}) "
    "-> (Tensor grad_q, Tensor grad_keys, Tensor grad_weights)",
    contiguous=["q"],
)
def scores_backward(q: Tensor, keys: Tensor, weights: Tensor, **_: Any) -> tuple[Any, ...]:
    return empty_gradients(q, keys, weights)


@kernel_op(
    "target",
    "indexer/target",
    "(Tensor q, Tensor entries, Tensor lse, Tensor indices, Tensor table, Tensor? cos, "
    "Tensor? sin, int ratio, float scale, float? q_norm_eps, str? backend=None) -> Tensor target",
    contiguous=["q"],
)
def target(q: Tensor, indices: Tensor, **_: Any) -> Tensor:
    return q.new_empty(indices.shape, dtype=arithmetic_dtype(q.dtype))


@target.decomposition
def _(entries: Tensor, **rest: Any) -> Tensor:
    query = {name: rest[name] for name in ("q", "lse", "cos", "sin", "scale", "q_norm_eps")}
    return targeting.formula(listed=_all_listed("entries", entries, **rest), **query)


def _all_listed(
    name: str, keys: Tensor, indices: Tensor, table: Tensor, ratio: int, **_: Any
) -> scoring.Listed:
    keys = scoring.with_zero_row(keys, table, ratio, name)
    return scoring.Listed(keys, indices, table, ratio, slice(0, indices.shape[0]))


differentiate(scores_forward, scores_backward)
