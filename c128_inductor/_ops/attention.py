"""The inner ops of compressed, decode, sparse and jagged attention."""

from typing import Any

import torch
from torch import Tensor

from c128_inductor._ops.flops import dot_flops, entry_pairs
from c128_inductor._ops.registry import KernelOp, kernel_op
from c128_inductor.kernels.attention.compressed import torch as compressed_torch
from c128_inductor.kernels.attention.compressed.inputs import Inputs as CompressedInputs
from c128_inductor.kernels.attention.decode import torch as decode_torch
from c128_inductor.kernels.attention.decode.inputs import Inputs as DecodeInputs
from c128_inductor.kernels.attention.jagged import torch as jagged_torch
from c128_inductor.kernels.attention.jagged.inputs import Inputs as JaggedInputs
from c128_inductor.kernels.attention.shared.torch_attention import window_sizes
from c128_inductor.kernels.attention.sparse import torch as sparse_torch
from c128_inductor.kernels.attention.sparse.inputs import Inputs as SparseInputs
from c128_inductor.kernels.common.formulas import arithmetic_dtype
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.common.table import Tokens, is_readable

_OPTIONS = (
    "Tensor? sink, Tensor? cos, Tensor? sin, int ratio, int window, float scale, "
    "float? q_norm_eps, Tensor? indices, str? backend=None"
)
_COMPRESSED = f"Tensor q, Tensor kv, Tensor? entries, Tensor table, {_OPTIONS}"
_SPARSE = (
    "Tensor q, Tensor kv, Tensor indices, Tensor table, Tensor kv_table, Tensor? sink, "
    "int value_dim, float scale, str? backend=None"
)
_JAGGED = (
    "Tensor q, Tensor k, Tensor v, Tensor table, Tensor kv_table, Tensor? sink, bool causal, "
    "int? window, float scale"
)
_MODS, _BACKEND = "str mods, Tensor[] captured", "str? backend=None"
_JAGGED_GRADS = "Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor? grad_sink"
_RESULTS = "Tensor out, Tensor lse"
_GRADIENTS = "Tensor grad_out, Tensor? grad_lse"

# As PyTorch counts its own attention: the backward computes the logits again.
_FORWARD_PRODUCTS, _BACKWARD_PRODUCTS = 2, 5


