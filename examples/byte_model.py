"""The language model that `train.py` trains and `generate.py` samples from."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import c128_inductor as c128

NO_TARGET = -100


@dataclass(frozen=True)
class Size:
    attention: c128.nn.AttentionConfig
    layers: int
    documents: int  # in a batch
    longest: int  # bytes of a document that a batch takes at most
    steps: int
    learning_rate: float


SIZES = {
    "cpu": Size(
        c128.nn.AttentionConfig(
            hidden_size=64,
            num_attention_heads=4,
            head_dim=32,
            partial_rotary_factor=0.5,
            q_lora_rank=32,
            o_groups=2,
            o_lora_rank=32,
            sliding_window=32,
            compress_rates={"heavily_compressed_attention": 32},
        ),
        layers=1,
        documents=8,
        longest=512,
        steps=250,
        learning_rate=1e-2,
    ),
    "cuda": Size(
        c128.nn.AttentionConfig(
            hidden_size=512,
            num_attention_heads=16,
            head_dim=128,
            partial_rotary_factor=0.5,
            q_lora_rank=256,
            o_groups=4,
            o_lora_rank=128,
        ),
        layers=2,
        documents=16,
        longest=4096,
        steps=500,
        learning_rate=2e-3,
    ),
}


class Block(nn.Module):
    def __init__(self, config: c128.nn.AttentionConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm = nn.RMSNorm(width)
        self.attention = c128.nn.CompressedAttention(config)
        self.mlp = nn.Sequential(
            nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, batch: c128.Batch, cache: c128.Cache | None) -> Tensor:
        x = x + self.attention(self.norm(x), batch, cache=cache)
        return x + self.mlp(x)


class ByteModel(nn.Module):
    context: DeviceMesh | None = None  # the ranks that share each batch's rows

    def __init__(self, config: c128.nn.AttentionConfig, layers: int) -> None:
        super().__init__()
        self.ratios = list(config.compress_rates.values())
        self.embedding = nn.Embedding(256, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(layers))
        self.head = nn.Sequential(
            nn.RMSNorm(config.hidden_size), nn.Linear(config.hidden_size, 256)
        )

    def forward(self, text: Tensor) -> Tensor:
        """The mean loss on a jagged batch `[B, j, 2]` of bytes, each beside the next one."""
        pairs, batch = self.own_rows(text)
        inputs, targets = pairs.unbind(1)
        logits = self.logits(inputs.clamp(min=0), batch)
        ranks = 1 if self.context is None else self.context.size()  # whose losses are averaged
        return F.cross_entropy(logits, targets, reduction="sum") * ranks / text.values().shape[0]

    def own_rows(self, text: Tensor) -> tuple[Tensor, c128.Batch]:
        """This rank's rows, and their plan for all the layers."""
        pairs, offsets, mesh = text.values(), text.offsets(), self.context
        if mesh is None:
            return pairs, c128.Batch(offsets, pairs.shape[0], ratios=self.ratios)
        rows = pairs.shape[0] // mesh.size() + 1
        pairs = F.pad(pairs, (0, 0, 0, mesh.size()), value=NO_TARGET)
        batch = c128.distributed.Slice(offsets, rows, mesh, ratios=self.ratios, max_rows=rows)
        return pairs.narrow(0, rows * mesh.get_local_rank(), rows), batch

    def logits(self, inputs: Tensor, batch: c128.Batch, cache: c128.Cache | None = None) -> Tensor:
        x = self.embedding(inputs)
        for block in self.blocks:
            x = block(x, batch, cache)
        return self.head(x).float()
