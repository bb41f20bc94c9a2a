"""Each rank's share of one long sequence under context parallelism, in turn, in one process.

The process group is PyTorch's fake one, so nothing is sent and a rank reads copies of its own rows
in place of the others'. The bytes and the work are counted at the Flash size on any machine. The
times and the peak memory need a GPU.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import c128_inductor as c128
from benchmarks.layer import flash_layer
from benchmarks.measure import (
    Case,
    Measurement,
    compiled,
    measured,
    median_us,
    not_finite,
    peak_gib,
)
from benchmarks.workloads import DEVICE, HEAVY, ON_GPU, SLIDING, SPARSE, offsets_of, random
from c128_inductor._batch import collectives as _collectives

RANKS, ROWS = 16, 65536


@contextlib.contextmanager
def as_rank(rank: int) -> Iterator[DeviceMesh]:
    def own_rows(x: Tensor, ranks: int, group: str) -> Tensor:
        """The fake group's reduce-scatter leaves its result unwritten."""
        return x.chunk(ranks)[rank]

    dist.init_process_group("fake", rank=rank, world_size=RANKS, store=FakeStore())
    try:
        with mock.patch.object(_collectives, "sum_and_scatter_rows", own_rows):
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


def cases() -> Iterator[Case]:
    for name, layer_type in ("heavily compressed", HEAVY), ("sparse", SPARSE), ("sliding", SLIDING):
        yield Case(f"{name} layer, a rank's forward", "1M", partial(_counts, layer_type))
    for rank in (0, RANKS - 1) if ON_GPU else ():
        work = "heavily compressed layer, a rank's forward + backward"
        yield Case(work, f"rank {rank}", partial(_time_rank, rank), group=f"rank {rank}")


def _counts(layer_type: str) -> Measurement:
    config = c128.nn.AttentionConfig(layer_type=layer_type)
    gathered = gathered_bytes(config)
    own_q = ROWS * config.num_attention_heads * config.head_dim * torch.bfloat16.itemsize
    figures = {
        "MiB gathered": gathered / 2**20,
        "% of its q": 100 * gathered / own_q,
        "last rank's pairs over the first's": pairs(config, RANKS - 1) / pairs(config, 0),
    }
    return Measurement(None, figures=figures)


def _time_rank(rank: int) -> Measurement:
    """A rank reads copies of its own rows, so its result can only be checked for being finite."""
    layer = flash_layer()
    x, offsets = random(ROWS, layer.config.hidden_size).requires_grad_(), offsets_of([RANKS * ROWS])
    with as_rank(rank) as mesh:
        run = compiled(partial(forward, layer, mesh))

        def step() -> Tensor:
            return torch.autograd.grad(run(x, offsets), [x, *layer.parameters()], x.detach())[0]

        return replace(measured(step, not_finite, 0, median_us), peak_gib=peak_gib(step))
