"""The formula of compressed attention, which decode attention shares."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._compat import is_traced
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common.formulas import blocks, rotate, widen
from c128_inductor.kernels.common.table import Visible, entry_bound, owners, require_entry_rows


@dataclass
class Attention:
    """A call's inputs, and the keys in the dtype of the arithmetic."""

    q: Tensor
    kv: Tensor
    entries: Tensor | None
    table: Tensor
    options: Options

    @cached_property
    def keys(self) -> Tensor:
        """What tokens gather: kv, the entries if they are listed, and a zero row for no key."""
        listed = [] if self.entries is None or self.options.indices is None else [self.entries]
        return F.pad(widen(torch.cat([self.kv, *listed])), (0, 0, 0, 1))

    @cached_property
    def pooled(self) -> Tensor:
        """The entries, unless they are listed. On a GPU zeros follow, up to a count that is the
        same for every form of a batch, since that count sets the order of the sums."""
        if self.entries is None or self.options.indices is not None:
            return widen(self.kv[:0])
        if self.entries.is_cpu or is_traced(self.entries):
            return widen(self.entries)
        rows = max(len(self.entries), entry_bound(len(self.kv), self.options.ratio))
        return F.pad(widen(self.entries), (0, 0, 0, rows + -rows % 8 - len(self.entries)))

    @cached_property
    def sink_logits(self) -> Tensor:
        if self.options.sink is None:
            return self.keys.new_full(self.q.shape[1:2], -torch.inf)
        return self.options.sink.to(self.keys.dtype)

    @property
    def width(self) -> Any:
        """The window's places; no window holds more keys than there are. Symbolic in a trace."""
        return torch.sym_min(self.options.window, self.kv.shape[0])

    def forward(self, out: Tensor, lse: Tensor) -> None:
        """Fill the results, a block of rows at a time."""
        self._require_entry_rows()
        with torch.autocast(self.q.device.type, enabled=False):
            for rows in self.blocks():
                out[rows], lse[rows] = Block(self, rows).results()

    def formula(self) -> tuple[Tensor, Tensor]:
        """The results, for all the rows at once."""
        self._require_entry_rows()
        out, lse = Block(self, slice(0, self.q.shape[0])).results()
        return out.to(self.q.dtype), lse

    def _require_entry_rows(self) -> None:
        if self.entries is not None:
            require_entry_rows(self.table, self.options.ratio, self.entries.shape[0])

    def blocks(self) -> Iterator[slice]:
        rows, heads, channels = self.q.shape
        gathered = self.width + (
            0 if self.options.indices is None else self.options.indices.shape[1]
        )
        logits = heads * (gathered + len(self.pooled))
        return blocks(rows, max(logits, max(heads, gathered) * channels), self.q.device)


