"""The positions of a batch's tokens and entries, and RoPE, which rotates by them."""

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Jagged
from c128_inductor._checks import (
    FLOATS,
    MAX_ROWS,
    check_int32,
    check_rotary_width,
    check_shape,
    check_tensor,
    show,
)
from c128_inductor._compat import as_text, dispatch_is_idle, expect_true, fail
from c128_inductor._functional.once import check_once
from c128_inductor.kernels.common.formulas import arithmetic_dtype, rotate


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor, *, inverse: bool = False) -> Tensor:
    """Rotate adjacent pairs of the last P channels: `(a, b) -> (a·cos - b·sin, a·sin + b·cos)`.

    `cos` and `sin` end in `P / 2`, have as many dimensions as `x`, and broadcast to it.
    `inverse` negates `sin`.
    """
    check_once(_check_rope, x, cos, sin)
    if x.is_nested:
        form, dims = Jagged("x", x), ["*"] * (x.dim() - 3) + ["D"]
        x, cos, sin = (form.pack(n, t, *dims) for n, t in [("x", x), ("cos", cos), ("sin", sin)])
        return form.unpack(apply_rope(x, cos, sin, inverse=inverse))

    dtype = arithmetic_dtype(x.dtype)
    cos, sin = cos.to(dtype), (-sin if inverse else sin).to(dtype)
    if dispatch_is_idle((x, cos, sin)):
        return _rotated_copy(x, cos, sin)
    return rotate(x.to(dtype), cos, sin).to(x.dtype)


def _check_rope(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """The shapes of NestedTensors are checked once they are packed."""
    check_tensor("x", x, FLOATS)
    check_tensor("cos", cos, FLOATS, x.device)
    check_tensor("sin", sin, FLOATS, x.device)
    if x.is_nested:
        return
    check_shape("x", x, ["*"] * (x.dim() - 1) + ["D"])
    check_shape("cos", cos, ["*"] * (x.dim() - 1) + ["P / 2"], " to have the dimensions of x")
    check_shape("sin", sin, cos.shape, " as cos has")
    for size, full in zip(cos.shape[:-1], x.shape, strict=False):
        if not expect_true((size == 1) | (size == full)):
            fail(ValueError, f"cos must broadcast to x, got {show(cos.shape)} and {show(x.shape)}")
    check_rotary_width(cos.shape[-1], x.shape[-1])


def _rotated_copy(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The bits of `rotate` in half its launches, for an eager call that needs no gradient."""
    out, count = x.clone(memory_format=torch.contiguous_format), cos.shape[-1]
    pairs = out.narrow(-1, x.shape[-1] - 2 * count, 2 * count).view(*x.shape[:-1], count, 2)
    a_cos, b_cos = (pairs * cos.unsqueeze(-1)).unbind(-1)
    a_sin, b_sin = (pairs * sin.unsqueeze(-1)).unbind(-1)
    a, b = pairs.unbind(-1)
    torch.sub(a_cos, b_sin, out=a)
    torch.add(a_sin, b_cos, out=b)
    return out


def entry_offsets(offsets: Tensor | Batch, ratio: int) -> Tensor:
    """`[B + 1]`: the row at which each sequence's entries start, then their count.

    `offsets` may also be a `Batch`, or a NestedTensor of tokens.
    """
    check_int32("ratio", ratio, 1)
    if isinstance(offsets, Batch):
        return offsets._entry_offsets(ratio)
    if isinstance(offsets, Tensor) and offsets.is_nested:
        return Jagged("offsets", offsets).batch._entry_offsets(ratio)
    return Batch(offsets, MAX_ROWS, ratios=())._entry_offsets(ratio)


def positions(offsets: Tensor | Batch, rows: int | None = None) -> Tensor:
    """`[rows]`: each row's position in its sequence, and 0 for padding.

    A `Batch` knows its rows. So does a NestedTensor of tokens, which gives a NestedTensor `[B, j]`.
    """
    if isinstance(offsets, Tensor) and offsets.is_nested:
        form = Jagged("offsets", offsets)
        return form.unpack(positions(form.batch, rows))
    if not isinstance(offsets, Batch):
        if rows is None:
            fail(TypeError, "rows must be given with a tensor of offsets, got None")
        offsets = Batch(offsets, rows)
    if rows is not None and not expect_true(rows == offsets.rows):
        fail(ValueError, f"rows must be the batch's {as_text(offsets.rows)}, got {as_text(rows)}")
    return offsets._locate()[0].to(offsets.offsets.dtype)


def entry_positions(batch: Batch, ratio: int) -> Tensor:
    """For each row that `compress` returns for `batch`, the position of its group's first token."""
    if not isinstance(batch, Batch):
        fail(TypeError, f"batch must be a c128.Batch, got {type(batch).__name__}")
    check_int32("ratio", ratio, 1)
    return batch._entry_positions(ratio).to(batch.offsets.dtype)
