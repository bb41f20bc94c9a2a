"""Ordinary attention in plain PyTorch."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.attention.jagged.inputs import Inputs
from c128_inductor.kernels.common.formulas import blocks, widen
from c128_inductor.kernels.common.table import Sequences


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> tuple[Tensor, Tensor]:
    out, lse = Block(inputs, slice(0, inputs.q.shape[0]), slice(0, inputs.k.shape[0])).results()
    return out.to(inputs.q.dtype).contiguous(), lse.contiguous()


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    out.zero_()
    lse.zero_()
    with torch.autocast(inputs.q.device.type, enabled=False):
        for rows, keys in _blocks(inputs):
            out[rows], lse[rows] = Block(inputs, rows, keys).results()


def backward(
    inputs: Inputs,
    *,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_sink: Tensor | None,
) -> None:
    """Recomputes the softmax, which is more exact than reading the rounded `out` and `lse`."""
    k_sum, v_sum = lse.new_zeros(grad_k.shape), lse.new_zeros(grad_v.shape)
    sink_sum = lse.new_zeros(lse.shape[1])
    grad_q.zero_()
    with torch.autocast(inputs.q.device.type, enabled=False):
        for rows, keys in _blocks(inputs):
            grad_q[rows], of_k, of_v, of_sink = Block(inputs, rows, keys).gradients(
                grad_out[rows], None if grad_lse is None else grad_lse[rows]
            )
            k_sum[keys] += of_k
            v_sum[keys] += of_v
            sink_sum += of_sink
    for grad, total in (grad_k, k_sum), (grad_v, v_sum), (grad_sink, sink_sum):
        if grad is not None:
            grad.copy_(total)


def _blocks(inputs: Inputs) -> Iterator[tuple[slice, slice]]:
    """Rows of q that cover every sequence, each with rows of k that hold all they see."""
    for (row, length), (key_row, keys) in _extents(inputs):
        for block in blocks(length, inputs.q.shape[1] * keys, inputs.q.device):
            yield slice(row + block.start, row + block.stop), slice(key_row, key_row + keys)


def _extents(inputs: Inputs) -> Iterator[tuple[list[int], list[int]]]:
    """First rows and counts. To tell the sequences apart on a GPU, the host would wait."""
    if inputs.q.is_cpu:
        yield from zip(inputs.table[:, :2].tolist(), inputs.kv_table[:, :2].tolist(), strict=True)
    else:
        yield [0, len(inputs.q)], [0, len(inputs.k)]


class Block:
    """The formula, for n rows of q and m rows of k. Each query has m + 1 logits: keys and sink.

    Per-query tensors are `[G, H / G, n, ...]`, and per-key ones `[G, m, D]`.
    """

    def __init__(self, inputs: Inputs, rows: slice, keys: slice) -> None:
        self.inputs = inputs
        self._find_keys(rows, keys)
        self.query = self._by_head(inputs.q[rows]) * inputs.scale
        self.keys, self.values = (widen(x[keys]).transpose(0, 1) for x in (inputs.k, inputs.v))

        sink = inputs.sink
        if sink is None:
            sink = self.query.new_full(inputs.q.shape[1:2], -torch.inf)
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
            _by_token(_mix(grad_logits, self.keys)) * self.inputs.scale,
            _spread(grad_logits, self.query),
            _spread(self.weights, grad_out),
            grad_logits[..., -1].sum(-1).flatten(),
        )

    def _find_keys(self, rows: slice, keys: slice) -> None:
        inputs, device = self.inputs, self.inputs.q.device
        row = torch.arange(rows.start, rows.stop, device=device)[..., None]
        # Sequence 0 is an empty one, for the rows before the first.
        tables = [F.pad(x.long(), (0, 0, 1, 0)) for x in (inputs.table, inputs.kv_table)]
        sequence = torch.searchsorted(tables[0][:, 0].contiguous(), row, right=True) - 1
        own, other = (Sequences(*table[sequence].unbind(-1)) for table in tables)

        index = row - own.query_row
        key_index = torch.arange(keys.start, keys.stop, device=device) - other.query_row
        self.live = index < own.length
        seen = self.live & (key_index >= 0) & (key_index < other.length)
        if inputs.causal:
            back = (own.position + index) - (other.position + key_index)
            seen = seen & (back >= 0)
            if inputs.window is not None:
                seen = seen & (back < inputs.window)
        self.visible = torch.cat([seen, self.live], dim=-1)

    def _by_head(self, x: Tensor) -> Tensor:
        groups = self.inputs.k.shape[1]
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
