"""Ordinary attention in plain PyTorch.

q, out            [N, H, D]
k, v              [M, G, D]   q's dtype; G divides H, and head h reads `h // (H / G)`
table, kv_table   [B, 5]      of the queries and of the keys; `query_row`, `length`, `position`
sink              [H]         any floating dtype, or None
lse               [N, H]      fp32, or fp64 for fp64; 0 in padding

With `causal`, a query sees the keys of its sequence whose position is at most its own, and less
than `window` before it. A position may be negative. Without `causal` it sees them all. A query
that sees no key has an `out` of zero, and its sink or -inf as its `lse`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import blocks, widen
from c128_inductor.kernels.common.table import Sequences


def declines(q: Tensor, *inputs: object) -> str | None:
    return None


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    *,
    out: Tensor,
    lse: Tensor,
) -> None:
    attention = Attention(q, k, v, table, kv_table, sink, causal, window, scale)
    out.zero_()
    lse.zero_()
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys in attention.blocks():
            out[rows], lse[rows] = Block(attention, rows, keys).results()


def backward(
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor,
    kv_table: Tensor,
    sink: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    *,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_sink: Tensor | None,
) -> None:
    """Recomputes the softmax, which is more exact than reading the rounded `out` and `lse`."""
    attention = Attention(q, k, v, table, kv_table, sink, causal, window, scale)
    k_sum, v_sum, sink_sum = (lse.new_zeros(shape) for shape in (k.shape, v.shape, q.shape[1:2]))
    grad_q.zero_()
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys in attention.blocks():
            grad_q[rows], of_k, of_v, of_sink = Block(attention, rows, keys).gradients(
                grad_out[rows], None if grad_lse is None else grad_lse[rows]
            )
            k_sum[keys] += of_k
            v_sum[keys] += of_v
            sink_sum += of_sink
    for grad, total in (grad_k, k_sum), (grad_v, v_sum), (grad_sink, sink_sum):
        if grad is not None:
            grad.copy_(total)


@dataclass
class Attention:
    """A call's inputs."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    kv_table: Tensor
    sink: Tensor | None
    causal: bool
    window: int | None
    scale: float

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        """Rows of q that cover every sequence, each with rows of k that hold all they see."""
        for (row, length), (key_row, keys) in self._extents():
            for block in blocks(length, self.q.shape[1] * keys, self.q.device):
                yield slice(row + block.start, row + block.stop), slice(key_row, key_row + keys)

    def _extents(self) -> Iterator[tuple[list[int], list[int]]]:
        """First rows and counts. To tell the sequences apart on a GPU, the host would wait."""
        if self.q.is_cpu:
            yield from zip(self.table[:, :2].tolist(), self.kv_table[:, :2].tolist(), strict=True)
        else:
            yield [0, len(self.q)], [0, len(self.k)]


class Block:
    """The formula, for n rows of q and m rows of k. Each query has m + 1 logits: keys and sink.

    Per-query tensors are `[G, H / G, n, ...]`, and per-key ones `[G, m, D]`.
    """

    def __init__(self, attention: Attention, rows: slice, keys: slice) -> None:
        self.attention = attention
        self._find_keys(rows, keys)
        self.query = self._by_head(attention.q[rows]) * attention.scale
        self.keys, self.values = (
            widen(x[keys]).transpose(0, 1) for x in (attention.k, attention.v)
        )

        sink = attention.sink
        if sink is None:
            sink = self.query.new_full(attention.q.shape[1:2], -torch.inf)
        sink = self._by_head(sink.to(self.query.dtype)[None, :, None])
        # `_mix` drops a value's NaN, so it takes this way to the queries that see it.
        poison = (0 * self.values).sum(-1)[:, None, None]
        self.logits = self._with_sink(_dots(self.query, self.keys) + poison, sink, -torch.inf)
        # The clamp lets a sink of +inf take all the weight, and gives a sink of -inf that of a
        # query without keys. Softmax would give NaN for both.
        limits = torch.finfo(self.logits.dtype)
        weights = self.logits.clamp(limits.min, limits.max).softmax(-1)
        self.weights = weights.where(self.visible, 0)

    def results(self) -> tuple[Tensor, Tensor]:
        lse = self.logits.logsumexp(-1, keepdim=True).where(self.live, 0)
        return _by_token(_mix(self.weights, self.values)), _by_token(lse).squeeze(-1)

    def gradients(self, grad_out: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
        """Of the block's q, k and v, and of the sink."""
        grad_out = self._by_head(grad_out)
        grad_weights = self._with_sink(_dots(grad_out, self.values), grad_out.new_zeros(1), 0)
        shift = (self.weights * grad_weights).sum(-1, keepdim=True)
        if grad_lse is not None:
            shift = shift - self._by_head(grad_lse[..., None])
        grad_logits = (self.weights * (grad_weights - shift)).where(self.visible, 0)
        return (
            _by_token(_mix(grad_logits, self.keys)) * self.attention.scale,
            _spread(grad_logits, self.query),
            _spread(self.weights, grad_out),
            grad_logits[..., -1].sum(-1).flatten(),
        )

    def _find_keys(self, rows: slice, keys: slice) -> None:
        attention, device = self.attention, self.attention.q.device
        row = torch.arange(rows.start, rows.stop, device=device)[..., None]
        # Sequence 0 is an empty one, for the rows before the first.
        tables = [F.pad(x.long(), (0, 0, 1, 0)) for x in (attention.table, attention.kv_table)]
        sequence = torch.searchsorted(tables[0][:, 0].contiguous(), row, right=True) - 1
        own, other = (Sequences(*table[sequence].unbind(-1)) for table in tables)

        index = row - own.query_row
        key_index = torch.arange(keys.start, keys.stop, device=device) - other.query_row
        self.live = index < own.length
        seen = self.live & (key_index >= 0) & (key_index < other.length)
        if attention.causal:
            back = (own.position + index) - (other.position + key_index)
            seen = seen & (back >= 0)
            if attention.window is not None:
                seen = seen & (back < attention.window)
        self.visible = torch.cat([seen, self.live], dim=-1)

    def _by_head(self, x: Tensor) -> Tensor:
        groups = self.attention.k.shape[1]
        return widen(x).transpose(0, 1).unflatten(0, (groups, x.shape[1] // groups))

    def _with_sink(self, of_keys: Tensor, of_sink: Tensor, hidden: float) -> Tensor:
        of_sink = of_sink.expand(*of_keys.shape[:-1], 1)
        return torch.cat([of_keys, of_sink], dim=-1).where(self.visible, hidden)


def _by_token(x: Tensor) -> Tensor:
    return x.flatten(0, 1).transpose(0, 1)


def _dots(per_query: Tensor, per_key: Tensor) -> Tensor:
    return per_query @ per_key.mT[:, None]


def _mix(per_logit: Tensor, per_key: Tensor) -> Tensor:
    return _of_keys(per_logit) @ _finite(per_key)[:, None]


def _spread(per_logit: Tensor, per_query: Tensor) -> Tensor:
    """`[m, G, D]`: for each key, the sum over the queries and heads that read it."""
    return (_of_keys(per_logit).flatten(1, 2).mT @ _finite(per_query).flatten(1, 2)).transpose(0, 1)


def _of_keys(per_logit: Tensor) -> Tensor:
    return per_logit.narrow(-1, 0, per_logit.shape[-1] - 1)


def _finite(x: Tensor) -> Tensor:
    """Keeps `0 * NaN` out of other sequences. A NaN still reaches its own through the logits."""
    return x.nan_to_num(0, 0, 0)
