"""On the CPU, replaces the compressor by its formula, which Inductor fuses with its neighbours."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import config, ir, lowering
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, register_graph_pattern
from torch._inductor.virtualized import V, ops
from torch.fx.experimental.symbolic_shapes import statically_known_true

from c128_inductor._ops.compressor import compress_backward, compress_forward
from c128_inductor._ops.registry import Arguments, KernelOp
from c128_inductor.kernels.compressor.compress import torch as pooling
from c128_inductor.kernels.compressor.compress.inputs import Inputs
from c128_inductor.kernels.compressor.shared import torch_pooling

_FP32 = torch.float32

# Rows that a pass of the pooling loop takes side by side, which hides the latency of `_exp`.
# With one the loop is a fifth slower on AVX2, and eight gain nothing.
_ROWS_AT_ONCE = 4

# The constants of `_exp`. Its relative error is under 2e-7 · (1 - x) down to x = -16. It grows
# below that, where the absolute error is under 1e-12.
_DEGREE, _DOUBLINGS = 6, 6

Index = list[Any]  # of sympy expressions
Rows = list[tuple[int, Any]]  # each a half of the span, and a row in that
Value = Any  # of Inductor's `ops`


def serves(op: KernelOp, arguments: Arguments) -> bool:
    """Whether a compiled call becomes loops. One with a forced backend gets that backend."""
    return op in _FORMULAS and arguments.inputs.kv.is_cpu and arguments.backend is None


def register() -> None:
    for op, replacement in _FORMULAS.items():
        _register(op, replacement)
    pool = torch.ops.c128_loops.pool.default
    lowering.register_lowering(pool, type_promotion_kind=None)(_lower_pool)


def _register(op: KernelOp, replacement: Callable[..., Any]) -> None:
    def applies(match: Match) -> bool:
        return serves(op, op.bind(torch.fx.map_arg(match.args, lambda x: x.meta["val"])))

    def traced(*args: Any) -> Any:
        return op.apply(replacement, *args)

    def replace(match: Match, *args: Any) -> None:
        match.replace_by_example(traced, list(args), run_functional_passes=False)

    pattern = CallFunctionVarArgs(op.overload)
    register_graph_pattern(pattern, applies, pass_dict=pass_patterns[0])(replace)


def _forward(inputs: Inputs, *, rows: int) -> Tensor:
    kv, score, ape = inputs.kv, inputs.score, inputs.ape
    groups = pooling.groups(inputs, rows)
    pool = _formula if kv.dtype == torch.float64 else _pool
    return pool(_indexable(kv), _indexable(score), ape, *groups).to(inputs.entries_dtype)


def _backward(inputs: Inputs, *, grad_entries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    kv, score, ape, overlap = inputs.kv, inputs.score, inputs.ape, inputs.overlap
    ratio, entries = ape.shape[0], grad_entries.shape[0]
    members, present = pooling.groups(inputs, entries)
    spans = pooling.spans(_indexable(kv), _indexable(score), ape, members, present)
    of_kv, of_score = torch_pooling.pool_gradients(grad_entries, *spans)

    # Each row, or each half of one, looks itself up among the members, since scattering gradients
    # would not fuse.
    rows = torch.arange(kv.shape[0], device=kv.device)
    halves = [
        _find_member(rows, members.where(present, -1), half, ratio) for half in range(1 + overlap)
    ]
    entry, member, found = (torch.stack(column, dim=1) for column in zip(*halves, strict=True))
    grad_kv, grad_score = (
        _indexable(x)[entry, member].where(found[..., None], 0).flatten(1)
        for x in (of_kv, of_score)
    )
    grad_ape = pooling.fold(of_score.sum(0), overlap)
    return grad_kv.to(kv.dtype), grad_score.to(score.dtype), grad_ape.to(ape.dtype)


def _find_member(
    rows: Tensor, members: Tensor, half: int, ratio: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The entry that pools each row in this half of its span, as which member, and if any does.

    It searches, since torch 2.11 can schedule a scatter before the fill of its target.
    """
    last = (half + 1) * ratio - 1
    ends = F.pad(members.select(1, last), (0, 1), value=-1).cummax(0).values
    entry = torch.searchsorted(ends, rows).clamp(max=members.shape[0])
    distance = ends[entry] - rows
    found = (distance >= 0) & (distance < ratio)
    return entry.where(found, 0), (last - distance).where(found, 0), found


def _indexable(x: Tensor) -> Tensor:
    """`x`, with a row for unused indices to point at even if the batch is empty."""
    one_more_row = (0, 0) * (x.dim() - 1) + (0, 1)
    return x if statically_known_true(x.shape[0] > 0) else F.pad(x, one_more_row)


def _formula(kv: Tensor, score: Tensor, ape: Tensor, members: Tensor, present: Tensor) -> Tensor:
    return torch_pooling.pool(*pooling.spans(kv, score, ape, members, present))


