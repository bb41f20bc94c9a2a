"""The compressor for serving, whose state and plans are in SGLang's formats.

B sequences, N new tokens in all, ratio R and D channels. W is D, or 2D with `overlap`.
"""

import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._checks import (
    FLOATS,
    INDICES,
    MAX_ROWS,
    check_flag,
    check_int,
    check_int32,
    check_shape,
    check_tensor,
)
from c128_inductor._compat import as_text, expect_true, fail, is_traced
from c128_inductor._functional.provenance import record_settings, settings_of
from c128_inductor._ops.compressor import paged_decode, paged_prefill
from c128_inductor.kernels.common import table as tables
from c128_inductor.kernels.compressor.paged import planning
from c128_inductor.kernels.compressor.paged.records import (
    GROUP_BYTES,
    MAX_TOKENS,
    WRITE_BYTES,
    check_ratio,
    span_of,
)


def compress_prefill(
    kv_buffer: Tensor,
    kv_input: Tensor,
    ape: Tensor,
    plan_c: Tensor,
    plan_w: Tensor,
    *,
    overlap: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Pool the groups that the new tokens close, then store the open ones in `kv_buffer`.

    Args:
        kv_buffer: `[pages, R, 2W]`, updated in place. A row is `kv` and then `score`.
        kv_input: `[N, 2W]`, the new tokens of all sequences, at most 65,536.
        ape: `[R, W]`, in the dtype of `kv_input` or fp32.
        plan_c, plan_w: `[C, 16]` and `[*, 8]` uint8, from `plan_prefill` or from SGLang.
        overlap: an entry pools the group before its own too, as in `compress`.
        out_dtype: by default that of `out`, or else of `kv_input`.
        out: `[C, D]`, to write to. Rows that no record fills keep their values.

    Returns:
        `[C, D]`: the entry of each compress record. Without `out`, the other rows are zero.
    """
    _check_state(kv_buffer, kv_input, ape, overlap)
    _check_tokens("the row count of kv_input", kv_input.shape[0])
    _check_plan("plan_c", plan_c, "C", GROUP_BYTES, ape, overlap)
    _check_plan("plan_w", plan_w, "*", WRITE_BYTES, ape, overlap)
    result = _output(out, out_dtype, plan_c.shape[0], kv_input, overlap)
    paged_prefill(
        kv_buffer=kv_buffer,
        kv_input=kv_input,
        ape=ape,
        plan_c=plan_c,
        plan_w=plan_w,
        out=result,
        overlap=overlap,
        zero_rest=out is None,
    )
    return result


def compress_decode(
    kv_buffer: Tensor,
    kv_input: Tensor,
    ape: Tensor,
    plan_d: Tensor,
    *,
    overlap: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Store one new token of each sequence in `kv_buffer`, and pool the groups that they close.

    `kv_input` is `[B, 2W]`, and `plan_d` is `[B, 16]` uint8, from `plan_decode` or from SGLang.
    Row b of the result, `[B, D]`, is the entry that token b closes. All else is as in
    `compress_prefill`.
    """
    _check_state(kv_buffer, kv_input, ape, overlap)
    _check_plan("plan_d", plan_d, kv_input.shape[0], GROUP_BYTES, ape, overlap)
    result = _output(out, out_dtype, kv_input.shape[0], kv_input, overlap)
    paged_decode(
        kv_buffer=kv_buffer,
        kv_input=kv_input,
        ape=ape,
        plan_d=plan_d,
        out=result,
        overlap=overlap,
        zero_rest=out is None,
    )
    return result


def plan_prefill(
    seq_lens: Tensor,
    extend_lens: Tensor,
    slots: Tensor,
    *,
    num_tokens: int,
    ratio: int = 128,
    ring_size: int | None = None,
    overlap: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(plan_c, plan_w)` for `compress_prefill`, with no wait for the device.

    Args:
        seq_lens: `[B]`, each sequence's length with its new tokens.
        extend_lens: `[B]`, how many are new.
        slots: `[B]`, each sequence's own ring in the buffer. The input rows of slot -1 are skipped.
        num_tokens: the row count of `kv_input`.
        ring_size: a slot's rows in the buffer, a multiple of `ratio`. By default the least, which
            is R, or 2R with `overlap`, and allows no rollback.

    `plan_c` has `num_tokens // ratio + B` records: the groups that close, in order, then spares.
    """
    ring_size = _ring_size(ratio, ring_size, overlap)
    _check_tokens("num_tokens", num_tokens)
    _check_sequences(seq_lens, slots, ring_size, least=0)
    check_tensor("extend_lens", extend_lens, INDICES, seq_lens.device)
    check_shape("extend_lens", extend_lens, seq_lens.shape, " as seq_lens has")
    fits = (extend_lens >= 0) & ((extend_lens <= seq_lens) | (slots < 0))
    _require(fits, "extend_lens must lie between 0 and seq_lens")
    _require(extend_lens.cumsum(0) <= num_tokens, "extend_lens must add up to num_tokens at most")
    _check_distinct(slots.where(extend_lens > 0, -1))

    spare = ring_size - span_of(ratio, overlap)
    pad = min(spare + 2, ring_size) if spare else 0  # as SGLang's planner has it
    ring = {"ratio": ratio, "ring_size": ring_size, "pad": pad}
    plan_c, plan_w = planning.prefill(
        seq_lens, extend_lens, slots, num_tokens=num_tokens, overlap=overlap, **ring
    )
    settings = {"ratio": ratio, "overlap": overlap}
    return record_settings(plan_c, **settings), record_settings(plan_w, **settings)


def plan_decode(
    seq_lens: Tensor,
    slots: Tensor,
    *,
    ratio: int = 128,
    ring_size: int | None = None,
    overlap: bool = False,
) -> Tensor:
    """`plan_d` for `compress_decode`. The arguments are as for `plan_prefill`."""
    ring_size = _ring_size(ratio, ring_size, overlap)
    _check_sequences(seq_lens, slots, ring_size, least=1)
    _check_distinct(slots)
    plan_d = planning.decode(seq_lens, slots, ratio=ratio, ring_size=ring_size)
    # Its bytes do not depend on `overlap`, which only needs a ring with room for two groups.
    return record_settings(plan_d, ratio=ratio, ring_size=ring_size)


def _check_state(kv_buffer: Tensor, kv_input: Tensor, ape: Tensor, overlap: bool) -> None:
    check_flag("overlap", overlap)
    check_tensor("kv_buffer", kv_buffer, FLOATS)
    check_tensor("kv_input", kv_input, FLOATS, kv_buffer.device)
    ape_dtypes = [dtype for dtype in FLOATS if dtype in (kv_input.dtype, torch.float32)]
    check_tensor("ape", ape, ape_dtypes, kv_buffer.device)
    check_shape("ape", ape, ["R", "2D" if overlap else "D"])
    ratio, width = (operator.index(size) for size in ape.shape)  # constants of the kernel
    check_int("the row count of ape", ratio, 1)
    check_int("the column count of ape", width, 1)
    if overlap and width % 2:
        fail(ValueError, f"ape must have an even column count with overlap, got {width}")
    check_shape("kv_input", kv_input, ["N", 2 * width], " to match ape")
    check_shape("kv_buffer", kv_buffer, ["pages", ratio, 2 * width], " to match ape")
    check_int("the page count of kv_buffer", kv_buffer.shape[0], 1)
    for name, x in ("kv_buffer", kv_buffer), ("kv_input", kv_input), ("ape", ape):
        _check_needs_no_gradient(name, x)


def _check_needs_no_gradient(name: str, x: Tensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        fail(
            ValueError,
            f"{name} requires a gradient, and the paged compressor has none: call it under "
            "torch.no_grad(), or train with c128.compress",
        )


def _check_tokens(name: str, tokens: int) -> None:
    check_int(name, tokens, 0)
    if not expect_true(tokens <= MAX_TOKENS):
        fail(
            ValueError,
            f"{name} must be at most {MAX_TOKENS}, since a plan numbers tokens in 16 bits, "
            f"got {as_text(tokens)}: cut the prompt into several calls",
        )


def _check_plan(
    name: str, plan: Tensor, rows: int | str, width: int, ape: Tensor, overlap: bool
) -> None:
    """Check a plan's shape and, if one of our planners returned it, the settings that it had."""
    check_tensor(name, plan, [torch.uint8], ape.device)
    check_shape(name, plan, [rows, width])
    made, ratio = settings_of(plan), ape.shape[0]
    if made.get("ratio", ratio) != ratio:
        fail(
            ValueError,
            f"{name} must be planned with ratio={as_text(ratio)}, the row count of ape, "
            f"got ratio={as_text(made['ratio'])}",
        )
    span = span_of(ratio, overlap)
    if made.get("overlap", overlap) != overlap or made.get("ring_size", span) < span:
        fail(ValueError, f"{name} must be planned with overlap={overlap}, as this call has it")


def _output(
    out: Tensor | None, out_dtype: torch.dtype | None, rows: int, kv_input: Tensor, overlap: bool
) -> Tensor:
    if out_dtype is not None and out_dtype not in FLOATS:
        fail(TypeError, f"out_dtype must be float16, bfloat16, float32 or float64, got {out_dtype}")
    shape = rows, kv_input.shape[1] // (4 if overlap else 2)
    if out is None:
        return kv_input.new_empty(shape, dtype=out_dtype)
    check_tensor("out", out, FLOATS if out_dtype is None else [out_dtype], kv_input.device)
    check_shape("out", out, shape)
    _check_needs_no_gradient("out", out)
    return out


def _ring_size(ratio: int, ring_size: int | None, overlap: bool) -> int:
    check_flag("overlap", overlap)
    check_int("ratio", ratio, 1)
    check_ratio(ratio, overlap)
    span = span_of(ratio, overlap)
    if ring_size is None:
        return span
    check_int32("ring_size", ring_size, span)
    if ring_size % ratio:
        fail(
            ValueError,
            f"ring_size must be a multiple of {as_text(ratio)}, got {as_text(ring_size)}",
        )
    return ring_size


def _check_sequences(seq_lens: Tensor, slots: Tensor, ring_size: int, least: int) -> None:
    check_tensor("seq_lens", seq_lens, INDICES)
    check_shape("seq_lens", seq_lens, ["B"])
    check_tensor("slots", slots, INDICES, seq_lens.device)
    check_shape("slots", slots, seq_lens.shape, " as seq_lens has")
    has_ring = (slots >= -1) & (slots < MAX_ROWS // ring_size)
    _require(has_ring, "slots must be -1, or number a ring within 2**31 rows")
    fits = (slots < 0) | ((seq_lens >= least) & (seq_lens <= MAX_ROWS))
    _require(fits, f"seq_lens must be at least {least} and under 2**31")


def _check_distinct(slots: Tensor) -> None:
    """Two sequences in one ring would overwrite each other's rows."""
    ordered = slots.sort().values
    is_new = F.pad(ordered, (1, 0), value=-1).diff() != 0
    _require(is_new | (ordered < 0), "slots must not repeat, except for -1")


def _require(condition: Tensor, message: str) -> None:
    """Check values. Only a graph needs the op for that: an eager call is quicker without it."""
    (torch.ops.c128.require if is_traced(condition) else tables.require)(condition, message)
