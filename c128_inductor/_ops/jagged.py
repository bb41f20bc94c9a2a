"""The inner ops of `jagged_attention`: packed tensors and two tables in, no checks of arguments.

Exported programs hold these schemas, so they change only by trailing arguments with defaults.
"""

from typing import Any

from torch import Tensor

from c128_inductor._ops.registry import differentiate, empty_gradients, kernel_op
from c128_inductor.kernels.attention.jagged import torch as definition
from c128_inductor.kernels.common.formulas import arithmetic_dtype

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor table, Tensor kv_table, Tensor? sink, bool causal, "
    "int? window, float scale, str? backend=None"
)


@kernel_op("jagged_forward", "attention/jagged", f"({_INPUTS}) -> (Tensor out, Tensor lse)")
def jagged_forward(q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=arithmetic_dtype(q.dtype))


@jagged_forward.decomposition
def _(backend: str | None, **inputs: Any) -> tuple[Tensor, Tensor]:
    call = definition.Attention(**inputs)
    block = definition.Block(call, slice(0, call.q.shape[0]), slice(0, call.k.shape[0]))
    out, lse = block.results()
    return out.to(call.q.dtype).contiguous(), lse.contiguous()


@kernel_op(
    "jagged_backward",
    "attention/jagged",
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_INPUTS}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor? grad_sink)",
)
def jagged_backward(
    q: Tensor, k: Tensor, v: Tensor, sink: Tensor | None, **_: Any
) -> tuple[Any, ...]:
    return empty_gradients(q, k, v, sink)


differentiate(jagged_forward, jagged_backward)
