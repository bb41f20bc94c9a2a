"""The attention layer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Form, form_of
from c128_inductor._batch.slice import slice_of
from c128_inductor._cache.layer import LayerCache
from c128_inductor._cache.model import Cache
from c128_inductor._checks import FLOATS, INDICES, check_tensor
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._config import SPARSE, AttentionConfig
from c128_inductor._functional.attention import compressed_attention
from c128_inductor._functional.binding import bind
from c128_inductor._functional.compress import compress
from c128_inductor._functional.indexer import index_topk, indexer_loss
from c128_inductor._functional.positions import apply_rope
from c128_inductor.kernels.common.formulas import widen
from c128_inductor.nn._parts import Compressor, GroupedLinear, Indexer, RMSNorm
from c128_inductor.nn._rotary import RotaryEmbedding
from c128_inductor.nn._rounding import rounded_for_indexer, rounded_keys
from c128_inductor.nn._small_steps import project

Rope = tuple[Tensor, Tensor]


class Projections(NamedTuple):
    """What the layer computes from each token alone. None is for a part that it does not have."""

    q: Any
    kv: Any
    pooled_kv: Any = None  # this and the next are the compressor's inputs
    pooled_score: Any = None
    index_kv: Any = None  # and these the inputs of the indexer's
    index_score: Any = None
    index_q: Any = None
    index_weights: Any = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Projections":
        return Projections(*[None if x is None else function(x) for x in self])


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
        return cls._sharing(attention)

    @classmethod
    def _sharing(cls, attention: Any, **overrides: Any) -> Self:
        if not all(hasattr(attention, name) for name in ("config", "layer_type", "o_a_proj")):
            raise TypeError(
                f"attention must be a DeepseekV4Attention, got {type(attention).__name__}"
            )
        if attention.attention_dropout:
            raise ValueError(f"attention_dropout must be 0, got {attention.attention_dropout}")
        config = AttentionConfig._from_hf(attention.config, attention.layer_type, **overrides)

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
        """Attend over `x`: packed `[N, hidden]`, jagged `[B, j, hidden]` or dense `[B, T, hidden]`.

        With a `cache`, `offsets` is what its `extend` returned, and there are no gradients.
        A sparse layer attends to `indices` `[N, K]` if they are given, and else to its indexer's
        choice. The result is `y`. If either is asked for, it is a tuple of `y` and then the indices
        or the indexer's loss `[N]`, or both.
        """
        form = self._form(x, offsets, cache, return_indexer_loss)
        indices = self._given_indices(form, indices, return_indices or return_indexer_loss)
        batch = form.batch
        positions, is_token = batch._locate()
        # Padding is zeroed on the way in and out, or a NaN there would reach the gradients.
        x = form.pack("x", x, self.config.hidden_size).where(is_token[:, None], 0)

        needs_indexer = indices is None or return_indexer_loss or batch._stores_keys
        projections = self._project(x, needs_indexer)
        out, indices, loss = self._mix(projections, batch, positions, indices, return_indexer_loss)
        results: list[Any] = [self._project_out(out).where(is_token[:, None], 0)]
        if return_indices:
            results.append(indices)
        if return_indexer_loss:
            results.append(loss)
        return tuple(map(form.unpack, results)) if len(results) > 1 else form.unpack(results[0])

    def _form(
        self,
        x: Tensor,
        offsets: Tensor | Batch | None,
        cache: Cache | LayerCache | None,
        with_loss: bool,
    ) -> Form:
        check_tensor("x", x, FLOATS)
        if self._context_mesh is not None:
            offsets = slice_of(x, offsets, self._context_mesh, self.config._ratio)
        offsets = bind("layer with its loss" if with_loss else "layer", offsets, cache, self)
        return form_of("x", x, [self.config.hidden_size], offsets, self.config._ratio)

    def _given_indices(self, form: Form, indices: Any, asks_for_indexer: bool) -> Tensor | None:
        """The caller's `indices`, packed. They are checked before anything is stored in a cache."""
        if (asks_for_indexer or indices is not None) and not self.config._is_sparse:
            kind = self.config.layer_type
            fail(ValueError, f"only a sparse layer has indices, and this is {kind}")
        if indices is None:
            return None
        check_tensor("indices", indices, INDICES, form.batch.offsets.device)
        return form.pack("indices", indices, "K")

    def _project(self, x: Tensor, needs_indexer: bool = True) -> Projections:
        """`x` may have any leading dimensions, and the submodules are called with those."""
        latent, compressor = self._norm(self.q_a_norm, project(self.q_a_proj, x)), self.compressor
        results = [
            project(self.q_b_proj, latent),
            self._norm(self.kv_norm, project(self.kv_proj, x)),
        ]
        if compressor is not None:
            results += [project(compressor.kv_proj, x), project(compressor.gate_proj, x)]
        if self.config._is_sparse and needs_indexer:
            indexer = compressor.indexer
            x, latent = x.detach(), latent.detach()  # the indexer's loss trains the indexer alone
            results += [
                project(indexer.kv_proj, x),
                project(indexer.gate_proj, x),
                project(indexer.q_b_proj, latent),
            ]
            results.append(project(indexer.scorer.weights_proj, x))
            if results[-1].shape[-1] != self.config.index_n_heads:
                fail(
                    ValueError,
                    f"the indexer must have all its {self.config.index_n_heads} heads, got "
                    f"{as_text(results[-1].shape[-1])}: a plan that shards them is not served, so "
                    "take the indexer out of the model's expert-parallel plan",
                )
        return Projections(*results)

    def _norm(self, module: Any, x: Tensor) -> Tensor:
        return module(x)

    def _mix(
        self,
        projections: Projections,
        batch: Batch,
        positions: Tensor,
        indices: Tensor | None = None,
        with_loss: bool = False,
        attend: Callable[..., Any] | None = None,
    ) -> tuple[Tensor, Any, Any]:
        """Attention's output for packed projections, the indices and the indexer's loss."""
        config, ratio, eps = self.config, self.config._ratio, self.config.rms_norm_eps
        rope = self.rotary_emb(positions)
        q = projections.q.unflatten(1, (-1, config.head_dim))
        kv = apply_rope(projections.kv, *rope).to(q.dtype)
        entries: Any = None
        if ratio is not None:
            entry_rope = self._entry_rope(batch, ratio) if batch._may_close_groups() else None
            pooled = projections.pooled_kv, projections.pooled_score
            entries = self._entries(self.compressor, *pooled, batch, entry_rope).to(q.dtype)
        if config.quantize_keys:
            kv = rounded_keys(kv, 2 * rope[0].shape[1])
            entries = None if entries is None else rounded_keys(entries, 2 * rope[0].shape[1])
        if projections.index_q is not None:
            indices, indexer = self._select(
                projections, batch, rope, entry_rope, indices, with_loss
            )

        shared: dict[str, Any] = {"offsets": batch, "ratio": ratio, "q_norm_eps": eps, "rope": rope}
        window, sink = config.sliding_window, self._local(self.sinks)
        out, lse = (attend or compressed_attention)(
            q, kv, entries, window=window, sink=sink, indices=indices, return_lse=True, **shared
        )
        if not with_loss:
            return out, indices, None
        inputs: Any = *indexer, indices, q, entries, lse
        return out, indices, indexer_loss(*inputs, head_mesh=self._head_mesh, **shared)

    def _entry_rope(self, batch: Batch, ratio: int) -> Rope:
        return self.rotary_emb(batch._entry_positions(ratio))

    def _entries(
        self, compressor: Any, kv: Tensor, score: Tensor, batch: Batch, rope: Rope | None
    ) -> Tensor:
        """The pooled, normalised and rotated entries of the layer's compressor or the indexer's.

        `rope` is None if there are only spare rows.
        """
        ape = self._local(compressor.position_bias)
        entries = compress(kv, score, ape, offsets=batch, overlap=self.config._is_sparse)
        return entries if rope is None else apply_rope(compressor.kv_norm(entries), *rope)

    def _select(
        self,
        projections: Projections,
        batch: Batch,
        rope: Rope,
        entry_rope: Rope | None,
        indices: Tensor | None,
        with_loss: bool,
    ) -> tuple[Tensor, Any]:
        """The indices to attend to, and the indexer's queries, keys and weights for its loss."""
        config, batch = self.config, batch._for_indexer()
        heads, channels = config.index_n_heads, config.index_head_dim
        ratio, pooled = (
            config.compress_rates[SPARSE],
            (projections.index_kv, projections.index_score),
        )
        keys = self._entries(self.compressor.indexer, *pooled, batch, entry_rope)
        keys = keys.to(projections.index_q.dtype)
        keys = rounded_for_indexer(keys) if config.quantize_keys else keys
        if indices is None:
            indices = batch._every_entry(ratio, config.index_topk)
        if indices is not None:
            batch._store_index_keys(keys, ratio)
            if not with_loss:
                return indices, None

        q = projections.index_q.unflatten(1, (heads, channels))
        q = apply_rope(q, rope[0].unsqueeze(1), rope[1].unsqueeze(1))
        q = rounded_for_indexer(q) if config.quantize_keys else q
        weights = widen(projections.index_weights) * (heads * channels) ** -0.5
        if indices is None:
            indices = index_topk(q, keys, weights, config.index_topk, ratio=ratio, offsets=batch)
        return indices, (q, keys, weights)

    def _project_out(self, out: Tensor) -> Tensor:
        """`out` is `[..., H, D]`."""
        groups = out.flatten(-2).unflatten(-1, (-1, self.config._width // self.config.o_groups))
        # transformers' grouped linear fails on zero rows, so it is then given one of padding.
        # If tracing does not know the row count, it takes it to be positive.
        if isinstance(self.o_a_proj, GroupedLinear) or expect_true(groups.shape[0] > 0):
            return project(self.o_b_proj, self.o_a_proj(groups).flatten(-2))
        return self.o_b_proj(self.o_a_proj(F.pad(groups, (0, 0, 0, 0, 0, 1)))[:0].flatten(-2))

    def _local(self, parameter: Any) -> Tensor:
        """This rank's part of a parameter, which is a DTensor under tensor parallelism."""
        return parameter if self._head_mesh is None else parameter.to_local()


def _move_rotary(layer: CompressedAttention, _: Any) -> None:
    """Move the frequencies, which are not saved, to the device of weights loaded with `assign`."""
    if not layer.sinks.is_meta and layer.rotary_emb.inv_freq.device != layer.sinks.device:
        layer.rotary_emb.to_empty(device=layer.sinks.device)


def _check_layout(theirs: nn.Module, ours: nn.Module, path: str = "") -> None:
    """Check that the same submodules hold weights in both. Their classes may differ."""
    expected, found = _weighted_parts(ours), _weighted_parts(theirs)
    for name in sorted(expected ^ found):
        verb = "has" if name in found else "lacks"
        raise ValueError(f"the layout of this attention is unknown: it {verb} {path}{name}")
    for name, part in ours.named_children():
        if name in expected and not hasattr(part, "weight"):
            _check_layout(getattr(theirs, name), part, f"{path}{name}.")


def _weighted_parts(module: nn.Module) -> set[str]:
    return {name.partition(".")[0] for name in module.state_dict(keep_vars=True)}
