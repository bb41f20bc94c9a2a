"""The indexer's selection in plain PyTorch.

q         [N, H, D]
keys      [E, D]       q's dtype, laid out as entries; beside `pages`, any float pool [P, 64, D]
weights   [N, H]       any floating dtype
pages     [E / 64]     int32: the page of the pool that holds each 64 entry rows; or None
indices   [N, k]       int32: the best k in ascending order, then -1

A tie goes to the lower index, and a score of NaN ranks last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import blocks, widen
from c128_inductor.kernels.common.table import Visible, require_entry_rows


def declines(q: Tensor, *inputs: object) -> str | None:
    return None


def entry_keys(
    keys: Tensor, pages: Tensor | None, table: Tensor, ratio: int, dtype: torch.dtype
) -> Tensor:
    keys = keys if pages is None else keys[pages].flatten(0, 1)
    require_entry_rows(table, ratio, keys.shape[0], "index_keys")
    return widen(keys.to(dtype))


def formula(q: Tensor, keys: Tensor, weights: Tensor, visible: Visible, k: int) -> Tensor:
    span, seen = visible.among(keys.shape[0])
    scores = ((widen(q) @ keys[span].T).relu() * weights.to(keys.dtype)[..., None]).sum(1)
    scores = scores.nan_to_num(torch.finfo(scores.dtype).min).where(seen, -torch.inf)

    least = F.pad(scores, (0, k), value=-torch.inf).topk(k).values[:, -1:]
    better, tied = scores > least, (scores == least) & seen
    chosen = better | (tied & (tied.cumsum(1) <= k - better.sum(1, keepdim=True)))

    places = (chosen.cumsum(1) - 1).where(chosen, k)
    numbers = seen.cumsum(1, dtype=torch.int32) - 1
    return numbers.new_full([q.shape[0], k + 1], -1).scatter(1, places, numbers)[:, :k]


def forward(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    table: Tensor,
    pages: Tensor | None,
    ratio: int,
    k: int,
    *,
    indices: Tensor,
) -> None:
    keys = entry_keys(keys, pages, table, ratio, q.dtype)
    with torch.autocast(q.device.type, enabled=False):
        for rows in blocks(len(q), max(q.shape[1] * len(keys), k), q.device):
            indices[rows] = formula(q[rows], keys, weights[rows], Visible.of(table, ratio, rows), k)
