"""The formula of compressed attention, which decode and sparse attention share."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._compat import is_traced
from c128_inductor.kernels.attention.shared.backward import Tensors
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.attention.shared.torch_logits import Logits
from c128_inductor.kernels.attention.shared.torch_softmax import Softmax, finite, sink_logits
from c128_inductor.kernels.common.formulas import add_rows, inverse_rms, rotate, sum_rows, widen
from c128_inductor.kernels.common.table import Tokens, entry_bound, is_readable, require_entry_rows
from c128_inductor.kernels.common.visible import Visible


class Attention:
    """What all the blocks of a call share. The keys are in the dtype of the arithmetic.

    Args:
        visible: the entries that each token may see; by default those completed before it.
        value_dim: a key's value is so many of its first channels; by default all.

    Attributes:
        keys: what tokens gather: kv, the entries if they are listed, and a zero row for no key.
        entries: the entries if they are not listed, and otherwise no rows.
        window_sizes: [N, 1], how many keys each token's window holds.
    """

    def __init__(
        self,
        q: Tensor,
        kv: Tensor,
        entries: Tensor | None,
        table: Tensor,
        options: Options,
        visible: Visible | None = None,
        value_dim: int | None = None,
    ) -> None:
        self.q, self.options, self.kv_rows = q, options, kv.shape[0]
        self.tail = 0 if value_dim is None else q.shape[2] - value_dim
        gathered, self.entries = [kv], widen(kv[:0])
        if entries is not None:
            if visible is None:
                require_entry_rows(table, options.ratio, entries.shape[0])
            if options.indices is None:
                self.entries = self._padded(widen(entries))
            else:
                gathered.append(entries)
        self.keys = F.pad(widen(torch.cat(gathered)), (0, 0, 0, 1))
        self.tokens = Tokens.of(table, q.shape[0])
        self.window_sizes = window_sizes(self.tokens, options.window)
        self.visible_entries = visible or Visible.entries(self.tokens, options.ratio)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        """Fill the results, a block of rows at a time."""
        with torch.autocast(self.q.device.type, enabled=False):
            for rows in self.blocks():
                out[rows], lse[rows] = Block(self, rows).results()

    def backward(
        self, tensors: Tensors, grad_kv: Tensor | None, grad_entries: Tensor | None
    ) -> None:
        """Recomputes the softmax, which is more exact than reading the rounded `out` and `lse`."""
        key_sum, entry_sum = torch.zeros_like(self.keys), torch.zeros_like(self.entries)
        sink_terms, grad_lse = key_sum.new_empty(tensors.lse.shape), tensors.grad_lse
        with torch.autocast(self.q.device.type, enabled=False):
            for rows in self.blocks():
                block = Block(self, rows)
                tensors.grad_q[rows], of_gathered, of_entries, sink_terms[rows] = block.gradients(
                    tensors.grad_out[rows], None if grad_lse is None else grad_lse[rows]
                )
                add_rows(key_sum, block.key_rows, of_gathered)
                entry_sum[block.entry_span] += of_entries
        if self.options.indices is not None:
            entry_sum = key_sum[self.kv_rows :]
        grads = grad_kv, grad_entries, tensors.grad_sink
        for grad, total in zip(grads, (key_sum, entry_sum, sum_rows(sink_terms)), strict=True):
            if grad is not None:
                grad.copy_(total[: grad.shape[0]])

    def formula(self) -> tuple[Tensor, Tensor]:
        """The results, for all the rows at once."""
        out, lse = Block(self, slice(0, self.q.shape[0])).results()
        return out.to(self.q.dtype), lse

    def blocks(self) -> Iterator[slice]:
        _, heads, channels = self.q.shape
        indices, sizes = self.options.indices, self.window_sizes
        gathered = sizes if is_readable(sizes) else self.widest_window(slice(None))
        gathered = gathered + (0 if indices is None else indices.shape[1])
        per_token = gathered * max(heads, channels) + heads * channels
        return self.visible_entries.blocks(len(self.entries), heads, per_token)

    def widest_window(self, rows: slice) -> Any:
        """The most keys in these tokens' windows, or a bound. It is symbolic in a trace."""
        if is_readable(self.window_sizes) and len(self.window_sizes):
            return int(self.window_sizes[rows].max())
        return torch.sym_min(self.options.window, self.kv_rows)

    def _padded(self, entries: Tensor) -> Tensor:
        """On a GPU, the row count sets the order of a product's sums. So zeros follow the entries,
        up to a count that is the same for every form of a batch."""
        if entries.is_cpu or is_traced(entries):
            return entries
        rows = max(len(entries), entry_bound(self.kv_rows, self.options.ratio))
        return F.pad(entries, (0, 0, 0, rows + -rows % 8 - len(entries)))


