"""The indexer: its selection of entries, and its loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import (
    Case,
    Cost,
    Measurement,
    checked,
    compiled,
    measured,
    median_us,
    on_torch_backend,
    relative_error,
    step,
)
from benchmarks.workloads import (
    CHANNELS,
    DEVICE,
    ON_GPU,
    SPARSE_RATIO,
    STANDARD,
    TOP,
    lengths_of,
    offsets_of,
    random,
    random_selection,
)

_HEADS, _CHANNELS = 64, 128 if ON_GPU else 16
_SAMPLES = 64  # the tokens of each sequence whose selection is checked

# At ratio 1: DeepSeek-V3.2's k, and the heads and blocks of V4.1.
_LATENT_TOP = 4 * TOP
_V41_HEADS, _BLOCKS, _BLOCK_SIZE = 32, 2048 if ON_GPU else 8, 8

# From some tokens' rows and their entries' scores, the scores that a selection chooses among.
Rescorer = Callable[[Tensor, Tensor], Tensor]
Selector = Callable[[Tensor, Tensor, Tensor, list[int], bool], Callable[[], Tensor]]


def cases() -> Iterator[Case]:
    for work, fp8 in ("index_topk", False), ("index_topk, FP8", True):
        for workload in STANDARD:
            lengths = lengths_of(workload)
            ours, peer = (partial(_select, x, lengths, fp8) for x in (_ours, peers.cudnn_topk))
            costs = [] if fp8 else [_cost(lengths, _HEADS)]  # the card's rate is measured in bf16
            yield Case(work, workload, ours, {"cuDNN": peer}, costs, group="FP8" if fp8 else "")
    for workload in STANDARD:
        lengths = lengths_of(workload)
        half, whole = (partial(_select, _ours, lengths, False, heads) for heads in (32, _HEADS))
        sides = half, {"ours, 64 heads": whole}
        yield Case("index_topk, 32 heads", workload, *sides, [_cost(lengths, 32)], section="ours")


def ratio_1_cases() -> Iterator[Case]:
    """No peer has two levels, so each row stands beside our own search of all the entries."""

    def of_all(
        lengths: list[int], heads: int = _V41_HEADS, k: int = TOP
    ) -> Callable[[], Measurement]:
        return partial(_select_at_ratio_1, lengths, heads, k)

    short, long, longest = map(lengths_of, ("32k", "128k", "512k"))
    sides = of_all(short, _HEADS, _LATENT_TOP), {"ours, top 512": of_all(short, _HEADS)}
    yield Case("index_topk, ratio 1, top 2,048", "32k", *sides, [_cost(short, _HEADS, 1)])
    sides = partial(_pick_blocks, long), {"ours, index_topk": of_all(long)}
    yield Case("index_blocks", "128k", *sides, [_cost(long, _V41_HEADS, 1)])
    sides = partial(_search_candidates, longest), {"ours, all entries": of_all(longest)}
    yield Case("index_topk, within 2,048 blocks of 8", "512k", *sides)


def loss_cases() -> Iterator[Case]:
    for workload in "8k", "64k":
        ours, peer = (partial(side, lengths_of(workload)) for side in (_our_loss, _cudnn_loss))
        yield Case("indexer_loss, forward + backward", workload, ours, {"cuDNN": peer})
    lengths = lengths_of("8k")
    ours, plain = partial(_our_loss, lengths, listed=False), partial(_plain_dense_loss, lengths)
    work = "indexer_loss over every entry, forward + backward"
    yield Case(work, "8k", ours, {"ours, torch backend": plain}, section="ours")


def _cost(lengths: list[int], heads: int, ratio: int = SPARSE_RATIO) -> Cost:
    pairs = sum(int((torch.arange(1, n + 1) // ratio).sum()) for n in lengths)
    return Cost(0, 2 * pairs * heads * _CHANNELS)


def _inputs(rows: int, heads: int, ratio: int = SPARSE_RATIO) -> list[Tensor]:
    """Queries and keys that FP8 holds exactly, and weights that bf16 does, so all sides agree."""
    q, keys = random(rows, heads, _CHANNELS), random(rows // ratio + 2, _CHANNELS)
    weights = random(rows, heads) * (heads * _CHANNELS) ** -0.5
    return [*(x.to(torch.float8_e4m3fn).bfloat16() for x in (q, keys)), weights.float()]


def _ours(
    q: Tensor, keys: Tensor, weights: Tensor, lengths: list[int], fp8: bool
) -> Callable[[], Tensor]:
    options = {"ratio": SPARSE_RATIO, "offsets": offsets_of(lengths), "fp8": fp8}
    return partial(compiled(c128.index_topk), q, keys, weights, TOP, **options)


def _select(side: Selector, lengths: list[int], fp8: bool, heads: int = _HEADS) -> Measurement:
    q, keys, weights = _inputs(sum(lengths), heads)
    error_of = partial(selection_error, q, keys, weights, lengths)
    return measured(side(q, keys, weights, lengths, fp8), error_of, 1e-3)


def _select_at_ratio_1(lengths: list[int], heads: int, k: int) -> Measurement:
    inputs = _inputs(sum(lengths), heads, ratio=1)
    return _at_ratio_1(c128.index_topk, inputs, lengths, k)


def _pick_blocks(lengths: list[int]) -> Measurement:
    def of_blocks(rows: Tensor, scores: Tensor) -> Tensor:
        """The last block is always taken, so it gets the best score."""
        best = scores.unflatten(1, (-1, _BLOCK_SIZE)).amax(2)
        return best.scatter(1, rows[:, None] // _BLOCK_SIZE, best.amax(1, keepdim=True) + 1)

    inputs = _inputs(sum(lengths), _V41_HEADS, ratio=1)
    return _at_ratio_1(c128.index_blocks, inputs, lengths, _BLOCKS, of_blocks)


def _search_candidates(lengths: list[int]) -> Measurement:
    def of_candidates(rows: Tensor, scores: Tensor) -> Tensor:
        block = torch.arange(scores.shape[1], device=DEVICE) // _BLOCK_SIZE
        return scores.where(torch.stack([torch.isin(block, x) for x in blocks[rows]]), -math.inf)

    inputs = _inputs(sum(lengths), _V41_HEADS, ratio=1)
    blocks = c128.index_blocks(*inputs, _BLOCKS, ratio=1, offsets=offsets_of(lengths))
    return _at_ratio_1(c128.index_topk, inputs, lengths, TOP, of_candidates, candidates=blocks)


def _at_ratio_1(
    select: Callable[..., Tensor],
    inputs: list[Tensor],
    lengths: list[int],
    k: int,
    rescore: Rescorer | None = None,
    **options: Tensor,
) -> Measurement:
    """A call may take seconds, so events time it: the profiler's timer would make six."""
    run = partial(compiled(select), *inputs, k, ratio=1, offsets=offsets_of(lengths), **options)
    error_of = partial(selection_error, *inputs, lengths, ratio=1, rescore=rescore)
    return measured(run, error_of, 1e-3, median_us)


