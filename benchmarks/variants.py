"""`jagged_attention` with a soft cap or a `score_mod`, beside FlashAttention-4 and flex."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.jagged import SHAPES, Attend, measure, ours
from benchmarks.measure import Case, compiled
from benchmarks.workloads import DEVICE, ON_GPU

SHAPE = SHAPES["ragged"]
CAP, DISTANCES = 30.0, 128


def _alibi(heads: slice) -> dict[str, Any]:
    slopes = torch.exp2(-8 * torch.arange(1, SHAPE.heads + 1, device=DEVICE) / SHAPE.heads)[heads]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + (kv_idx - q_idx) * slopes[h]

    return {"score_mod": score_mod}


def _table(heads: slice) -> dict[str, Any]:
    table = torch.arange(SHAPE.heads * DISTANCES, device=DEVICE).sin().view(-1, DISTANCES)[heads]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[h, (q_idx - kv_idx).clamp(0, DISTANCES - 1)]

    return {"score_mod": score_mod}


# Each gives our options for some of the heads.
VARIANTS: dict[str, Callable[[slice], dict[str, Any]]] = {
    "soft cap": lambda heads: {"softcap": CAP},
    "ALiBi": _alibi,
    "relative table": _table,
}


def cases() -> Iterator[Case]:
    for direction, trains in ("forward", False), ("forward + backward", True):
        for name in VARIANTS:
            side = partial(_measure, name, trains)
            others = {}
            if name == "soft cap":
                batch = SHAPE.lengths, True, None
                others["FlashAttention-4"] = partial(peers.flash_attention, *batch, softcap=CAP)
            elif ON_GPU:
                others["flex_attention"] = partial(_flex, name)
            sides = {peer: partial(side, prepare) for peer, prepare in others.items()}
            work, costs = f"jagged {direction}, with a mod", [SHAPE.cost(trains)]
            yield Case(work, name, partial(side, partial(_ours, name)), sides, costs, group=name)


def _ours(name: str) -> Attend:
    return partial(ours(SHAPE, compiled(c128.jagged_attention)), **VARIANTS[name](slice(None)))


def _flex(name: str) -> Attend:
    return peers.flex(SHAPE.lengths, VARIANTS[name](slice(None))["score_mod"])


def _measure(name: str, trains: bool, prepare: Callable[[], Attend]) -> Any:
    return measure(SHAPE, trains, prepare, **VARIANTS[name](slice(-1, None)))
