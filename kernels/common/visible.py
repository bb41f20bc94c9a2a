"""Which keys each token sees, for the `torch` backends."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from c128_inductor.kernels.common.formulas import block_elements, blocks
from c128_inductor.kernels.common.table import Tokens, is_readable

_MOST_TOKENS = 1024  # in a block on the CPU. Finding where a block ends looks this far ahead.

# A block's products with the keys of its other sequences are wasted. They may take this share of a
# full block, which costs about as much as starting another block does.
_WASTED_SHARE = 1 / 16

_NO_ROW = 2**40  # after any row, and small enough to multiply


@dataclass
class Visible:
    """Each of n tokens sees `count` consecutive rows of keys from `first`. Both are [n, 1]."""

    first: Tensor
    count: Tensor

    @classmethod
    def entries(cls, tokens: Tokens, ratio: int) -> Self:
        return cls(
            tokens.sequence.entry_row, ((tokens.position + 1) // ratio).where(tokens.live, 0)
        )

    def __getitem__(self, block: slice) -> "Visible":
        return Visible(self.first[block], self.count[block])

    def among(self, rows: int) -> tuple[slice, Tensor]:
        """A span of `rows` rows that holds all the visible keys, and which of it each token sees.

        On the CPU it is the shortest such span. Elsewhere that would take a read of the table.
        """
        span, start, stop = slice(None), 0, rows
        if is_readable(self.count) and len(self.count):
            starts, stops = self._bounds()
            stop = min(int(stops.max()), rows)
            start = min(int(starts.min()), stop)
            span = slice(start, stop)
        row = torch.arange(start, stop, device=self.count.device)
        return span, (self.first <= row) & (row < self.first + self.count)

    def listed(self, indices: Tensor, spare_row: int) -> tuple[Tensor, Tensor]:
        """The row of each of `indices` [n, K] or else `spare_row`, and whether it is visible."""
        seen = (indices >= 0) & (indices < self.count)
        return (self.first + indices).where(seen, spare_row), seen

    def blocks(self, rows: int, per_key: int, per_token: Tensor | int) -> Iterator[slice]:
        """Cut the tokens into blocks whose temporaries stay bounded.

        A token takes `per_key` elements for each row of its block's span among `rows` rows, and the
        block's largest `per_token` besides. On the CPU that may be a tensor [n, 1].
        """
        tokens, device = len(self.count), self.count.device
        if not is_readable(self.count):
            yield from blocks(tokens, per_key * rows + int(per_token), device)
            return
        per_token = torch.as_tensor(per_token, device=device).expand(tokens, 1)
        budget, start = block_elements(device), 0
        while start < tokens:
            # Row i of each of these describes the block that ends with token `start + i`.
            ahead = slice(start, start + _MOST_TOKENS)
            starts, stops = self[ahead]._bounds()
            span = (_running_max(stops) + _running_max(-starts)).clamp(0, rows)
            size = torch.arange(1, len(span) + 1, device=device)
            elements = size * (per_key * span + _running_max(per_token[ahead]))
            wasted = size * per_key * (span - _running_max(self.count[ahead]))
            fits = (elements <= budget) & (wasted <= budget * _WASTED_SHARE)
            stop = start + max(1, int(fits.cumprod(0).sum()))
            yield slice(start, stop)
            start = stop

    def _bounds(self) -> tuple[Tensor, Tensor]:
        """Where each token's keys start and stop. A token without keys widens no span."""
        has_keys = self.count > 0
        return self.first.where(has_keys, _NO_ROW), (self.first + self.count).where(has_keys, 0)


def _running_max(column: Tensor) -> Tensor:
    return column.flatten().cummax(0).values
