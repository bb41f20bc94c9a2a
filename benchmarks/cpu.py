"""Times the compressor's forward on the CPU at `8k`: compiled, eager and as the plain formula."""

import timeit
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks.measure import Case, Measurement, checked, compiled

TOKENS, CHANNELS, RATIO = 8192, 512, 128
_REPEATS = 30


def cases() -> Iterator[Case]:
    for name, *dtypes in [
        ("bf16 with an fp32 ape", torch.bfloat16, torch.float32),
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("fp32", torch.float32, torch.float32),
    ]:
        formula = {"the formula, eager": partial(_measure, plain, *dtypes)}
        for mode in "compiled", "eager":
            ours = partial(_measure, partial(_ours, mode == "compiled"), *dtypes)
            yield Case(f"CPU compress forward, {name}, {mode}", "8k", ours, formula)


def plain(kv: Tensor, score: Tensor, ape: Tensor) -> Tensor:
    groups = -1, *ape.shape
    return (kv.view(groups) * (score.view(groups) + ape).softmax(1)).sum(1).to(kv.dtype)


def _ours(compiles: bool, kv: Tensor, score: Tensor, ape: Tensor) -> Tensor:
    compress = _compiled() if compiles else c128.compress
    return compress(kv, score, ape, offsets=torch.tensor([0, TOKENS]))[: TOKENS // RATIO]


@cache
def _compiled() -> Callable[..., Tensor]:
    return compiled(c128.compress)


def _best_us(run: Callable[[], object]) -> float:
    """The best time, since other load on a machine comes and goes."""
    return min(timeit.repeat(run, number=1, repeat=_REPEATS)) * 1e6


def _measure(
    side: Callable[..., Tensor], dtype: torch.dtype, ape_dtype: torch.dtype
) -> Measurement:
    kv, score = torch.randn(2, TOKENS, CHANNELS, dtype=dtype)
    ape = torch.randn(RATIO, CHANNELS, dtype=ape_dtype)

    def reference() -> list[Tensor]:
        return [plain(kv.float(), score.float(), ape.float())]

    return checked(lambda: [side(kv, score, ape)], reference, _best_us, dtype=dtype)
