"""Spreads `train.py` over the processes that `torchrun` starts."""

import argparse
import os

import torch
import torch.distributed as dist
from byte_model import ByteModel
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import c128_inductor as c128


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("under torchrun", "The other ranks take other documents.")
    group.add_argument("--heads", type=int, default=1, help="ranks that split a layer's heads")
    group.add_argument("--context", type=int, default=1, help="ranks that split a batch's rows")


class Layout:
    """Ranks as `[data, context, heads]`. One process alone needs no process group."""

    def __init__(self, device: str, context: int, heads: int) -> None:
        self.ranks, rank = (int(os.environ.get(*x)) for x in (("WORLD_SIZE", 1), ("RANK", 0)))
        if min(context, heads) < 1 or self.ranks % (context * heads):
            raise ValueError(
                f"--context {context} times --heads {heads} must divide the {self.ranks} processes"
            )
        self.sizes = {"data": self.ranks // (context * heads), "context": context, "heads": heads}
        self.is_first, self.data_rank = rank == 0, rank // (context * heads)
        self.device = torch.device(device)
        if self.ranks > 1 and device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

    def spread(self, model: ByteModel) -> None:
        if self.ranks == 1:
            return
        data, context, heads = self.sizes.values()
        mesh = init_device_mesh(
            self.device.type, (data * context, heads), mesh_dim_names=("replicas", "heads")
        )
        if heads > 1:
            c128.distributed.tensor_parallel(model, mesh["heads"])
        if context > 1:
            names = tuple(self.sizes)
            model.context = init_device_mesh(
                self.device.type, (data, context, heads), mesh_dim_names=names
            )["context"]
            c128.distributed.context_parallel(model, model.context)
        if data * context > 1:
            fully_shard(model, mesh=mesh["replicas"])

    def mean(self, x: Tensor) -> float:
        x = x.detach().clone()
        if self.ranks > 1:
            dist.all_reduce(x)
        return x.item() / self.ranks

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