class Block:
    """The formula, for n query rows. Their logits are of gathered keys, entries and the sink.

    Each token gathers its window and the entries that it lists. Without a list the entries are one
    matrix for all the tokens, so a product with it passes through `_finite`.
    """

    def __init__(self, attention: Attention, rows: slice) -> None:
        self.attention, self.rows = attention, rows
        self._find_keys()
        self.gathered = attention.keys[self.key_rows]
        self.entries = attention.pooled[self.entry_span]

        self.unit_q = widen(attention.q[rows])
        if attention.options.q_norm_eps is not None:
            self.norm = (
                self.unit_q.square().mean(-1, keepdim=True) + attention.options.q_norm_eps
            ).rsqrt()
            self.unit_q = self.unit_q * self.norm
        self.query = self._rotate(self.unit_q, +1) * attention.options.scale

        self.logits = self._dot_keys(self.query, attention.sink_logits, hidden=-torch.inf)
        # The clamp lets a sink of +inf take all the weight, where softmax would give NaN.
        weights = self.logits.clamp(max=torch.finfo(self.logits.dtype).max).softmax(-1)
        self.weights = weights.where(self.visible, 0)

    def results(self) -> tuple[Tensor, Tensor]:
        out = self._rotate(self._mix_keys(self.weights), -1)
        return out.where(self.live[..., None], 0), self.logits.logsumexp(-1).where(self.live, 0)

    def gradients(self, grad_out: Tensor, grad_lse: Tensor | None) -> tuple[Tensor, ...]:
        """Of the block's q, its gathered keys, its span of entries, and the sink."""
        grad_mix = self._rotate(widen(grad_out), +1)
        grad_weights = self._dot_keys(grad_mix, grad_mix.new_zeros(1), hidden=0)
        shift = (self.weights * grad_weights).sum(-1, keepdim=True)
        if grad_lse is not None:
            shift = shift - grad_lse[..., None]
        grad_logits = (self.weights * (grad_weights - shift)).where(self.visible, 0)

        grad_q = self._rotate(self._mix_keys(grad_logits), -1) * self.attention.options.scale
        if self.attention.options.q_norm_eps is not None:
            along_q = self.unit_q * (grad_q * self.unit_q).mean(-1, keepdim=True)
            grad_q = (grad_q - along_q) * self.norm

        # A key is also its value: the two roles stack along the heads.
        of_gathered, of_entries, _ = self._split(torch.cat([grad_logits, self.weights], dim=1))
        vectors = torch.cat([self.query, grad_mix], dim=1)
        return (
            grad_q.where(self.live[..., None], 0),
            of_gathered.mT @ vectors,
            of_entries.flatten(0, 1).T @ _finite(vectors).flatten(0, 1),
            grad_logits[..., -1].sum(0),
        )

    def _find_keys(self) -> None:
        attention, device = self.attention, self.attention.q.device
        rows = torch.arange(self.rows.start, self.rows.stop, device=device)
        sequence = owners(attention.table, "query_row", rows)
        index = rows - sequence.query_row
        position = (sequence.position + index)[:, None]
        self.live = (index < sequence.length)[:, None]

        back = torch.arange(attention.width, device=device)
        key_rows = (sequence.key_row + index)[:, None] - back
        gathered = self.live & (back <= position)

        entries = Visible.of(attention.table, attention.options.ratio, self.rows)
        if attention.options.indices is not None:
            entry_rows, seen = entries.listed(attention.options.indices[self.rows], 0)
            key_rows = torch.cat([key_rows, attention.kv.shape[0] + entry_rows], dim=1)
            gathered = torch.cat([gathered, seen], dim=1)
        self.key_rows = key_rows.where(gathered, attention.keys.shape[0] - 1)
        self.entry_span, in_entries = entries.among(attention.pooled.shape[0])
        self.visible = torch.cat([gathered, in_entries, self.live], dim=1)[:, None]

    def _dot_keys(self, vectors: Tensor, for_sink: Tensor, hidden: float) -> Tensor:
        for_sink = for_sink[:, None].expand(*vectors.shape[:2], 1)
        dots = torch.cat([vectors @ self.gathered.mT, vectors @ self.entries.T, for_sink], dim=-1)
        return dots.where(self.visible, hidden)

    def _mix_keys(self, weights: Tensor) -> Tensor:
        of_gathered, of_entries, _ = self._split(weights)
        return of_gathered @ self.gathered + of_entries @ _finite(self.entries)

    def _split(self, per_logit: Tensor) -> tuple[Tensor, ...]:
        return per_logit.split([self.gathered.shape[1], self.entries.shape[0], 1], dim=-1)

    def _rotate(self, x: Tensor, direction: int) -> Tensor:
        cos, sin = self.attention.options.cos, self.attention.options.sin
        if cos is None or sin is None:
            return x
        cos, sin = cos[self.rows, None].to(x.dtype), sin[self.rows, None].to(x.dtype)
        return rotate(x, cos, direction * sin)


def _finite(x: Tensor) -> Tensor:
    """Keeps `0 * NaN` out of other sequences. A NaN still reaches its own through the logits."""
    return x.nan_to_num(0, 0, 0)