def _results(q: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    rows, heads, _ = q.shape
    lse = q.new_empty(rows, heads, dtype=arithmetic_dtype(q.dtype))
    return q.new_empty(rows, heads, channels), lse


@kernel_op(
    "attention_forward", CompressedInputs, f"({_COMPRESSED}) -> ({_RESULTS})", contiguous=["q"]
)
def attention_forward(inputs: CompressedInputs) -> tuple[Tensor, Tensor]:
    return _results(inputs.q, inputs.q.shape[2])


attention_forward.decomposition(compressed_torch.formula)
attention_forward.flops(lambda inputs: _FORWARD_PRODUCTS * _compressed_product(inputs))
attention_backward = attention_forward.gradient(
    f"({_GRADIENTS}, {_RESULTS}, {_COMPRESSED}) "
    "-> (Tensor grad_q, Tensor grad_kv, Tensor? grad_entries, Tensor? grad_sink)",
    flops=lambda inputs: _BACKWARD_PRODUCTS * _compressed_product(inputs),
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
    return _results(inputs.q, inputs.q.shape[2])


decode.decomposition(decode_torch.formula)
decode.flops(lambda inputs: _FORWARD_PRODUCTS * _decode_product(inputs))


@kernel_op("sparse_forward", SparseInputs, f"({_SPARSE}) -> ({_RESULTS})", contiguous=["q"])
def sparse_forward(inputs: SparseInputs) -> tuple[Tensor, Tensor]:
    return _results(inputs.q, inputs.value_dim)


sparse_forward.decomposition(sparse_torch.formula)
sparse_forward.flops(lambda inputs: _sparse_products(inputs, of_keys=1, of_values=1))
sparse_backward = sparse_forward.gradient(
    f"({_GRADIENTS}, {_RESULTS}, {_SPARSE}) -> (Tensor grad_q, Tensor grad_kv, Tensor? grad_sink)",
    flops=lambda inputs: _sparse_products(inputs, of_keys=3, of_values=2),
    contiguous=["grad_out", "out", "q"],
)


def _jagged_results(inputs: JaggedInputs) -> tuple[Tensor, Tensor]:
    return _results(inputs.q, inputs.v.shape[2])


def _declare_jagged(name: str, arguments: str, more_for_backward: str, grads: str) -> KernelOp:
    schema = f"({arguments}, {_BACKEND}) -> ({_RESULTS})"
    forward = kernel_op(f"{name}_forward", JaggedInputs, schema)(_jagged_results)
    forward.decomposition(jagged_torch.formula)
    forward.flops(lambda inputs: _jagged_products(inputs, of_keys=1, of_values=1))
    forward.gradient(
        f"({_GRADIENTS}, {_RESULTS}, {arguments}{more_for_backward}, {_BACKEND}) -> ({grads})",
        flops=lambda inputs: _jagged_products(inputs, of_keys=3, of_values=2),
    )
    return forward


jagged_forward = _declare_jagged("jagged", _JAGGED, "", _JAGGED_GRADS)
# This is another op only because the results of a released schema cannot change.
jagged_mod_forward = _declare_jagged(
    "jagged_mod",
    f"{_JAGGED}, {_MODS}",
    ", bool[] needs_grad_captured",
    f"{_JAGGED_GRADS}, Tensor[] grad_captured",
)


def _compressed_product(inputs: CompressedInputs) -> int:
    """The FLOPs of one product of the queries and the keys that they see."""
    pairs = _window_pairs(inputs, torch.sym_min(inputs.window, inputs.kv.shape[0]))
    if inputs.entries is not None:
        pairs += entry_pairs(inputs, inputs.entries.shape[0], inputs.indices)
    return dot_flops(inputs.q, pairs)


def _decode_product(inputs: DecodeInputs) -> int:
    pairs = _window_pairs(inputs, inputs.window)
    if inputs.pages is not None:
        pairs += entry_pairs(inputs, inputs.pages.shape[0] * PAGE_ROWS, inputs.indices)
    return dot_flops(inputs.q, pairs)


def _window_pairs(inputs: CompressedInputs | DecodeInputs, most_keys: Any) -> int:
    rows = inputs.q.shape[0]
    if not is_readable(inputs.table):
        return rows * most_keys
    return int(window_sizes(Tokens.of(inputs.table, rows), inputs.window).sum())


def _sparse_products(inputs: SparseInputs, of_keys: int, of_values: int) -> int:
    """So many products as wide as the keys, and as the values."""
    q, pairs = inputs.q, inputs.indices.numel()
    if is_readable(inputs.table):
        pairs = int(sparse_torch.visible_keys(inputs).listed(inputs.indices, 0)[1].sum())
    return 2 * pairs * q.shape[1] * (of_keys * q.shape[2] + of_values * inputs.value_dim)


def _jagged_products(inputs: JaggedInputs, of_keys: int, of_values: int) -> int:
    """So many products as wide as the keys, and as the values. A `mask_mod` saves none."""
    q, most_keys = inputs.q, inputs.k.shape[0]
    pairs: Any
    if is_readable(inputs.table):
        pairs = int(jagged_torch.Rows.of(inputs).visible.count.sum())
    elif inputs.causal and inputs.window is not None:
        pairs = q.shape[0] * torch.sym_min(inputs.window, most_keys)
    else:
        pairs = q.shape[0] * most_keys
    return 2 * pairs * q.shape[1] * (of_keys * q.shape[2] + of_values * inputs.v.shape[2])
