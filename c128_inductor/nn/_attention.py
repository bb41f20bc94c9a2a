"""The attention layer."""

from dataclasses import fields
from typing import Any, Self

import torch
from torch import Tensor, nn

from c128_inductor._batch import Batch
from c128_inductor._checks import FLOATS, check_tensor
from c128_inductor._forms import form_of
from c128_inductor._functions import apply_rope, compress, compressed_attention
from c128_inductor.nn._config import AttentionConfig
from c128_inductor.nn._parts import Compressor, GroupedLinear, RMSNorm
from c128_inductor.nn._rotary import RotaryEmbedding


class CompressedAttention(nn.Module):
    """transformers' `DeepseekV4Attention`, with its `state_dict` keys, for ragged batches."""

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        if not isinstance(config, AttentionConfig):
            raise TypeError(f"config must be an AttentionConfig, got {type(config).__name__}")
        self.config = config
        hidden, eps, ratio = config.hidden_size, config.rms_norm_eps, config._ratio
        width = config.num_attention_heads * config.head_dim
        self.sinks = nn.Parameter(torch.zeros(config.num_attention_heads))
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_a_norm = RMSNorm(config.q_lora_rank, eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, width, bias=False)
        self.kv_proj = nn.Linear(hidden, config.head_dim, bias=False)
        self.kv_norm = RMSNorm(config.head_dim, eps)
        self.o_a_proj = GroupedLinear(width // config.o_groups, config.o_lora_rank, config.o_groups)
        self.o_b_proj = nn.Linear(config.o_groups * config.o_lora_rank, hidden, bias=False)
        self.compressor = None if ratio is None else Compressor(config, ratio)
        self.rotary_emb = RotaryEmbedding(config)

    @classmethod
    def from_hf(cls, attention: Any) -> Self:
        """A layer that shares and calls the submodules of a `DeepseekV4Attention`."""
        if not all(hasattr(attention, name) for name in ("config", "layer_type", "o_a_proj")):
            raise TypeError(
                f"attention must be a DeepseekV4Attention, got {type(attention).__name__}"
            )
        if attention.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, got {attention.attention_dropout}")
        names = [spec.name for spec in fields(AttentionConfig) if spec.name != "layer_type"]
        sizes = {name: getattr(attention.config, name) for name in names}
        config = AttentionConfig(layer_type=attention.layer_type, **sizes)

        with torch.device("meta"):
            layer = cls(config)
        layer.rotary_emb.to_empty(device=attention.sinks.device)
        layer.sinks = attention.sinks
        for name, child in list(layer.named_children()):
            if child is not layer.rotary_emb:
                setattr(layer, name, getattr(attention, name))
        layer.training = attention.training
        return layer

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.sinks)

    def forward(self, x: Tensor, offsets: Tensor | Batch | None = None) -> Tensor:
        """`x` is `[N, hidden]` beside `offsets`, jagged `[B, j, hidden]` or `[B, T, hidden]`."""
        config = self.config
        check_tensor("x", x, FLOATS)
        form = form_of("x", x, [config.hidden_size], offsets, config._ratio)
        batch = form.batch
        positions, live = batch._locate()
        cos, sin = self.rotary_emb(positions)
        # A NaN in the padding, of x or of the result's gradient, would reach the weights'.
        x = form.pack("x", x, config.hidden_size).where(live[:, None], 0)

        q = self.q_b_proj(self.q_a_norm(self.q_a_proj(x))).unflatten(1, (-1, config.head_dim))
        kv = apply_rope(self.kv_norm(self.kv_proj(x)), cos, sin)
        out = compressed_attention(
            q,
            kv.to(q.dtype),
            self._entries(x, batch, q.dtype),
            offsets=batch,
            ratio=config._ratio,
            window=config.sliding_window,
            sink=self.sinks,
            q_norm_eps=config.rms_norm_eps,
            rope=(cos, sin),
        )
        groups = out.flatten(1).unflatten(1, (config.o_groups, -1))
        y = self.o_b_proj(self.o_a_proj(groups).flatten(1))
        return form.unpack(y.where(live[:, None], 0))

    def _entries(self, x: Tensor, batch: Batch, dtype: torch.dtype) -> Tensor | None:
        if (compressor := self.compressor) is None:
            return None
        ape = compressor.position_bias
        entries = compress(compressor.kv_proj(x), compressor.gate_proj(x), ape, offsets=batch)
        cos, sin = self.rotary_emb(batch._entry_positions(ape.shape[0], entries.shape[0]))
        return apply_rope(compressor.kv_norm(entries), cos, sin).to(dtype)
