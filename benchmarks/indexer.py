"""The indexer: its selection of entries, and its loss."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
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


def loss_cases() -> Iterator[Case]:
    for workload in "8k", "64k":
        ours, peer = (partial(side, lengths_of(workload)) for side in (_our_loss, _cudnn_loss))
        yield Case("indexer_loss, forward + backward", workload, ours, {"cuDNN": peer})


def _cost(lengths: list[int], heads: int) -> Cost:
    pairs = sum(int((torch.arange(1, n + 1) // SPARSE_RATIO).sum()) for n in lengths)
    return Cost(0, 2 * pairs * heads * _CHANNELS)


def _inputs(rows: int, heads: int) -> list[Tensor]:
    """Queries and keys that FP8 holds exactly, and weights that bf16 does, so all sides agree."""
    q, keys = random(rows, heads, _CHANNELS), random(rows // SPARSE_RATIO + 2, _CHANNELS)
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


def selection_error(
    q: Tensor, keys: Tensor, weights: Tensor, lengths: list[int], indices: Tensor
) -> float:
    """Close scores may swap places, so this compares the chosen scores with the best, in order."""
    chosen, best, first_row, first_entry = [], [], 0, 0
    for length in lengths:
        positions = torch.linspace(0, length - 1, _SAMPLES, device=DEVICE).long()
        rows, entries = first_row + positions, length // SPARSE_RATIO
        products = q[rows].float() @ keys[first_entry : first_entry + entries].float().T
        scores = (products.relu() * weights[rows, :, None]).sum(1)
        hidden = torch.arange(entries, device=DEVICE) >= (positions[:, None] + 1) // SPARSE_RATIO
        # The padding is what -1 selects, and what a token with too few entries is left with.
        scores = torch.nn.functional.pad(
            scores.masked_fill(hidden, -math.inf), (0, TOP), value=-math.inf
        )
        chosen.append(scores.take_along_dim(indices[rows].long() % scores.shape[1], 1))
        best.append(scores.topk(TOP).values)
        first_row, first_entry = first_row + length, first_entry + entries
    ranked = torch.cat(chosen).sort(descending=True).values
    return relative_error([ranked.nan_to_num(neginf=0)], [torch.cat(best).nan_to_num(neginf=0)])


def _loss_inputs(lengths: list[int]) -> list[Tensor]:
    """The tensors that `indexer_loss` takes, with a log-sum-exp of the usual size."""
    (rows,) = lengths
    index_q, keys, weights = _inputs(rows, _HEADS)
    keys, indices = keys[: rows // SPARSE_RATIO], random_selection(lengths, SPARSE_RATIO)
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


def _our_loss(lengths: list[int]) -> Measurement:
    inputs = _loss_inputs(lengths)
    run = _loss_gradients(inputs, compiled(c128.indexer_loss))
    return checked(run, partial(on_torch_backend, _loss_gradients(inputs)))


def _cudnn_loss(lengths: list[int]) -> Measurement:
    inputs = _loss_inputs(lengths)
    return checked(peers.cudnn_loss(*inputs), _loss_gradients(inputs))
