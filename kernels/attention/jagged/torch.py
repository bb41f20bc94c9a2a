"""Ordinary attention in plain PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.attention.jagged.inputs import Backward, Inputs
from c128_inductor.kernels.attention.mods.torch import ModLogits
from c128_inductor.kernels.attention.shared.torch_logits import Logits
from c128_inductor.kernels.attention.shared.torch_softmax import Softmax, finite, sink_logits
from c128_inductor.kernels.common.formulas import blocks, sum_rows, widen
from c128_inductor.kernels.common.table import Sequences, Tokens
from c128_inductor.kernels.common.visible import Visible


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    out, lse = Block(inputs, slice(0, inputs.q.shape[0]), Rows.of(inputs), {}).results()
    return out.to(inputs.q.dtype).contiguous(), lse.contiguous()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.zero_()
    with torch.autocast(inputs.q.device.type, enabled=False):
        for block in _blocks(inputs, {}):
            out[block.rows], lse[block.rows] = block.results()


@Backward.launcher
def backward(inputs: Inputs, tensors: Backward) -> None:
    """Recomputes the softmax, which is more exact than reading the rounded `out` and `lse`."""
    lse = tensors.lse
    k_sum, v_sum = lse.new_zeros(inputs.k.shape), lse.new_zeros(inputs.v.shape)
    sink_terms = lse.new_zeros(lse.shape)
    learned = [number for number, needs in enumerate(inputs.needs_grad_captured) if needs]
    wide = torch.float64 if lse.is_cpu else lse.dtype  # an element may have a term for every pair
    sums = {number: lse.new_zeros(inputs.captured[number].shape, dtype=wide) for number in learned}
    tensors.grad_q.zero_()
    with torch.autocast(inputs.q.device.type, enabled=False):
        for block in _blocks(inputs, sums):
            rows = block.rows
            tensors.grad_q[rows], of_k, of_v, sink_terms[rows] = block.gradients(
                tensors.grad_out[rows], None if tensors.grad_lse is None else tensors.grad_lse[rows]
            )
            k_sum[block.key_span] += of_k
            v_sum[block.key_span] += of_v
    grads = tensors.grad_k, tensors.grad_v, tensors.grad_sink, *tensors.grad_captured
    totals = k_sum, v_sum, sum_rows(sink_terms), *sums.values()
    for grad, total in zip(grads, totals, strict=True):
        if grad is not None:
            grad.copy_(total)


class Rows(NamedTuple):
    """What the tables say of each row. All but the last are `[N, 1]`."""

    tokens: Tokens
    sequence: Tensor  # its number
    visible: Visible
    key_positions: Tensor | None  # `[M]`, for mods

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        tokens = Tokens.of(inputs.table, inputs.q.shape[0])
        # An empty sequence is put before the first, for the rows that lie before it.
        starts = F.pad(inputs.table.select(1, 0).long(), (1, 0))
        own = torch.searchsorted(starts, tokens.sequence.query_row + tokens.index, right=True) - 1
        positions = None
        if inputs.mods is not None:
            positions = Tokens.of(inputs.kv_table, inputs.k.shape[0]).position.squeeze(1)
        return cls(tokens, own - 1, _visible_keys(inputs, tokens, own), positions)


def _visible_keys(inputs: Inputs, tokens: Tokens, own: Tensor) -> Visible:
    keys = Sequences(*F.pad(inputs.kv_table.long(), (0, 0, 1, 0))[own].unbind(-1))
    start, stop = torch.zeros_like(keys.length), keys.length
    if inputs.causal:
        diagonal = tokens.position + 1 - keys.position
        stop = stop.minimum(diagonal)
        if inputs.window is not None:
            start = (diagonal - inputs.window).clamp(min=0)
    return Visible(keys.query_row + start, (stop - start).clamp(min=0).where(tokens.live, 0))


def _blocks(inputs: Inputs, sums: dict[int, Tensor]) -> Iterator["Block"]:
    """On the CPU a block lies within one sequence, so a sequence's bits do not depend on the rest
    of the batch. To tell the sequences apart on a GPU, the host would have to wait."""
    q, every = inputs.q, Rows.of(inputs)
    extents = [(0, len(q), len(inputs.k))]
    if q.is_cpu:
        queries, keys = (Sequences(*x.unbind(1)) for x in (inputs.table, inputs.kv_table))
        extents = torch.stack([queries.query_row, queries.length, keys.length], dim=1).tolist()
    for row, length, key_count in extents:
        for block in blocks(length, q.shape[1] * key_count, q.device):
            yield Block(inputs, slice(row + block.start, row + block.stop), every, sums)


class Block:
    """The formula for n rows of q, and a span of m rows of k that holds all the keys they see.

    Per-query tensors are `[G, H / G, n, ...]`, and per-key ones `[G, m, D]`.
    """

    def __init__(self, inputs: Inputs, rows: slice, every: Rows, sums: dict[int, Tensor]) -> None:
        self.rows, self.groups = rows, inputs.k.shape[1]
        self.key_span, seen = every.visible[rows].among(inputs.k.shape[0])
        self.keys, self.values = (
            widen(x[self.key_span]).transpose(0, 1) for x in (inputs.k, inputs.v)
        )
        q = widen(inputs.q[rows])
        self.query, sink = self._by_head(q), self._by_head(sink_logits(inputs.sink, q)[None])
        # `_sum_keys` drops a NaN in a value, so this gives it to the queries that see the value.
        nan_in_value = (0 * self.values).sum(-1)[:, None, None]
        dots = _dots(self.query, self.keys) + nan_in_value
        if inputs.mods is None or every.key_positions is None:
            logits = Logits(dots, seen, inputs)
        else:
            indices = {
                "b": every.sequence[rows],
                "h": self._by_head(torch.arange(q.shape[1], device=q.device)[None, :, None]),
                "q_idx": every.tokens.position[rows],
                "kv_idx": every.key_positions[self.key_span],
            }
            logits = ModLogits(dots, seen, inputs, inputs.mods, inputs.captured, indices, sums)
        self.softmax = Softmax(logits, sink, every.tokens.live[rows])

    def results(self) -> tuple[Tensor, Tensor]:
        out = _sum_keys(self.softmax.weights, self.values)
        return _by_token(out), _by_token(self.softmax.lse()).squeeze(-1)

    def gradients(self, grad_out: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
        """Of the block's q, k and v, and each query's term of the sink's."""
        grad_out = self._by_head(widen(grad_out))
        grad_lse = None if grad_lse is None else self._by_head(grad_lse[..., None])
        grad_dots, grad_sink = self.softmax.gradients(_dots(grad_out, self.values), grad_lse)
        return (
            _by_token(_sum_keys(grad_dots, self.keys)),
            _sum_queries(grad_dots, self.query),
            _sum_queries(self.softmax.weights, grad_out),
            _by_token(grad_sink).squeeze(-1),
        )

    def _by_head(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).unflatten(0, (self.groups, x.shape[1] // self.groups))


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


def _dots(per_query: Tensor, per_key: Tensor) -> Tensor:
    return per_query @ per_key.mT[:, None]


def _sum_keys(weights: Tensor, per_key: Tensor) -> Tensor:
    return weights @ finite(per_key)[:, None]


def _sum_queries(weights: Tensor, per_query: Tensor) -> Tensor:
    """`[m, G, D]`: for each key, the sum over the queries and heads that read it."""
    return (weights.flatten(1, 2).mT @ finite(per_query).flatten(1, 2)).transpose(0, 1)
