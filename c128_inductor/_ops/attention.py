"""The inner ops of compressed, decode and jagged attention."""

from torch import Tensor

from c128_inductor._ops.registry import kernel_op
from c128_inductor.kernels.attention.compressed import torch as compressed_torch
from c128_inductor.kernels.attention.compressed.inputs import Inputs as CompressedInputs
from c128_inductor.kernels.attention.decode import torch as decode_torch
from c128_inductor.kernels.attention.decode.inputs import Inputs as DecodeInputs
from c128_inductor.kernels.attention.jagged import torch as jagged_torch
from c128_inductor.kernels.attention.jagged.inputs import Inputs as JaggedInputs
from c128_inductor.kernels.common.formulas import arithmetic_dtype

_OPTIONS = (
    "Tensor? sink, Tensor? cos, Tensor? sin, int ratio, int window, float scale, "
    "float? q_norm_eps, Tensor? indices, str? backend=None"
)
_COMPRESSED = f"Tensor q, Tensor kv, Tensor? entries, Tensor table, {_OPTIONS}"
_JAGGED = (
    "Tensor q, Tensor k, Tensor v, Tensor table, Tensor kv_table, Tensor? sink, bool causal, "
    "int? window, float scale, str? backend=None"
)
_RESULTS = "Tensor out, Tensor lse"
_GRADIENTS = "Tensor grad_out, Tensor? grad_lse"


def _results(q: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=arithmetic_dtype(q.dtype))


@kernel_op(
    "attention_forward", CompressedInputs, f"({_COMPRESSED}) -> ({_RESULTS})", contiguous=["q"]
)
def attention_forward(inputs: CompressedInputs) -> tuple[Tensor, Tensor]:
    return _results(inputs.q)


attention_forward.decomposition(compressed_torch.formula)
attention_backward = attention_forward.gradient(
    f"({_GRADIENTS}, {_RESULTS}, {_COMPRESSED}) "
    "-> (Tensor grad_q, Tensor grad_kv, Tensor? grad_entries, Tensor? grad_sink)",
    contiguous=["grad_out", "out", "q"],
)


@kernel_op(
    "decode",
    DecodeInputs,
    "(Tensor q, Tensor window_pool, Tensor? entry_pool, Tensor table, Tensor? pages, int ring, "
    f"{_OPTIONS}) -> ({_RESULTS})",
    contiguous=["q"],
)
def decode(inputs: DecodeInputs) -> tuple[Tensor, Tensor]:
    return _results(inputs.q)


decode.decomposition(decode_torch.formula)


@kernel_op("jagged_forward", JaggedInputs, f"({_JAGGED}) -> ({_RESULTS})")
def jagged_forward(inputs: JaggedInputs) -> tuple[Tensor, Tensor]:
    return _results(inputs.q)


jagged_forward.decomposition(jagged_torch.formula)
jagged_backward = jagged_forward.gradient(
    f"({_GRADIENTS}, {_RESULTS}, {_JAGGED}) "
    "-> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor? grad_sink)"
)
