"""Pools each sequence of a batch into one row, in ATen ops that never make the host wait."""

from typing import Literal, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import form_of
from c128_inductor._checks import FLOATS, check_no_tangent, check_tensor
from c128_inductor._compat import assume, fail, is_dynamic, is_exporting
from c128_inductor._functional.binding import bind
from c128_inductor.kernels.common.formulas import widen
from c128_inductor.kernels.common.table import Sequences

Reduction = Literal["sum", "mean", "max", "first", "last"]
_REDUCTIONS = get_args(Reduction)

# One thread adds up a channel of this many rows, and then one adds up a sequence's chunks. Without
# chunks a long sequence would leave most of a GPU idle, and its rounding errors would pile up.
_CHUNK_ROWS = 64


def sequence_reduce(x: Tensor, how: Reduction, *, offsets: Tensor | Batch | None = None) -> Tensor:
    """Reduce each sequence's tokens to one row.

    Args:
        x: packed `[N, ...]`, jagged `[B, j, ...]` or dense `[B, T, ...]`. Padding is ignored.
        how: "sum", "mean", "max", "first" or "last". Tokens that tie for "max" share its gradient.
        offsets: `[B + 1]` or a `Batch`, for a packed batch.

    Returns:
        An ordinary tensor `[B, ...]` in the dtype of `x`, which is zero for an empty sequence.
        Sums are taken in fp32 or wider, in an order that only the sequence's own length decides.
    """
    offsets = bind("sequence_reduce", offsets)
    check_tensor("x", x, FLOATS)
    if not isinstance(how, str):
        fail(TypeError, f"how must be a str, got {type(how).__name__}")
    if how not in _REDUCTIONS:
        fail(ValueError, f"how must be one of {', '.join(_REDUCTIONS)}, got '{how}'")
    dims = ["*"] * (x.dim() - (2 if offsets is None else 1))
    form = form_of("x", x, dims, offsets, None)
    x = form.pack("x", x, *dims)
    check_no_tangent(x=x)

    # An empty sequence is put first, to own the rows that belong to no other.
    sequences = Sequences(*F.pad(form.batch._table().long(), (0, 0, 1, 0)).unbind(1))
    starts, lengths = sequences.query_row.contiguous(), sequences.length
    if how in ("first", "last"):
        result = _pick(x, (starts if how == "first" else starts + lengths - 1), lengths > 0)
    else:
        rows = torch.arange(x.shape[0], device=x.device)
        owner = torch.searchsorted(starts, rows, right=True) - 1
        is_token = rows < (starts + lengths)[owner]
        tokens = widen(x.where(_column(is_token, x), 0))
        if how == "max":
            result = _max(tokens, owner.where(is_token, 0), starts.shape[0])
        else:
            result = _sum(tokens, starts, lengths)
        if how == "mean":
            result = result / _column(lengths.clamp(min=1), x)
    result = result.where(_column(lengths > 0, x), 0).to(x.dtype)
    return result[torch.arange(_sequence_count(form.batch), device=x.device) + 1]


def _sequence_count(batch: Batch) -> int:
    """Export would assume that the count is not 1. Passing it through a CPU tensor hides it."""
    count = batch.offsets.shape[0] - 1
    if is_exporting() and is_dynamic(count):
        hidden = cast(int, torch.full((), count, dtype=torch.int64, device="cpu").item())
        assume(hidden >= 0)
        return hidden
    return count


def _column(values: Tensor, like: Tensor) -> Tensor:
    """One value for each row, shaped to broadcast over the other dimensions of `like`."""
    return values[(..., *[None] * (like.dim() - 1))]


def _pick(x: Tensor, rows: Tensor, exists: Tensor) -> Tensor:
    """Those of `rows` that exist. Row 0 stands in for the others, so there has to be one."""
    if is_dynamic(x.shape[0]) or x.shape[0] == 0:
        x = F.pad(x, (0, 0) * (x.dim() - 1) + (0, 1))
    return x[rows.where(exists, 0)]


def _max(x: Tensor, owner: Tensor, count: int) -> Tensor:
    # The backward counts an initial value that equals the maximum as a tie, and NaN equals nothing.
    initial = x.new_full((count, *x.shape[1:]), torch.nan)
    return initial.scatter_reduce(0, _column(owner, x).expand_as(x), x, "amax", include_self=False)


def _sum(x: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """The sum from each start to the next. `index_add` would use atomics, whose order varies."""
    bounds = torch.cat([starts, (starts + lengths).amax(0, keepdim=True)])
    counts = (bounds.diff() + _CHUNK_ROWS - 1) // _CHUNK_ROWS
    first_chunks = F.pad(counts.cumsum(0), (1, 0))
    chunks = torch.arange(x.shape[0] // _CHUNK_ROWS + bounds.shape[0], device=x.device)
    owner = torch.searchsorted(first_chunks, chunks, right=True) - 1
    chunk_starts = bounds[owner] + (chunks - first_chunks[owner]) * _CHUNK_ROWS
    for offsets in chunk_starts.minimum(bounds[-1]), first_chunks:
        x = torch.segment_reduce(x, "sum", offsets=offsets, unsafe=True)
    return x
