"""Times the compressor's forward on the CPU at `8k`: compiled, eager and as the plain formula."""

import argparse
import math
import timeit

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks.measure import TOLERANCE, relative_error

TOKENS, CHANNELS, RATIO = 8192, 512, 128
_TURNS, _REPEATS = 10, 10


def plain(kv: Tensor, score: Tensor, ape: Tensor) -> Tensor:
    groups = -1, *ape.shape
    return (kv.view(groups) * (score.view(groups) + ape).softmax(1)).sum(1).to(kv.dtype)


def compare(dtype: torch.dtype, ape_dtype: torch.dtype) -> None:
    kv, score = torch.randn(2, TOKENS, CHANNELS, dtype=dtype)
    ape, offsets = torch.randn(RATIO, CHANNELS, dtype=ape_dtype), torch.tensor([0, TOKENS])
    compiled = torch.compile(c128.compress, fullgraph=True)
    runs = {
        "compiled": lambda: compiled(kv, score, ape, offsets=offsets),
        "eager": lambda: c128.compress(kv, score, ape, offsets=offsets),
        "plain formula": lambda: plain(kv, score, ape),
    }
    right = plain(kv, score, ape)
    for name, run in runs.items():
        if not (error := relative_error([run()[: len(right)]], [right])) <= TOLERANCE[kv.dtype]:
            raise SystemExit(f"the {name} result is wrong: its relative error is {error:.1e}")

    print(f"\n{dtype} inputs, {ape_dtype} ape")
    # The best time, in turns, since other load on a machine comes and goes.
    times = dict.fromkeys(runs, math.inf)
    for name, run in [*runs.items()] * _TURNS:
        times[name] = min(times[name], *timeit.repeat(run, number=1, repeat=_REPEATS))
    for name, seconds in times.items():
        print(f"{name:<16}{seconds * 1e3:6.1f} ms {seconds / times['compiled']:5.1f}×")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__).parse_args()
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}")
    compare(torch.bfloat16, torch.float32)
    compare(torch.bfloat16, torch.bfloat16)
    compare(torch.float32, torch.float32)


if __name__ == "__main__":
    main()
