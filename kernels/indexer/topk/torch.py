"""The indexer's selection in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import widen
from c128_inductor.kernels.common.table import Tokens, require_entry_rows
from c128_inductor.kernels.common.visible import Visible
from c128_inductor.kernels.indexer.topk.inputs import Inputs


def declines(inputs: Inputs) -> str | None:
    return None


def formula(inputs: Inputs) -> Tensor:
    inputs = inputs.rounded()
    return _select(inputs, _entry_keys(inputs), _visible(inputs), slice(None)).contiguous()


def forward(inputs: Inputs, *, indices: Tensor) -> None:
    inputs = inputs.rounded()
    q, keys, visible = inputs.q, _entry_keys(inputs), _visible(inputs)
    with torch.autocast(q.device.type, enabled=False):
        for rows in visible.blocks(len(keys), per_key=q.shape[1], per_token=inputs.k):
            indices[rows] = _select(inputs, keys, visible, rows)


def _entry_keys(inputs: Inputs) -> Tensor:
    keys = inputs.keys if inputs.pages is None else inputs.keys[inputs.pages].flatten(0, 1)
    require_entry_rows(inputs.table, inputs.ratio, keys.shape[0], "index_keys")
    return widen(keys.to(inputs.q.dtype))


def _visible(inputs: Inputs) -> Visible:
    return Visible.entries(Tokens.of(inputs.table, inputs.q.shape[0]), inputs.ratio)


def _select(inputs: Inputs, keys: Tensor, visible: Visible, rows: slice) -> Tensor:
    q, weights, k = inputs.q[rows], inputs.weights[rows], inputs.k
    span, seen = visible[rows].among(keys.shape[0])
    scores = ((widen(q) @ keys[span].T).relu() * weights.to(keys.dtype)[..., None]).sum(1)
    scores = scores.nan_to_num(torch.finfo(scores.dtype).min).where(seen, -torch.inf)

    kth_best = F.pad(scores, (0, k), value=-torch.inf).topk(k).values[:, -1:]
    better, tied = scores > kth_best, (scores == kth_best) & seen
    chosen = better | (tied & (tied.cumsum(1) <= k - better.sum(1, keepdim=True)))

    columns = (chosen.cumsum(1) - 1).where(chosen, k)
    numbers = seen.cumsum(1, dtype=torch.int32) - 1
    return numbers.new_full([q.shape[0], k + 1], -1).scatter(1, columns, numbers)[:, :k]
