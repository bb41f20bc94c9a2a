"""DeepSeek-V4.1's stack of attention layers, from public functions, in one graph on packed text.

A few layers make entries and index keys, some more select among them, and the rest reuse both. One
layer also picks blocks of entries, and the later ones search only those. The sizes are small, so
that it runs anywhere. The parameters have the names of NeMo Automodel's `DeepseekV41Attention`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

import c128_inductor as c128

Rope = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Config:
    """The model has 40 layers, 64 heads of 512, a window of 128, the top 512, and 2,048 blocks."""

    hidden_size: int = 64
    num_attention_heads: int = 8
    head_dim: int = 128
    qk_rope_head_dim: int = 32
    q_lora_rank: int = 32
    o_groups: int = 2
    o_lora_rank: int = 16
    sliding_window: int = 8
    index_n_heads: int = 32
    index_head_dim: int = 64
    index_topk: int = 6
    candidate_topk_blocks: int = 3
    candidate_block_size: int = 8
    compress_ratios: tuple[int, ...] = (0, 2, 2, 1, 1, 1)  # 0 is a layer with only its window
    kv_source_layer_ids: tuple[int, ...] = (1, 3)
    index_source_layer_ids: tuple[int, ...] = (1, 3, 5)
    candidate_source_layer_id: int = 3
    rms_norm_eps: float = 1e-20
    rope_scaling: dict = field(
        default_factory=lambda: {
            "rope_type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 65536,
        }
    )


class Shared(NamedTuple):
    """What a layer hands to the later ones."""

    entries: Tensor | None = None
    index_keys: Tensor | None = None
    indices: Tensor | None = None
    candidates: Tensor | None = None


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Compressor(nn.Module):
    """Makes entries, before RoPE. At ratio 1 it is a projection."""

    def __init__(self, config: Config, ratio: int) -> None:
        super().__init__()
        self.ratio = ratio
        self.wkv = linear(config.hidden_size, config.head_dim)
        self.wgate = linear(config.hidden_size, config.head_dim) if ratio > 1 else None
        self.norm = c128.nn.RMSNorm(config.head_dim, config.rms_norm_eps)

    def forward(self, x: Tensor, batch: c128.Batch) -> Tensor:
        kv = self.wkv(x)
        score = torch.zeros_like(kv) if self.wgate is None else self.wgate(x)
        no_bias = kv.new_zeros(self.ratio, kv.shape[1])
        return self.norm(c128.compress(kv, score, no_bias, offsets=batch))


class Indexer(nn.Module):
    """Selects entries. Only a layer that makes entries makes their index keys."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.wq_b = linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim)
        self.weights_proj = linear(config.hidden_size, config.index_n_heads)
        if layer in config.kv_source_layer_ids:
            self.wk = linear(config.head_dim, config.index_head_dim)
            self.k_norm = c128.nn.RMSNorm(config.index_head_dim, config.rms_norm_eps)
        self.requires_grad_(False)

    def keys_of(self, entries: Tensor, rope: Rope) -> Tensor:
        keys = c128.apply_rope(self.k_norm(self.wk(entries.detach())), *rope)
        return c128.fake_quantize(keys, "mxfp4", 32)

    def forward(
        self, x: Tensor, q_latent: Tensor, rope: Rope, batch: c128.Batch, shared: Shared
    ) -> Shared:
        config = self.config
        q = self.wq_b(q_latent.detach()).unflatten(1, (config.index_n_heads, -1))
        q = c128.fake_quantize(c128.apply_rope(q, rope[0][:, None], rope[1][:, None]), "mxfp4", 32)
        scored = q, shared.index_keys, self.weights_proj(x.detach())  # their scale changes no rank
        options = {
            "ratio": config.compress_ratios[self.layer],
            "block_size": config.candidate_block_size,
            "offsets": batch,
        }
        candidates = shared.candidates
        indices = c128.index_topk(*scored, config.index_topk, candidates=candidates, **options)
        if self.layer == config.candidate_source_layer_id:
            candidates = c128.index_blocks(*scored, config.candidate_topk_blocks, **options)
        return Shared(shared.entries, shared.index_keys, indices, candidates)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.config, self.ratio = config, config.compress_ratios[layer]
        hidden, width = config.hidden_size, config.num_attention_heads * config.head_dim
        self.wq_a = linear(hidden, config.q_lora_rank)
        self.q_norm = c128.nn.RMSNorm(config.q_lora_rank, config.rms_norm_eps)
        self.wq_b = linear(config.q_lora_rank, width)
        self.wkv = linear(hidden, config.head_dim)
        self.kv_norm = c128.nn.RMSNorm(config.head_dim, config.rms_norm_eps)
        self.wo_a = linear(width // config.o_groups, config.o_groups * config.o_lora_rank)
        self.wo_b = linear(config.o_groups * config.o_lora_rank, hidden)
        self.sinks_param = nn.ParameterDict({"weight": torch.zeros(config.num_attention_heads)})
        makes, selects = layer in config.kv_source_layer_ids, layer in config.index_source_layer_ids
        self.compressor = Compressor(config, self.ratio) if makes else None
        self.indexer = Indexer(config, layer) if selects else None
        rotary = c128.nn.AttentionConfig(
            layer_type="heavily_compressed_attention" if self.ratio else "sliding_attention",
            head_dim=config.head_dim,
            partial_rotary_factor=config.qk_rope_head_dim / config.head_dim,
            rope_parameters=config.rope_scaling,
        )
        self.rotary_emb = c128.nn.RotaryEmbedding(rotary)

    def forward(self, x: Tensor, batch: c128.Batch, shared: Shared) -> tuple[Tensor, Shared]:
        config, rope = self.config, self.rotary_emb(c128.positions(batch))
        q_latent = self.q_norm(self.wq_a(x))
        kv = c128.fake_quantize(c128.apply_rope(self.kv_norm(self.wkv(x)), *rope), "fp8", 32)
        if self.compressor is not None:
            pooled = self.compressor(x, batch)
            entry_rope = self.rotary_emb(c128.entry_positions(batch, self.ratio))
            entries = c128.fake_quantize(c128.apply_rope(pooled, *entry_rope), "nvfp4", 16)
            shared = Shared(entries, self.indexer.keys_of(pooled, entry_rope))
        if self.indexer is not None:
            shared = self.indexer(x, q_latent, rope, batch, shared)

        listed = {"entries": shared.entries, "indices": shared.indices, "ratio": self.ratio}
        out = c128.compressed_attention(
            self.wq_b(q_latent).unflatten(1, (-1, config.head_dim)),
            kv,
            **listed if self.ratio else {},
            offsets=batch,
            window=config.sliding_window,
            sink=self.sinks_param["weight"],
            rope=rope,
        )
        groups = out.flatten(1).unflatten(1, (config.o_groups, -1))
        matrices = self.wo_a.weight.unflatten(0, (config.o_groups, -1))
        return self.wo_b(torch.einsum("ngc,grc->ngr", groups, matrices).flatten(1)), shared


class Stack(nn.ModuleList):
    """The attention layers alone, with a plain residual in place of the rest of the model."""

    def __init__(self, config: Config) -> None:
        super().__init__(Attention(config, layer) for layer in range(len(config.compress_ratios)))

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        batch, shared = c128.Batch(offsets, x.shape[0], ratios=[1, 2]), Shared()
        for layer in self:
            y, shared = layer(x, batch, shared)
            x = x + y
        return x


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    config = Config()
    stack = Stack(config).to(device, dtype)
    offsets = torch.tensor([0, 37, 38, 300], device=device)
    x = torch.randn(300, config.hidden_size, device=device, dtype=dtype)
    loss = torch.compile(stack, fullgraph=True)(x, offsets).float().square().mean()
    loss.backward()
    trained = sum(parameter.grad is not None for parameter in stack.parameters())
    print(f"The loss is {loss.item():.3f}, and {trained} parameters have gradients.")


if __name__ == "__main__":
    main()
