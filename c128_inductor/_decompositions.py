"""Each op as standard ATen ops: the formula of its `torch` backend, over all rows at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor import _chunks, _ops
from c128_inductor._front_ops import COMPOSITES
from c128_inductor._kernel_op import KernelOp
from c128_inductor.kernels import table as tables
from c128_inductor.kernels.attention import torch as attention
from c128_inductor.kernels.chunks import torch as chunks
from c128_inductor.kernels.compress import torch as compress
from c128_inductor.kernels.plan import torch as plan


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that removes every op of this library.

    The program then runs where the library is not installed. Its attention takes memory for
    `N * window * D` keys and `N * H * (window + N / R)` logits, which the kernels never store.
    """
    return {
        **COMPOSITES,
        torch.ops.c128.require.default: tables.require,
        torch.ops.c128.read_size.default: Tensor.item,
        **{op.overload: _by_name(op, formula) for op, formula in _FORMULAS.items()},
    }


def _by_name(op: KernelOp, formula: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: formula(**op.bind(args))


def _plan(offsets: Tensor, lengths: Tensor | None, rows: int, ratio: int, **_: Any) -> Tensor:
    plan.check(offsets, lengths, rows)
    return plan.formula(offsets, lengths, ratio)


def _cut(offsets: Tensor, chunk_size: int, tokens: int, rows: int, **_: Any) -> tuple[Tensor, ...]:
    chunks.check(offsets, tokens)
    return tuple(x.to(offsets.dtype) for x in chunks.formula(offsets, chunk_size, rows))


def _compress(
    kv: Tensor, score: Tensor, ape: Tensor, table: Tensor, rows: int, out_dtype: str, **_: Any
) -> Tensor:
    kv, score = (F.pad(x, (0, 0, 0, 1)) for x in (kv, score))  # a spare entry reads row 0
    groups = compress.groups(table, ape.shape[0], slice(0, rows))
    return compress.formula(kv, score, ape, *groups).to(getattr(torch, out_dtype))


def _attend(backend: str | None, **inputs: Any) -> tuple[Tensor, Tensor]:
    call = attention.Attention(**inputs)
    if call.entries is not None:
        tables.require_entry_rows(call.table, call.ratio, call.entries.shape[0])
    out, lse = attention.Block(call, slice(0, call.q.shape[0])).results()
    return out.to(call.q.dtype), lse


_FORMULAS: dict[KernelOp, Callable[..., Any]] = {
    _ops.plan: _plan,
    _chunks.chunks: _cut,
    _ops.compress_forward: _compress,
    _ops.attention_forward: _attend,
}
