"""Reads what an unpatched model has left in a cache.

Each layer of such a cache has its last keys. For each compressor it also has the entries, and the
inputs that later entries need, in a form that depends on the release of transformers.
"""

from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._cache.tensors import INDEXER, Held, TensorCache, last_places, refuse_where, take
from c128_inductor._compat import fail, forbids_graph_breaks
from c128_inductor.hf._attention import loaded
from c128_inductor.hf._recorded import Recorded, recorded_keys, sure_calls
from c128_inductor.nn._rounding import rounded_for_indexer, rounded_keys

_CACHE = "this cache, which no patched model filled,"
_OTHER_KEYS = "holds keys from another model, from prefix tuning or from a call that failed"


class _Compressed(NamedTuple):
    """What one compressor has made of the rows' tokens, and kept of them."""

    entries: Tensor  # `[B, E, D]`, where a row may end in spare ones
    tail: Tensor  # `[B, T, 2 * C]`: `kv` and `score`, from the first group that is still needed


class Conversion:
    """Makes a `TensorCache` of transformers' `layers`, with their autograd graph.

    Attributes:
        is_token: `[B, T]` on the CPU, for all the columns that `layers` were given.
        are_sure: for the latest recorded calls, whether `crop` may drop each.
        least: `[B, 1]`, the lengths under which a row would need what was not copied.
    """

    def __init__(self, layers: list[Any], is_token: Tensor) -> None:
        self.layers, self.is_token = layers, is_token
        self.lengths = is_token.sum(1, keepdim=True)
        self.least = torch.zeros_like(self.lengths)
        self.are_sure = sure_calls(layers)

    @property
    def held_columns(self) -> int:
        """How many of the last columns the first layer has keys for."""
        return recorded_keys(self.layers[0], self.is_token.shape[1], self.are_sure)[0].shape[1]

    def run(self, attentions: list[Any]) -> TensorCache:
        if len(self.layers) != len(attentions):
            _refuse(f"has {len(self.layers)} layers, where the model has {len(attentions)}")
        # The call that follows may have gradients, though its planning has none. This enables them.
        with nullcontext() if forbids_graph_breaks() else torch.inference_mode(False):
            layers = [self._held(*pair) for pair in zip(attentions, self.layers, strict=True)]
            ends = [x.flatten().to(layers[0]["window"].device) for x in (self.lengths, self.least)]
        return TensorCache(layers, *ends)

    def _held(self, attention: Any, layer: Any) -> Held:
        config = attention.config
        held = {"window": self._keys(layer, config)}
        parts = [] if config._ratio is None else [("", "compressor", attention.compressor)]
        if config._is_sparse:
            parts.append((INDEXER, "indexer", attention.compressor.indexer))
        for prefix, name, compressor in parts:
            entries, tail = self._compressed(layer, name, compressor, config)
            held[prefix + "entries"] = F.pad(entries, (0, 0, 0, 1))  # so that it has a row
            held[prefix + "groups"] = self._groups(layer, name, tail, config)
        if config.quantize_keys:
            rotary = int(config.head_dim * config._rope["partial_rotary_factor"])
            for name in held.keys() & {"window", "entries"}:
                held[name] = rounded_keys(held[name].flatten(0, 1), rotary).view_as(held[name])
            for name in held.keys() & {INDEXER + "entries"}:
                held[name] = rounded_for_indexer(held[name])
        return held

    def _keys(self, layer: Any, config: Any) -> Tensor:
        rows, columns = self.is_token.shape
        keys, values = layer.keys, layer.values
        fits = layer.get_seq_length() == columns and keys.shape[:2] == (rows, 1)
        if not fits or keys.shape[3] != config.head_dim or keys.shape != values.shape:
            _refuse(_OTHER_KEYS)
        # DeepSeek-V4's keys are its values. Those of padding may be NaN.
        _refuse_where((keys != values) & ~(keys.isnan() & values.isnan()), _OTHER_KEYS)
        keys, first = recorded_keys(layer, columns, self.are_sure)
        start, is_dropped = columns - keys.shape[1], torch.arange(columns, device="cpu") < first
        dropped = (self.is_token & is_dropped).sum(1, keepdim=True)
        least = (dropped + config.sliding_window - 1).where(dropped > 0, 0)
        lacks, reason = least > self.lengths, "has dropped keys that are still in a row's window"
        _refuse_where(
            lacks & ~self.is_token.all(),
            f"{reason}, as columns that the mask hides took their room",
        )
        _refuse_where(lacks, f"{reason}, as it was cropped")
        self.least = self.least.maximum(least)
        keys = F.pad(keys, (0, 0, 1, 0))  # so that it has a row
        return take(keys, last_places(self.is_token, keys.shape[1]) + 1 - start)

    def _groups(self, layer: Any, name: str, tail: Tensor, config: Any) -> Tensor:
        """The compressor's last inputs, from its tail and from its records."""
        ratio, overlap = config._ratio, config._is_sparse
        records = Recorded.latest_first(layer, name)[: len(self.are_sure)]
        calls = [x.in_order(overlap) for x in records]
        width = tail.shape[1] + sum(inputs.shape[1] for inputs, _, _ in calls)
        positions = self.lengths + torch.arange(-width, 0, device="cpu")
        first, least = (self.lengths // ratio - int(overlap)) * ratio, self.lengths
        groups = take(tail, positions - first)
        for (inputs, start, earlier_length), is_sure in zip(calls, self.are_sure, strict=True):
            is_earlier = (positions < first).to(tail.device)[..., None]
            groups = take(inputs, positions - start).where(is_earlier, groups)
            first, least = first.minimum(start), earlier_length.where(is_sure, least)
        self.least = self.least.maximum(least)
        return groups

    def _compressed(self, layer: Any, name: str, compressor: Any, config: Any) -> _Compressed:
        (ratio, width), found = compressor.position_bias.shape, None
        if name in getattr(layer, "compression_tails", {}):
            found = _Compressed(layer.compressed_states[name], layer.compression_tails[name])
        elif getattr(layer, "buffer_kv", {}).get(name) is not None:
            found = self._buffered(layer, name, compressor, config)
        shape = len(self.lengths), ratio * (1 + config._is_sparse), 2 * width
        if found is None or found.tail.shape != shape:
            _refuse(
                f"lacks the state of this model's {name}, as after prefix tuning, or after a crop "
                "that followed a change of rows"
            )
        lacks = self.lengths // ratio > found.entries.shape[1]
        _refuse_where(lacks, f"has too few entries of the {name} for its tokens")
        return found

    def _buffered(self, layer: Any, name: str, compressor: Any, config: Any) -> _Compressed:
        """transformers 5.17 keeps the unfinished group, and half of the one before it."""
        (rows, columns), ratio = self.is_token.shape, config._ratio
        entries, kv, score = (
            x[name] for x in (layer.compressed_kv, layer.buffer_kv, layer.buffer_gate)
        )
        _refuse_where(
            ~self.is_token, "has padding, which this release of transformers pools into the entries"
        )
        if (len(kv), entries.shape[1], kv.shape[1]) != (rows, *divmod(columns, ratio)):
            _refuse(
                "has entries of other tokens than its keys, as after a crop or a change of rows"
            )
        tail = F.pad(torch.cat([kv, score], dim=2), (0, 0, 0, ratio - kv.shape[1]))
        if not config._is_sparse:
            return _Compressed(entries, tail)
        earlier, width = torch.zeros_like(tail), compressor.position_bias.shape[1] // 2
        if columns >= ratio:  # its scores have had the bias added
            score = layer.overlap_gate[name]
            with loaded(compressor), torch.set_grad_enabled(score.requires_grad):
                score = score - compressor.position_bias[:, :width]
            earlier = torch.cat([F.pad(x, (0, width)) for x in (layer.overlap_kv[name], score)], 2)
        return _Compressed(entries, torch.cat([earlier, tail], dim=1))


def _refuse(reason: str) -> NoReturn:
    fail(ValueError, f"{_CACHE} {reason}")


def _refuse_where(condition: Tensor, reason: str) -> None:
    refuse_where(condition, f"{_CACHE} {reason}")
