"""The inner ops that turn offsets into a batch's table, and into chunks."""

import torch
from torch import Tensor

from c128_inductor._ops.registry import kernel_op
from c128_inductor.kernels.common.table import Sequences
from c128_inductor.kernels.planning.chunks import torch as chunks_torch
from c128_inductor.kernels.planning.chunks.inputs import Inputs as ChunksInputs
from c128_inductor.kernels.planning.plan import torch as plan_torch
from c128_inductor.kernels.planning.plan.inputs import Inputs as PlanInputs


@kernel_op(
    "plan",
    PlanInputs,
    "(Tensor offsets, Tensor? lengths, SymInt rows, int ratio, str? backend=None, "
    'str name="offsets") -> Tensor table',
)
def plan(inputs: PlanInputs) -> Tensor:
    offsets = inputs.offsets
    return offsets.new_empty(offsets.shape[0] - 1, len(Sequences._fields), dtype=torch.int32)


plan.decomposition(plan_torch.formula)


@kernel_op(
    "chunks",
    ChunksInputs,
    "(Tensor offsets, SymInt chunk_size, SymInt tokens, SymInt rows, str? backend=None) "
    "-> (Tensor lengths, Tensor chunk_offsets, Tensor indices)",
)
def chunks(inputs: ChunksInputs, *, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets, bounds = inputs.offsets, inputs.offsets.shape[0]
    return offsets.new_empty(bounds - 1), offsets.new_empty(bounds), offsets.new_empty(rows, 2)


chunks.decomposition(chunks_torch.formula)
