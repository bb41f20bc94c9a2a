"""The indexer's selection in plain PyTorch."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor.kernels.common.formulas import blocks, widen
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
        for rows in _blocks(inputs, keys, visible):
            indices[rows] = _select(inputs, keys, visible, rows)


def _entry_keys(inputs: Inputs) -> Tensor:
    keys = inputs.keys if inputs.pages is None else inputs.keys[inputs.pages].flatten(0, 1)
    require_entry_rows(inputs.table, inputs.ratio, keys.shape[0], "index_keys")
    keys = widen(keys.to(inputs.q.dtype))
    return keys if inputs.candidates is None else F.pad(keys, (0, 0, 0, 1))  # a row for no entry


def _visible(inputs: Inputs) -> Visible:
    return Visible.entries(Tokens.of(inputs.table, inputs.q.shape[0]), inputs.ratio)


def candidate_entries(candidates: Tensor, block_size: int) -> Tensor:
    """`[n, C * block_size]`: the numbers of the blocks' entries, and negative ones for no block."""
    firsts = candidates.long().clamp(-1, 2**31 - 1)[..., None] * block_size
    return (firsts + torch.arange(block_size, device=candidates.device)).flatten(1)


def _blocks(inputs: Inputs, keys: Tensor, visible: Visible) -> Iterator[slice]:
    tokens, heads, channels = inputs.q.shape
    if inputs.candidates is None or inputs.block_size is None:
        return visible.blocks(len(keys), per_key=heads, per_token=inputs.k)
    gathered = inputs.candidates.shape[1] * inputs.block_size * max(heads, channels)
    return blocks(tokens, gathered + inputs.k, keys.device)


def _select(inputs: Inputs, keys: Tensor, visible: Visible, rows: slice) -> Tensor:
    q, weights, size = inputs.q[rows], inputs.weights[rows], inputs.block_size
    if inputs.candidates is None or size is None:
        span, seen = visible[rows].among(keys.shape[0])
        numbers, keys = seen.cumsum(1, dtype=torch.int32) - 1, keys[span]
    else:
        numbers = candidate_entries(inputs.candidates[rows], size)
        key_rows, seen = visible[rows].listed(numbers, keys.shape[0] - 1)
        keys = keys[key_rows]
    scores = ((widen(q) @ keys.mT).relu() * weights.to(keys.dtype)[..., None]).sum(1)
    scores = scores.nan_to_num(torch.finfo(scores.dtype).min).where(seen, -torch.inf)
    if inputs.picks_blocks and size is not None:
        is_last = seen & (numbers == visible[rows].count - 1)
        scores = _block_scores(scores.masked_fill(is_last, torch.inf), numbers, size)
        numbers = torch.arange(scores.shape[1], device=q.device).expand_as(scores)
        seen = scores > -torch.inf
    return _best(scores, seen, numbers.int(), inputs.k)


def _block_scores(scores: Tensor, numbers: Tensor, size: int) -> Tensor:
    """Column i is a token's block i. Entries that it does not see score -inf, and change none."""
    best = scores.new_full([scores.shape[0], scores.shape[1] // size + 2], -torch.inf)
    return best.scatter_reduce(1, numbers.long().clamp(min=0) // size, scores, "amax")


def _best(scores: Tensor, seen: Tensor, numbers: Tensor, k: int) -> Tensor:
    """The `numbers` of each row's best k scores that are seen, in the order of their columns."""
    kth_best = F.pad(scores, (0, k), value=-torch.inf).topk(k).values[:, -1:]
    better, tied = scores > kth_best, (scores == kth_best) & seen
    chosen = better | (tied & (tied.cumsum(1) <= k - better.sum(1, keepdim=True)))

    columns = (chosen.cumsum(1) - 1).where(chosen, k)
    return numbers.new_full([scores.shape[0], k + 1], -1).scatter(1, columns, numbers)[:, :k]