def selection_error(
    q: Tensor,
    keys: Tensor,
    weights: Tensor,
    lengths: list[int],
    indices: Tensor,
    ratio: int = SPARSE_RATIO,
    rescore: Rescorer | None = None,
) -> float:
    """Close scores may swap places, so this compares the chosen scores with the best, in order."""
    chosen, best, first_row, first_entry = [], [], 0, 0
    k = indices.shape[1]
    for length in lengths:
        positions = torch.linspace(0, length - 1, _SAMPLES, device=DEVICE).long()
        rows, entries = first_row + positions, length // ratio
        products = q[rows].float() @ keys[first_entry : first_entry + entries].float().T
        scores = (products.relu() * weights[rows, :, None]).sum(1)
        hidden = torch.arange(entries, device=DEVICE) >= (positions[:, None] + 1) // ratio
        scores = scores.masked_fill(hidden, -math.inf)
        if rescore:
            scores = rescore(rows, scores)
        # The padding is what -1 selects, and what a token with too few entries is left with.
        scores = F.pad(scores, (0, k), value=-math.inf)
        chosen.append(scores.take_along_dim(indices[rows].long() % scores.shape[1], 1))
        best.append(scores.topk(k).values)
        first_row, first_entry = first_row + length, first_entry + entries
    ranked = torch.cat(chosen).sort(descending=True).values
    return relative_error([ranked.nan_to_num(neginf=0)], [torch.cat(best).nan_to_num(neginf=0)])


def _loss_inputs(lengths: list[int], listed: bool = True) -> list[Any]:
    """The tensors that `indexer_loss` takes, with a log-sum-exp of the usual size."""
    (rows,) = lengths
    index_q, keys, weights = _inputs(rows, _HEADS)
    keys = keys[: rows // SPARSE_RATIO]
    indices = random_selection(lengths, SPARSE_RATIO) if listed else None
    q, entries = random(rows, _HEADS, CHANNELS), random(len(keys), CHANNELS)
    lse = math.log(TOP) + torch.rand(rows, _HEADS, device=DEVICE)
    return [index_q, keys, weights, indices, q, entries, lse]


def _loss_gradients(
    inputs: list[Tensor], loss: Callable[..., Tensor] = c128.indexer_loss
) -> Callable[[], list[Tensor]]:
    """Of the loss's mean."""
    rows = len(inputs[0])
    offsets, grad = offsets_of([rows]), torch.full([rows], 1 / rows, device=DEVICE)

    def forward(*leaves: Tensor) -> Tensor:
        return loss(*leaves, *inputs[3:], ratio=SPARSE_RATIO, offsets=offsets)

    return lambda: step(forward, inputs[:3], grad)[1:]


def _our_loss(lengths: list[int], listed: bool = True) -> Measurement:
    inputs = _loss_inputs(lengths, listed)
    run = _loss_gradients(inputs, compiled(c128.indexer_loss))
    return checked(run, partial(on_torch_backend, _loss_gradients(inputs)))


def _plain_dense_loss(lengths: list[int]) -> Measurement:
    run = _loss_gradients(_loss_inputs(lengths, listed=False))
    return checked(partial(on_torch_backend, run), run)


def _cudnn_loss(lengths: list[int]) -> Measurement:
    inputs = _loss_inputs(lengths)
    return checked(peers.cudnn_loss(*inputs), _loss_gradients(inputs))
