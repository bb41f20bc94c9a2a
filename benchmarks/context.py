"""Each rank's share of one long sequence under context parallelism, in turn, in one process.

The process group is PyTorch's fake one, so nothing is sent and a rank reads copies of its own rows
in place of the others'. The bytes and the work are counted at the Flash size on any machine. The
times and the peak memory need a GPU.
"""

import argparse
import contextlib
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import c128_inductor as c128
from benchmarks.layer import flash_layer
from benchmarks.measure import compiled, median_us
from benchmarks.workloads import DEVICE, HEAVY, ON_GPU, SLIDING, SPARSE, offsets_of, random
from c128_inductor._batch import collectives as _collectives

RANKS, ROWS = 16, 65536


@contextlib.contextmanager
def as_rank(rank: int) -> Iterator[DeviceMesh]:
    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    try:
        yield DeviceMesh(DEVICE.type, list(range(RANKS)))
    finally:
        dist.destroy_process_group()


def forward(
    layer: c128.nn.CompressedAttention, mesh: DeviceMesh, x: Tensor, offsets: Tensor
) -> Tensor:
    ratios = [layer.config.compress_rates.get(layer.config.layer_type, 128)]
    return layer(x, c128.distributed.Slice(offsets, ROWS, mesh, ratios=ratios, max_rows=ROWS))


def gathered_bytes(config: c128.nn.AttentionConfig) -> int:
    with (
        as_rank(0) as mesh,
        mock.patch.object(_collectives, "gather_rows", wraps=_collectives.gather_rows) as gather,
        torch.device("meta"),
    ):
        layer = c128.nn.CompressedAttention(config).bfloat16()
        x = torch.empty(ROWS, config.hidden_size, dtype=torch.bfloat16)
        forward(layer, mesh, x, torch.tensor([0, RANKS * ROWS]))
    return sum(RANKS * call.args[0].nbytes for call in gather.call_args_list)


def pairs(config: c128.nn.AttentionConfig, rank: int) -> int:
    """Of a query and a key in attention itself, and so without the indexer's."""
    seen = torch.arange(rank * ROWS, (rank + 1) * ROWS) + 1
    entries = seen // config.compress_rates.get(config.layer_type, RANKS * ROWS + 1)
    if config.layer_type == SPARSE:
        entries = entries.clamp(max=config.index_topk)
    return int((seen.clamp(max=config.sliding_window) + entries).sum())


def time_rank(layer: c128.nn.CompressedAttention, rank: int) -> None:
    x, offsets = random(ROWS, layer.config.hidden_size).requires_grad_(), offsets_of([RANKS * ROWS])
    with as_rank(rank) as mesh:
        run = compiled(partial(forward, layer, mesh))

        def step() -> None:
            torch.autograd.grad(run(x, offsets), [x, *layer.parameters()], x.detach())

        step()
        torch.cuda.reset_peak_memory_stats()
        ms, gib = median_us(step) / 1e3, torch.cuda.max_memory_allocated() / 2**30
    print(f"rank {rank}: forward + backward {ms:.1f} ms in {gib:.1f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=range(RANKS), help="those to time")
    ranks = parser.parse_args().ranks
    for layer_type in HEAVY, SPARSE, SLIDING:
        config = c128.nn.AttentionConfig(layer_type=layer_type)
        gathered = gathered_bytes(config)
        own_q = ROWS * config.num_attention_heads * config.head_dim * torch.bfloat16.itemsize
        imbalance = pairs(config, RANKS - 1) / pairs(config, 0)
        print(
            f"{layer_type}: a rank gathers {gathered / 2**20:.1f} MiB, {gathered / own_q:.2%} of "
            f"its q; the last has {imbalance:.2f}× the first's pairs"
        )
    if ON_GPU:
        print(f"{HEAVY} on {torch.cuda.get_device_name()}")
        layer = flash_layer()
        for rank in ranks:
            time_rank(layer, rank)


if __name__ == "__main__":
    main()