def window_sizes(tokens: Tokens, window: int) -> Tensor:
    return (tokens.position + 1).clamp(max=window).where(tokens.live, 0)


class Block:
    """The formula for n query rows.

    Each token gathers its window and the entries that it lists. Entries that are not listed are one
    matrix for all the tokens. A query's logits are those of the gathered keys, then those entries.
    """

    def __init__(self, attention: Attention, rows: slice) -> None:
        self.options = options = attention.options.for_rows(rows)
        self.live, self.tail = attention.tokens.live[rows][..., None], attention.tail
        self.key_rows, sees_gathered = self._find_gathered(attention, rows)
        visible = attention.visible_entries[rows]
        self.entry_span, sees_entries = visible.among(attention.entries.shape[0])
        self.gathered = attention.keys[self.key_rows]
        self.entries = attention.entries[self.entry_span]

        self.normed_q = widen(attention.q[rows])
        if options.q_norm_eps is not None:
            self.inverse_rms = inverse_rms(self.normed_q, options.q_norm_eps)
            self.normed_q = self.normed_q * self.inverse_rms
        self.query = self._rotate(self.normed_q, +1)

        seen = torch.cat([sees_gathered, sees_entries], dim=1).unsqueeze(1)
        sink = sink_logits(options.sink, self.query)
        self.softmax = Softmax(Logits(self._dot_keys(self.query), seen, options), sink, self.live)

    def results(self) -> tuple[Tensor, Tensor]:
        out = self._rotate(self._sum_keys(self.softmax.weights), -1)
        out = out[..., : -self.tail] if self.tail else out
        return out.where(self.live, 0), self.softmax.lse().squeeze(-1)

    def gradients(self, grad_out: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
        """Of the block's q, its gathered keys, its span of entries, and each query's sink."""
        grad_out = F.pad(grad_out, (0, self.tail)) if self.tail else grad_out
        grad_out = self._rotate(widen(grad_out), +1)
        grad_lse = None if grad_lse is None else grad_lse[..., None]
        grad_dots, grad_sink = self.softmax.gradients(self._dot_keys(grad_out), grad_lse)

        grad_q = self._rotate(self._sum_keys(grad_dots), -1)
        if self.options.q_norm_eps is not None:
            along_q = self.normed_q * (grad_q * self.normed_q).mean(-1, keepdim=True)
            grad_q = (grad_q - along_q) * self.inverse_rms

        # A key is also its value. The terms of both roles are stacked along the heads and summed.
        of_gathered, of_entries = self._split(torch.cat([grad_dots, self.softmax.weights], dim=1))
        vectors = torch.cat([self.query, grad_out], dim=1)
        return (
            grad_q.where(self.live, 0),
            of_gathered.mT @ vectors,
            of_entries.flatten(0, 1).T @ finite(vectors).flatten(0, 1),
            grad_sink.squeeze(-1),
        )

    def _find_gathered(self, attention: Attention, rows: slice) -> tuple[Tensor, Tensor]:
        """The rows of `attention.keys` that each token gathers, and which of them it sees."""
        tokens = attention.tokens
        back = torch.arange(attention.widest_window(rows), device=attention.q.device)
        key_rows = tokens.sequence.key_row[rows] + tokens.index[rows] - back
        seen = back < attention.window_sizes[rows]
        if self.options.indices is not None:
            entry_rows, sees_listed = attention.visible_entries[rows].listed(
                self.options.indices, 0
            )
            key_rows = torch.cat([key_rows, attention.kv_rows + entry_rows], dim=1)
            seen = torch.cat([seen, sees_listed], dim=1)
        return key_rows.where(seen, attention.keys.shape[0] - 1), seen

    def _dot_keys(self, vectors: Tensor) -> Tensor:
        return torch.cat([vectors @ self.gathered.mT, vectors @ self.entries.T], dim=-1)

    def _sum_keys(self, weights: Tensor) -> Tensor:
        of_gathered, of_entries = self._split(weights)
        return of_gathered @ self.gathered + of_entries @ finite(self.entries)

    def _split(self, per_key: Tensor) -> tuple[Tensor, ...]:
        return per_key.split([self.gathered.shape[1], self.entries.shape[0]], dim=-1)

    def _rotate(self, x: Tensor, direction: int) -> Tensor:
        cos, sin = self.options.cos, self.options.sin
        if cos is None or sin is None:
            return x
        return rotate(x, cos.unsqueeze(1).to(x.dtype), direction * sin.unsqueeze(1).to(x.dtype))
