"""The inner ops of the indexer: its selection, and its loss."""

import torch
from torch import Tensor

from c128_inductor._ops.flops import dot_flops, entry_pairs
from c128_inductor._ops.registry import kernel_op
from c128_inductor.kernels.common.formulas import arithmetic_dtype
from c128_inductor.kernels.common.table import is_readable
from c128_inductor.kernels.indexer.divergence import torch as divergence_torch
from c128_inductor.kernels.indexer.divergence.inputs import Inputs as DivergenceInputs
from c128_inductor.kernels.indexer.scores import torch as scores_torch
from c128_inductor.kernels.indexer.scores.inputs import Inputs as ScoresInputs
from c128_inductor.kernels.indexer.target import torch as target_torch
from c128_inductor.kernels.indexer.target.inputs import Inputs as TargetInputs
from c128_inductor.kernels.indexer.topk import torch as topk_torch
from c128_inductor.kernels.indexer.topk.inputs import Inputs as TopkInputs

_SCORES = (
    "Tensor q, Tensor keys, Tensor weights, Tensor indices, Tensor table, int ratio, "
    "str? backend=None"
)
_DIVERGENCE = (
    "Tensor index_q, Tensor index_keys, Tensor weights, Tensor q, Tensor entries, Tensor lse, "
    "Tensor table, Tensor? cos, Tensor? sin, int ratio, float scale, float? q_norm_eps, "
    "str? backend=None"
)


def _listed_product(inputs: ScoresInputs | TargetInputs) -> int:
    """The FLOPs of one product of the queries and the entries that they list."""
    return dot_flops(inputs.q, entry_pairs(inputs, inputs.indices.shape[1], inputs.indices))


def _topk_product(inputs: TopkInputs) -> int:
    listed = None
    if inputs.candidates is not None and inputs.block_size is not None:
        if not is_readable(inputs.table):
            return dot_flops(inputs.q, inputs.candidates.numel() * inputs.block_size)
        listed = topk_torch.candidate_entries(inputs.candidates, inputs.block_size)
    return dot_flops(inputs.q, entry_pairs(inputs, inputs.entry_rows, listed))


@kernel_op(
    "topk",
    TopkInputs,
    "(Tensor q, Tensor keys, Tensor weights, Tensor table, Tensor? pages, int ratio, int k, "
    "str? backend=None, bool fp8=False, int? longest=None, int? block_size=None, "
    "Tensor? candidates=None) -> Tensor indices",
    contiguous=["q"],
)
def topk(inputs: TopkInputs) -> Tensor:
    return inputs.q.new_empty(inputs.q.shape[0], inputs.k, dtype=torch.int32)


topk.decomposition(topk_torch.formula)
topk.flops(_topk_product)


@kernel_op("scores_forward", ScoresInputs, f"({_SCORES}) -> Tensor scores", contiguous=["q"])
def scores_forward(inputs: ScoresInputs) -> Tensor:
    return inputs.q.new_empty(inputs.indices.shape, dtype=arithmetic_dtype(inputs.q.dtype))


scores_forward.decomposition(scores_torch.formula)
scores_forward.flops(_listed_product)
scores_backward = scores_forward.gradient(
    f"(Tensor grad_scores, {_SCORES}) -> (Tensor grad_q, Tensor grad_keys, Tensor grad_weights)",
    flops=lambda inputs: 3 * _listed_product(inputs),  # the dots again, and two gradients
    contiguous=["q"],
)


@kernel_op(
    "target",
    TargetInputs,
    "(Tensor q, Tensor entries, Tensor lse, Tensor indices, Tensor table, Tensor? cos, "
    "Tensor? sin, int ratio, float scale, float? q_norm_eps, str? backend=None) -> Tensor target",
    contiguous=["q"],
)
def target(inputs: TargetInputs) -> Tensor:
    return inputs.q.new_empty(inputs.indices.shape, dtype=arithmetic_dtype(inputs.q.dtype))


target.decomposition(target_torch.formula)
target.flops(_listed_product)


@kernel_op("divergence_forward", DivergenceInputs, f"({_DIVERGENCE}) -> Tensor loss")
def divergence_forward(inputs: DivergenceInputs) -> Tensor:
    return inputs.q.new_empty(inputs.q.shape[0], dtype=arithmetic_dtype(inputs.index_q.dtype))


def _divergence_products(inputs: DivergenceInputs, of_indexer: int) -> int:
    """Attention's logits, and so many products of the indexer's."""
    pairs = entry_pairs(inputs, inputs.entries.shape[0])
    return dot_flops(inputs.q, pairs) + of_indexer * dot_flops(inputs.index_q, pairs)


divergence_forward.decomposition(divergence_torch.formula)
divergence_forward.flops(lambda inputs: _divergence_products(inputs, of_indexer=1))
divergence_backward = divergence_forward.gradient(
    f"(Tensor grad_loss, {_DIVERGENCE}) "
    "-> (Tensor grad_index_q, Tensor grad_index_keys, Tensor grad_weights)",
    flops=lambda inputs: _divergence_products(inputs, of_indexer=3),
)
