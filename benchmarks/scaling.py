"""Times each op on the CPU for many short sequences, and for ten times as many."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import c128_inductor as c128

LENGTH, RATIO, HEADS, CHANNELS, TOPK = 8, 4, 4, 16, 2

Step = Callable[[], object]


def _batch(sequences: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Offsets, queries, keys and entries."""
    rows = sequences * LENGTH
    shapes = (rows, HEADS, CHANNELS), (rows, CHANNELS), (rows // RATIO, CHANNELS)
    q, kv, entries = (torch.randn(shape, requires_grad=True) for shape in shapes)
    return torch.arange(sequences + 1) * LENGTH, q, kv, entries


def _all_entries(q: Tensor) -> Tensor:
    return torch.arange(TOPK).expand(len(q), TOPK)


def _with_backward(forward: Callable[..., Tensor], *args: object, **kwargs: object) -> Step:
    return lambda: forward(*args, **kwargs).sum().backward()


def compress(sequences: int) -> Step:
    offsets, _, kv, _ = _batch(sequences)
    return _with_backward(c128.compress, kv, kv, torch.randn(RATIO, CHANNELS), offsets=offsets)


def compressed_attention(sequences: int, window: int = 128, listed: bool = False) -> Step:
    offsets, q, kv, entries = _batch(sequences)
    options = {"ratio": RATIO, "window": window, "indices": _all_entries(q) if listed else None}
    return _with_backward(c128.compressed_attention, q, kv, entries, offsets=offsets, **options)


def index_topk(sequences: int) -> Step:
    offsets, q, _, entries = _batch(sequences)
    return partial(c128.index_topk, q, entries, q[..., 0], TOPK, ratio=RATIO, offsets=offsets)


def indexer_loss(sequences: int) -> Step:
    offsets, q, _, entries = _batch(sequences)
    weights, lse = torch.randn(2, len(q), HEADS)
    tensors = q, entries, weights, _all_entries(q), q, entries, lse
    return _with_backward(c128.indexer_loss, *tensors, ratio=RATIO, offsets=offsets)


def decode(sequences: int) -> Step:
    """The last token of each sequence, which has a page of keys and a page of entries."""
    number, one = torch.arange(sequences).int(), torch.ones(sequences).int()
    table = torch.stack([number, one, (LENGTH - 1) * one, 64 * number, 64 * number], dim=1)
    q, pool = torch.randn(sequences, HEADS, CHANNELS), torch.randn(sequences, 64, CHANNELS)
    paged = {"window_pool": pool, "entry_pool": pool, "table": table, "pages": number, "ring": 64}
    unused = dict.fromkeys(["sink", "cos", "sin", "q_norm_eps", "indices"])
    return partial(torch.ops.c128.decode, q, **paged, **unused, ratio=RATIO, window=32, scale=1.0)


def jagged_attention(sequences: int) -> Step:
    offsets, q, _, _ = _batch(sequences)
    return _with_backward(c128.jagged_attention, q, q, q, offsets=offsets, causal=True)


# All but the selection and the decode include their backward.
WORKLOADS: dict[str, Callable[[int], Step]] = {
    "compress": compress,
    "compressed_attention": compressed_attention,
    "compressed_attention, indices": partial(compressed_attention, listed=True),
    "compressed_attention, window=2**31": partial(compressed_attention, window=2**31),
    "index_topk": index_topk,
    "indexer_loss": indexer_loss,
    "decode": decode,
    "jagged_attention": jagged_attention,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--sequences", type=int, default=2500, help="the smaller count")
    parser.add_argument("--repeats", type=int, default=3, help="the best run of these counts")
    options = parser.parse_args()
    if min(options.sequences, options.repeats) < 1:
        parser.error("--sequences and --repeats must be at least 1")

    counts = options.sequences, 10 * options.sequences
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}")
    print(f"{f'sequences of {LENGTH} tokens':<36}{counts[0]:>10,}{counts[1]:>10,}")
    for name, workload in WORKLOADS.items():
        small, large = (
            min(timeit.repeat(workload(n), number=1, repeat=options.repeats)) for n in counts
        )
        print(f"{name:<36}{small:8.3f} s{large:8.3f} s{large / small:7.1f}×", flush=True)


if __name__ == "__main__":
    main()
