"""The attention layer."""

from dataclasses import fields
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import form_of
from c128_inductor._batch.slice import slice_of
from c128_inductor._cache.layer import LayerCache, check_cache
from c128_inductor._cache.model import Cache
from c128_inductor._checks import FLOATS, INDICES, check_tensor
from c128_inductor._compat import fail
from c128_inductor._config import AttentionConfig
from c128_inductor._functional.compressed import compress, compressed_attention
from c128_inductor._functional.indexer import index_topk, indexer_loss
from c128_inductor._functional.positions import apply_rope
from c128_inductor.kernels.common.formulas import widen
from c128_inductor.nn._parts import Compressor, GroupedLinear, Indexer, RMSNorm
from c128_inductor.nn._rotary import RotaryEmbedding


class CompressedAttention(nn.Module):
    """transformers' `DeepseekV4Attention`, with its `state_dict` keys, for ragged batches."""

    # `c128.distributed` sets these.
    _head_mesh: DeviceMesh | None = None
    _context_mesh: DeviceMesh | None = None

    def __init__(self, config: AttentionConfig) -> None:
        super().__init__()
        if not isinstance(config, AttentionConfig):
            raise TypeError(f"config must be an AttentionConfig, got {type(config).__name__}")
        self.config = config
        hidden, eps, ratio = config.hidden_size, config.rms_norm_eps, config._ratio
        width = config._width
        self.sinks = nn.Parameter(torch.zeros(config.num_attention_heads))
        self.q_a_proj = nn.Linear(hidden, config.q_lora_rank, bias=False)
        self.q_a_norm = RMSNorm(config.q_lora_rank, eps)
        self.q_b_proj = nn.Linear(config.q_lora_rank, width, bias=False)
        self.kv_proj = nn.Linear(hidden, config.head_dim, bias=False)
        self.kv_norm = RMSNorm(config.head_dim, eps)
        self.o_a_proj = GroupedLinear(width // config.o_groups, config.o_lora_rank, config.o_groups)
        self.o_b_proj = nn.Linear(config.o_groups * config.o_lora_rank, hidden, bias=False)
        compressor = None if ratio is None else Compressor(config, ratio, config.head_dim)
        if compressor and ratio and config._is_sparse:
            compressor.indexer = Indexer(config, ratio)
        self.compressor: Any = compressor
        self.rotary_emb = RotaryEmbedding(config)
        self.register_load_state_dict_post_hook(_move_rotary)

    @classmethod
    def from_hf(cls, attention: Any) -> Self:
        """A layer that shares and calls the submodules of a `DeepseekV4Attention`."""
        if not all(hasattr(attention, name) for name in ("config", "layer_type", "o_a_proj")):
            raise TypeError(
                f"attention must be a DeepseekV4Attention, got {type(attention).__name__}"
            )
        if attention.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, got {attention.attention_dropout}")
        ours = ("layer_type", "train_indexer")
        names = [spec.name for spec in fields(AttentionConfig) if spec.name not in ours]
        sizes = {name: getattr(attention.config, name) for name in names}
        config = AttentionConfig(layer_type=attention.layer_type, **sizes)

        with torch.device("meta"):
            layer = cls(config)
        _check_layout(attention, layer)
        device = attention.sinks.device  # meta for an offloaded layer, which still runs
        layer.rotary_emb.to_empty(device="cpu" if device.type == "meta" else device)
        layer.sinks = attention.sinks
        for name, child in list(layer.named_children()):
            if child is not layer.rotary_emb:
                setattr(layer, name, getattr(attention, name))
        layer.training = attention.training
        return layer

    @property
    def cache_config(self) -> AttentionConfig:
        return self.config

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.sinks)

    def forward(
        self,
        x: Tensor,
        offsets: Tensor | Batch | None = None,
        *,
        cache: Cache | LayerCache | None = None,
        indices: Tensor | None = None,
        return_indices: bool = False,
        return_indexer_loss: bool = False,
    ) -> Any:
        """`x` is `[N, hidden]` beside `offsets`, jagged `[B, j, hidden]` or `[B, T, hidden]`.

        With a `cache`, `offsets` is what its `extend` returned, and there are no gradients.
        A sparse layer attends to `indices` `[N, K]` if they are given, and else to its indexer's
        choice. The result is `y`, or a tuple of `y`, the indices and the indexer's loss `[N]`, of
        which the last two are there as asked for.
        """
        config = self.config
        check_tensor("x", x, FLOATS)
        asks_for_indexer = indices is not None or return_indices or return_indexer_loss
        if asks_for_indexer and not config._is_sparse:
            fail(ValueError, f"only a sparse layer has indices, and this is {config.layer_type}")
        if return_indexer_loss and cache is not None:  # before anything is stored
            fail(ValueError, "return_indexer_loss must be False with a cache, which is for serving")
        if self._context_mesh is not None:
            offsets = slice_of(x, offsets, self._context_mesh, config._ratio)
        part = cache[self] if isinstance(cache, Cache) else cache
        check_cache(offsets, part)
        form = form_of("x", x, [config.hidden_size], offsets, config._ratio)
        batch = form.batch
        positions, live = batch._locate()
        cos, sin = self.rotary_emb(positions)
        # A NaN in the padding, of x or of the result's gradient, would reach the weights'.
        x = form.pack("x", x, config.hidden_size).where(live[:, None], 0)

        latent = self.q_a_norm(self.q_a_proj(x))
        q = self.q_b_proj(latent).unflatten(1, (-1, config.head_dim))
        kv = apply_rope(self.kv_norm(self.kv_proj(x)), cos, sin).to(q.dtype)
        entries: Any = None
        if self.compressor is not None:
            entries = self._entries(self.compressor, x, batch, part).to(q.dtype)

        common: dict[str, Any] = {"offsets": batch, "ratio": config._ratio}
        if indices is not None:
            check_tensor("indices", indices, INDICES, x.device)
            indices = form.pack("indices", indices, "K")
        selects = indices is None or part is not None  # which is how a cache gets the new keys
        if config._is_sparse and (selects or return_indexer_loss):
            of_indexer = None if part is None else part.indexer
            indexer = self._indexer_inputs(x.detach(), latent.detach(), cos, sin, batch, of_indexer)
            if selects:
                best = index_topk(*indexer, config.index_topk, cache=of_indexer, **common)
                indices = best if indices is None else indices

        common |= {"q_norm_eps": config.rms_norm_eps, "rope": (cos, sin)}
        options: dict[str, Any] = {
            "window": config.sliding_window,
            "sink": self._local(self.sinks),
            "indices": indices,
            "cache": part,
        }
        out, lse = compressed_attention(q, kv, entries, return_lse=True, **options, **common)
        groups = out.flatten(1).unflatten(1, (-1, config._width // config.o_groups))
        y = self.o_b_proj(self.o_a_proj(groups).flatten(1)).where(live[:, None], 0)
        results = [y if part is None else y.detach()]
        if indices is not None and return_indices:
            results.append(indices)
        if indices is not None and return_indexer_loss:
            common["head_mesh"] = self._head_mesh
            results.append(indexer_loss(*indexer, indices, q, entries, lse, **common))
        return tuple(map(form.unpack, results)) if len(results) > 1 else form.unpack(results[0])

    def _local(self, parameter: Any) -> Tensor:
        return parameter if self._head_mesh is None else parameter.to_local()

    def _entries(self, compressor: Any, x: Tensor, batch: Batch, part: LayerCache | None) -> Tensor:
        inputs = (
            compressor.kv_proj(x),
            compressor.gate_proj(x),
            self._local(compressor.position_bias),
        )
        entries = compress(*inputs, offsets=batch, overlap=self.config._is_sparse, cache=part)
        cos, sin = self.rotary_emb(batch._entry_positions(compressor.position_bias.shape[0]))
        return apply_rope(compressor.kv_norm(entries), cos, sin)

    def _indexer_inputs(
        self,
        x: Tensor,
        latent: Tensor,
        cos: Tensor,
        sin: Tensor,
        batch: Batch,
        part: LayerCache | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads, channels = self.config.index_n_heads, self.config.index_head_dim
        indexer = self.compressor.indexer
        q = indexer.q_b_proj(latent).unflatten(1, (heads, channels))
        keys = self._entries(indexer, x, batch, part).to(q.dtype)
        weights = widen(indexer.scorer.weights_proj(x)) * (heads * channels) ** -0.5
        return apply_rope(q, cos.unsqueeze(1), sin.unsqueeze(1)), keys, weights


def _move_rotary(layer: CompressedAttention, _: Any) -> None:
    """With `assign=True` the weights bring their own device, and the frequencies are not saved."""
    if not layer.sinks.is_meta and layer.rotary_emb.inv_freq.device != layer.sinks.device:
        layer.rotary_emb.to_empty(device=layer.sinks.device)


def _check_layout(theirs: nn.Module, ours: nn.Module, path: str = "") -> None:
    """The same parts hold weights in both. A projection or a norm may be of any class."""
    expected, found = _weighted_parts(ours), _weighted_parts(theirs)
    for name in sorted(expected ^ found):
        verb = "has" if name in found else "lacks"
        raise ValueError(f"the layout of this attention is unknown: it {verb} {path}{name}")
    for name, part in ours.named_children():
        if name in expected and not hasattr(part, "weight"):
            _check_layout(getattr(theirs, name), part, f"{path}{name}.")


def _weighted_parts(module: nn.Module) -> set[str]:
    return {name.partition(".")[0] for name in module.state_dict(keep_vars=True)}
