"""The indexer's scores in plain PyTorch: `Σ_h weights[t, h] · relu(q[t, h] · keys[i])`.

q         [N, H, D]
keys      [E, D]       q's dtype, laid out as entries
weights   [N, H]       any floating dtype
indices   [N, K]       int32 or int64
scores    [N, K]       fp32, or fp64 for fp64; -inf where the index is not of a visible entry

A gradient has the dtype of its tensor.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import add_rows, blocks, widen
from c128_inductor.kernels.common.table import Visible, require_entry_rows


def declines(q: Tensor, *inputs: object) -> str | None:
    return None


class Listed:
    """The keys that each of n tokens lists, [n, K, D], with zeros for those that it cannot see."""

    def __init__(
        self, keys: Tensor, indices: Tensor, table: Tensor, ratio: int, block: slice
    ) -> None:
        """`keys` is as `with_zero_row` returns it."""
        self.block, visible = block, Visible.of(table, ratio, block)
        self.rows, self.seen = visible.listed(indices[block], keys.shape[0] - 1)
        self.keys = keys[self.rows]

    def dots(self, q: Tensor) -> Tensor:
        """[n, H, K]."""
        return q @ self.keys.mT


def with_zero_row(keys: Tensor, table: Tensor, ratio: int, name: str) -> Tensor:
    require_entry_rows(table, ratio, keys.shape[0], name)
    return F.pad(widen(keys), (0, 0, 0, 1))


def in_blocks(
    keys: Tensor, indices: Tensor, table: Tensor, ratio: int, heads: int
) -> Iterator[Listed]:
    row_elements = max(heads, indices.shape[1]) * max(heads, keys.shape[1])
    with torch.autocast(keys.device.type, enabled=False):
        for block in blocks(len(indices), row_elements, keys.device):
            yield Listed(keys, indices, table, ratio, block)


def formula(q: Tensor, weights: Tensor, listed: Listed) -> Tensor:
    q, weights = widen(q[listed.block]), weights[listed.block]
    scores = (listed.dots(q).relu() * weights.to(q.dtype)[..., None]).sum(1)
    return scores.where(listed.seen, -torch.inf)


def forward(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    indices: Tensor,
    table: Tensor,
    ratio: int,
    *,
    scores: Tensor,
) -> None:
    keys = with_zero_row(keys, table, ratio, "index_keys")
    for listed in in_blocks(keys, indices, table, ratio, q.shape[1]):
        scores[listed.block] = formula(q, weights, listed)


def backward(
    grad_scores: Tensor,
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    indices: Tensor,
    table: Tensor,
    ratio: int,
    *,
    grad_q: Tensor,
    grad_keys: Tensor,
    grad_weights: Tensor,
) -> None:
    keys = with_zero_row(keys, table, ratio, "index_keys")
    key_sum = torch.zeros_like(keys)
    for listed in in_blocks(keys, indices, table, ratio, q.shape[1]):
        block, query = listed.block, widen(q[listed.block])
        dots, grad = listed.dots(query), grad_scores[block, None]
        active = listed.seen[:, None] & ~(dots <= 0)  # which lets a NaN through
        grad_dots = (grad * weights[block, :, None].to(dots.dtype)).where(active, 0)
        grad_weights[block] = (grad * dots).where(active, 0).sum(2)
        grad_q[block] = grad_dots @ listed.keys
        add_rows(key_sum, listed.rows, grad_dots.mT @ query)
    grad_keys.copy_(key_sum[:-1])
