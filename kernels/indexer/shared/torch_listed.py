"""Gathers the entries that tokens list, for the `torch` backends of the indexer's loss."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import blocks, widen
from c128_inductor.kernels.common.table import Tokens, require_entry_rows
from c128_inductor.kernels.common.visible import Visible


@dataclass
class Listed:
    """The entries that a block of n tokens lists."""

    block: slice
    rows: Tensor  # [n, K]: of the entries, or the zero row for one that the token cannot see
    seen: Tensor  # [n, K]
    keys: Tensor  # [n, K, D]

    def dots(self, q: Tensor) -> Tensor:
        """[n, H, K]."""
        return q @ self.keys.mT


class Lists:
    """All the tokens' lists. `keys` is in the dtype of the arithmetic, and ends in a zero row."""

    def __init__(self, name: str, keys: Tensor, indices: Tensor, table: Tensor, ratio: int) -> None:
        require_entry_rows(table, ratio, keys.shape[0], name)
        self.keys = F.pad(widen(keys), (0, 0, 0, 1))
        self.indices = indices
        self.visible = Visible.entries(Tokens.of(table, indices.shape[0]), ratio)

    def whole(self) -> Listed:
        return self._gather(slice(0, self.indices.shape[0]))

    def in_blocks(self, heads: int) -> Iterator[Listed]:
        row_elements = max(heads, self.indices.shape[1]) * max(heads, self.keys.shape[1])
        with torch.autocast(self.keys.device.type, enabled=False):
            for block in blocks(len(self.indices), row_elements, self.keys.device):
                yield self._gather(block)

    def _gather(self, block: slice) -> Listed:
        rows, seen = self.visible[block].listed(self.indices[block], self.keys.shape[0] - 1)
        return Listed(block, rows, seen, self.keys[rows])
