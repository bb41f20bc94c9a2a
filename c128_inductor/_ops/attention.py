"""The inner ops: packed tensors and a table in, no checks of arguments.

Exported programs hold these schemas, so they change only by trailing arguments with defaults.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._compat import unknown_size
from c128_inductor._ops.registry import differentiate, empty_gradients, kernel_op
from c128_inductor.kernels.attention.compressed import torch as attention
from c128_inductor.kernels.attention.decode import torch as decoding
from c128_inductor.kernels.common import table as tables
from c128_inductor.kernels.common.formulas import arithmetic_dtype
from c128_inductor.kernels.compressor.compress import torch as pooling
from c128_inductor.kernels.planning.plan import torch as planning

_ATTENTION_OPTIONS = (
    "Tensor? sink, Tensor? cos, Tensor? sin, int ratio, int window, float scale, "
    "float? q_norm_eps, Tensor? indices, str? backend=None"
)
_ATTENTION_INPUTS = f"Tensor q, Tensor kv, Tensor? entries, Tensor table, {_ATTENTION_OPTIONS}"


@kernel_op(
    "plan",
    "planning/plan",
    "(Tensor offsets, Tensor? lengths, SymInt rows, int ratio, str? backend=None) -> Tensor table",
)
def plan(offsets: Tensor, **_: Any) -> Tensor:
    return offsets.new_empty(offsets.shape[0] - 1, len(tables.Sequences._fields), dtype=torch.int32)


@plan.decomposition
def _(offsets: Tensor, lengths: Tensor | None, rows: int, ratio: int, **_: Any) -> Tensor:
    planning.check(offsets, lengths, rows)
    return planning.formula(offsets, lengths, ratio)


@kernel_op(
    "compress_forward",
    "compressor/compress",
    "(Tensor kv, Tensor score, Tensor ape, Tensor table, SymInt rows, str out_dtype, "
    "bool overlap, str? backend=None) -> Tensor entries",
)
def compress_forward(kv: Tensor, rows: int, out_dtype: str, overlap: bool, **_: Any) -> Tensor:
    """The dtype goes by name: AOTInductor in torch 2.11 hands an op the wrong ScalarType."""
    return kv.new_empty(rows, kv.shape[1] // (1 + overlap), dtype=getattr(torch, out_dtype))


@compress_forward.decomposition
def _(
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    table: Tensor,
    rows: int,
    out_dtype: str,
    overlap: bool,
    **_: Any,
) -> Tensor:
    groups = pooling.groups(table, ape.shape[0], overlap, slice(0, rows))
    kv, score = (F.pad(x, (0, 0, 0, 1)) for x in (kv, score))  # a spare entry reads row 0
    return pooling.formula(*pooling.spans(kv, score, ape, *groups)).to(getattr(torch, out_dtype))


@kernel_op(
    "compress_backward",
    "compressor/compress",
    "(Tensor grad_entries, Tensor kv, Tensor score, Tensor ape, Tensor table, bool overlap, "
    "str? backend=None) -> (Tensor grad_kv, Tensor grad_score, Tensor grad_ape)",
)
def compress_backward(kv: Tensor, score: Tensor, ape: Tensor, **_: Any) -> tuple[Any, ...]:
    return empty_gradients(kv, score, ape)


@kernel_op(
    "attention_forward",
    "attention/compressed",
    f"({_ATTENTION_INPUTS}) -> (Tensor out, Tensor lse)",
    contiguous=["q"],
)
def attention_forward(q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=arithmetic_dtype(q.dtype))


@attention_forward.decomposition
def _attend(backend: str | None, **inputs: Any) -> tuple[Tensor, Tensor]:
    call = attention.Attention(**inputs)
    if call.entries is not None:
        tables.require_entry_rows(call.table, call.ratio, call.entries.shape[0])
    out, lse = attention.Block(call, slice(0, call.q.shape[0])).results()
    return out.to(call.q.dtype), lse


@kernel_op(
    "attention_backward",
    "attention/compressed",
    f"(Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, {_ATTENTION_INPUTS}) "
    "-> (Tensor grad_q, Tensor grad_kv, Tensor? grad_entries, Tensor? grad_sink)",
    contiguous=["grad_out", "out", "q"],
)
def attention_backward(
    q: Tensor, kv: Tensor, entries: Tensor | None, sink: Tensor | None, **_: Any
) -> tuple[Any, ...]:
    return empty_gradients(q, kv, entries, sink)


@kernel_op(
    "decode",
    "attention/decode",
    "(Tensor q, Tensor window_pool, Tensor? entry_pool, Tensor table, Tensor? pages, int ring, "
    f"{_ATTENTION_OPTIONS}) -> (Tensor out, Tensor lse)",
    contiguous=["q"],
)
def decode(q: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    return attention_forward.allocate(q)


@decode.decomposition
def _(**inputs: Any) -> tuple[Tensor, Tensor]:
    paged = {x: inputs.pop(x) for x in ("window_pool", "entry_pool", "table", "pages", "ring")}
    kv, entries, table = decoding.unpaged(inputs["q"], window=inputs["window"], **paged)
    return _attend(kv=kv, entries=entries, table=table, **inputs)


@torch.library.custom_op("c128::require", mutates_args=())
def require(condition: Tensor, message: str) -> None:
    """A check of values that stays in a compiled graph, and fails there as it does in eager."""
    tables.require(condition, message)


require.register_fake(lambda condition, message: None)
torch.fx.has_side_effect(torch.ops.c128.require.default)


@torch.library.custom_op("c128::read_size", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def read_size(size: Tensor) -> int:
    """`size.item()` without the graph break. Tracing assumes only that it is not negative."""
    return int(size)


read_size.register_fake(lambda size: unknown_size())


differentiate(compress_forward, compress_backward)
differentiate(attention_forward, attention_backward)