# The formula in fp32, as one node with its own lowering. If it were traced, Inductor would store
# the result of an expression as long as `_exp` and not fuse it.
_pool = torch.library.custom_op("c128_loops::pool", _formula, mutates_args=())


@_pool.register_fake
def _(kv: Tensor, score: Tensor, ape: Tensor, members: Tensor, present: Tensor) -> Tensor:
    return kv.new_empty(members.shape[0], ape.numel() // members.shape[1], dtype=_FP32)


def _lower_pool(
    kv: ir.TensorBox,
    score: ir.TensorBox,
    ape: ir.TensorBox,
    members: ir.TensorBox,
    present: ir.TensorBox,
) -> ir.TensorBox:
    """Two loops over each span's rows: for the largest logit, and for the softmax's two sums."""
    kv, score, ape = (lowering.to_dtype(x, _FP32) for x in (kv, score, ape))
    for x in ape, members, present:  # these are read again and again, and are small
        x.realize()
    entries, span = members.get_size()
    span, ratio = map(V.graph.sizevars.guard_int, (span, ape.get_size()[0]))
    halves, step = span // ratio, math.gcd(ratio, _ROWS_AT_ONCE)
    device, size = kv.get_device_or_error(), [entries, kv.get_size()[1] // halves]

    def reduce(kind: Any, combine: Any, of_rows: Callable[[Index, Rows], list[Value]]) -> Any:
        def turn(index: Index, turns: Index) -> Value:
            rows = [(half, turns[0] * step + i) for half in range(halves) for i in range(step)]
            return functools.reduce(combine, of_rows(index, rows))

        with config.patch(unroll_reductions_threshold=1):  # more copies are slow to compile
            result = ir.Reduction.create(device, _FP32, _FP32, turn, size, [ratio // step], kind)
        result.realize()
        return result.make_loader()

    def read(x: ir.TensorBox, index: Index, half: int, row: Any, absent: float) -> Value:
        entry, channel = index
        member = [entry, half * ratio + row]
        source_row = ops.indirect_indexing(
            members.make_loader()(member), x.get_size()[0], wrap_neg=False
        )
        value = x.make_loader()([source_row, half * size[1] + channel])
        if half == halves - 1:  # an entry's own group, which is present if the entry is
            return value
        return ops.where(present.make_loader()(member), value, _constant(absent))

    def logits(index: Index, rows: Rows) -> list[Value]:
        return [
            read(score, index, half, row, -math.inf)
            + ape.make_loader()([row, half * size[1] + index[1]])
            for half, row in rows
        ]

    def terms(index: Index, rows: Rows) -> list[Value]:
        finite_max = ops.maximum(max_logit(index), _constant(torch.finfo(_FP32).min))
        return _exp([logit - finite_max for logit in logits(index, rows)])

    def products(index: Index, rows: Rows) -> list[Value]:
        pairs = zip(terms(index, rows), rows, strict=True)
        return [term * read(kv, index, *row, 0) for term, row in pairs]

    max_logit = reduce("max", ops.maximum, logits)
    total, weighted = (reduce("sum", ops.add, of_rows) for of_rows in (terms, products))

    def entry(index: Index) -> Value:
        # The largest logit's term is 1, so the total is less only where all logits are -inf.
        pooled = weighted(index) / ops.maximum(total(index), _constant(1))
        return ops.where(present.make_loader()([index[0], span - 1]), pooled, _constant(0))

    return ir.Pointwise.create(device=device, dtype=_FP32, inner_fn=entry, ranges=size)


def _exp(xs: list[Value]) -> list[Value]:
    """e^x for each x <= 0, in plain arithmetic. Inductor's own `exp` is a call into a library,
    and torch 2.14 passes the usual trick with an exponent's bits through memory.

    A Taylor series gives g = e^(-x / 2^k) - 1, and g² + 2g doubles its exponent. All of it is
    positive, so nothing cancels, and an overflow gives the right result, zero.
    """
    *rest, top = (
        _constant((-(0.5**_DOUBLINGS)) ** n / math.factorial(n)) for n in range(1, _DEGREE + 1)
    )
    gs = [top] * len(xs)
    for coefficient in reversed(rest):
        gs = [ops.fma(g, x, coefficient) for g, x in zip(gs, xs, strict=True)]
    gs = [g * x for g, x in zip(gs, xs, strict=True)]
    for _ in range(_DOUBLINGS):
        gs = [ops.fma(g, g, g + g) for g in gs]
    return [_constant(1) / (g + _constant(1)) for g in gs]


def _constant(value: float) -> Value:
    return ops.constant(float(value), _FP32)


_FORMULAS: dict[KernelOp, Callable[..., Any]] = {
    compress_forward: _forward,
    compress_backward: _backward,
}
