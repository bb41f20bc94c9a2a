"""Copies what an unpatched model has left in a cache into a `c128.Cache`.

Each layer of such a cache has its last keys. For each compressor it also has the entries, and the
inputs that later entries need, in a form that depends on the release of transformers.
"""

from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._cache.model import Cache
from c128_inductor._cache.training import Shadows
from c128_inductor._compat import outside_func_grad
from c128_inductor.hf._attention import loaded
from c128_inductor.hf._history import History
from c128_inductor.hf._recorded import Recorded, recorded_calls
from c128_inductor.kernels.common import pages
from c128_inductor.nn._rounding import rounded_for_indexer, rounded_keys


class _Compressed(NamedTuple):
    """What one compressor has made of the rows' tokens, and kept of them."""

    entries: Tensor  # `[B, E, D]`, where a row may end in spare ones
    tail: Tensor  # `[B, T, 2 * C]`: `kv` and `score`, from the first group that is still needed


class Conversion:
    """Fills an empty `cache` from transformers' `layers`. Each row of those gets a slot.

    Attributes:
        is_token: `[B, T]` on the CPU, for all the columns that `layers` were given.
        calls: how many of the latest recorded calls are copied, so that `crop` can drop them.
        history: the graph of what was copied, if that has one.
    """

    def __init__(self, cache: Cache, layers: list[Any], is_token: NDArray[np.bool_]) -> None:
        self.cache, self.layers, self.is_token = cache, layers, torch.from_numpy(is_token)
        self.lengths = self.is_token.sum(1, keepdim=True)
        self.calls = recorded_calls(layers)
        self.history: History | None = None

    @torch.inference_mode(False)
    @torch.enable_grad()  # a later call may have gradients, though this one has none
    def run(self) -> None:
        cache, counts = self.cache, self.lengths.flatten().tolist()
        if len(self.layers) != len(cache.layers):
            _refuse(f"has {len(self.layers)} layers, where the model has {len(cache.layers)}")
        cache._allocator.extend([*range(len(counts))], counts)
        history = History.of_step(cache, counts, None)
        for attention, number in cache._layer_numbers.items():
            shadows: Any = history.shadows[number]
            self._copy_layer(attention, self.layers[number], shadows, history)
            shadows.has_step = True
            if any(pool.requires_grad for pool in shadows.pools.values()):
                self.history = history
        outside_func_grad(cache._count_every_token)()

    def _copy_layer(self, attention: Any, layer: Any, shadows: Shadows, history: History) -> None:
        config, memory = attention.config, self.cache[attention]
        rotary = int(config.head_dim * config._rope["partial_rotary_factor"])

        def store(target: Any, name: str, values: Tensor, numbers: Tensor, is_held: Tensor) -> None:
            """`numbers` counts the tokens or the entries in `values`, within their sequences."""
            device = getattr(target, name).device
            rows = _rows(history, name, target._ratio, numbers, is_held).to(device)
            values = values[is_held.to(values.device)].to(device)
            if config.quantize_keys and name != "groups":
                is_index = target is not memory
                values = rounded_for_indexer(values) if is_index else rounded_keys(values, rotary)
            _write(target, name, rows, values)
            if values.requires_grad and target is memory:  # the indexer's choice has no gradient
                shadows.write(name, rows, values)

        store(memory, "window", *self._keys(layer, memory))
        if (ratio := memory._ratio) is None:
            return
        parts = [("compressor", attention.compressor, memory)]
        if memory.indexer is not None:
            parts.append(("indexer", attention.compressor.indexer, memory.indexer))
        for name, compressor, target in parts:
            entries, tail = self._compressed(layer, name, compressor, target)
            numbers = torch.arange(entries.shape[1], device="cpu")
            store(target, "entries", entries, numbers, numbers < self.lengths // ratio)
            first = (self.lengths // ratio - int(target._overlap)) * ratio
            numbers = first + torch.arange(tail.shape[1], device="cpu")
            least, ring = self.lengths, self.cache._rings.group_rows(ratio)
            calls = Recorded.latest_first(layer, name)[: self.calls]
            recorded = [x.in_order(target._overlap) for x in reversed(calls)]
            for inputs, places, span in [*recorded, (tail, numbers, least)]:
                is_held = (places >= (self.lengths - ring).clamp(min=0)) & (places < span[:, -1:])
                store(target, "groups", inputs, places, is_held)
                least = least.minimum(span[:, :1])
            self._limit_rollback(least)

    def _keys(self, layer: Any, memory: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's keys `[B, T, D]`, their positions, and which of them the ring takes."""
        rows, columns = self.is_token.shape
        keys, values = layer.keys, layer.values
        fits = layer.get_seq_length() == columns and keys.shape[:2] == (rows, 1)
        if not fits or keys.shape[3] != memory._channels or not _are_same(keys, values):
            _refuse("holds keys from another model, from prefix tuning or from a call that failed")
        keys = keys[:, 0, :columns]  # a static layer may have spare columns
        start = columns - keys.shape[1]
        dropped = self.is_token[:, :start].sum(1, keepdim=True)
        least = (dropped + memory._window - 1).where(dropped > 0, 0)
        if (least > self.lengths).any():
            cause = "it was cropped" if self.is_token.all() else "padding took their room"
            _refuse(f"has dropped keys that are still in a row's window, as {cause}")
        self._limit_rollback(least)
        positions = self.is_token.cumsum(1)[:, start:] - 1
        return (
            keys,
            positions,
            self.is_token[:, start:] & (positions >= self.lengths - memory._ring),
        )

    def _compressed(self, layer: Any, name: str, compressor: Any, memory: Any) -> _Compressed:
        ratio, found = memory._ratio, None
        if name in getattr(layer, "compression_tails", {}):
            found = _Compressed(layer.compressed_states[name], layer.compression_tails[name])
        elif getattr(layer, "buffer_kv", {}).get(name) is not None:
            found = self._buffered(layer, name, compressor, memory)
        shape = len(self.lengths), ratio * (1 + memory._overlap), memory.groups.shape[2]
        if found is None or found.tail.shape != shape:
            _refuse(
                f"lacks the state of this model's {name}, as after prefix tuning, or after a crop "
                "that followed a change of rows"
            )
        if found.entries.shape[1] < self.lengths.max() // ratio:
            _refuse(f"has too few entries of the {name} for its tokens")
        return found

    def _buffered(self, layer: Any, name: str, compressor: Any, memory: Any) -> _Compressed:
        """transformers 5.17 keeps the unfinished group, and half of the one before it."""
        (rows, columns), ratio = self.is_token.shape, memory._ratio
        entries, kv, score = (
            x[name] for x in (layer.compressed_kv, layer.buffer_kv, layer.buffer_gate)
        )
        if not self.is_token.all():
            _refuse("has padding, which this release of transformers pools into the entries")
        if (len(kv), entries.shape[1], kv.shape[1]) != (rows, *divmod(columns, ratio)):
            _refuse(
                "has entries of other tokens than its keys, as after a crop or a change of rows"
            )
        tail = F.pad(torch.cat([kv, score], dim=2), (0, 0, 0, ratio - kv.shape[1]))
        if not memory._overlap:
            return _Compressed(entries, tail)
        earlier, width = torch.zeros_like(tail), memory._channels
        if columns >= ratio:  # its scores have had the bias added
            score = layer.overlap_gate[name]
            with loaded(compressor), torch.set_grad_enabled(score.requires_grad):
                score = score - compressor.position_bias[:, :width]
            earlier = torch.cat([F.pad(x, (0, width)) for x in (layer.overlap_kv[name], score)], 2)
        return _Compressed(entries, torch.cat([earlier, tail], dim=1))

    def _limit_rollback(self, least: Tensor) -> None:
        """`least` is `[B, 1]`: the lengths under which a row would need what was not copied."""
        for slot, length in enumerate(least.flatten().tolist()):
            sequence = self.cache._allocator.sequences[slot]
            sequence.min_length = max(sequence.min_length, length)


@outside_func_grad
def _rows(history: History, name: str, ratio: int, numbers: Tensor, is_held: Tensor) -> Tensor:
    pairs = zip(history.places, numbers.expand_as(is_held), is_held, strict=True)
    found = [history.rows(name, ratio, place, n[held].numpy()) for place, n, held in pairs]
    return torch.from_numpy(np.concatenate(found))


@outside_func_grad
def _write(memory: Any, name: str, rows: Tensor, values: Tensor) -> None:
    pool = getattr(memory, name)
    if name == "groups":
        pool.flatten(0, 1)[rows] = values.detach().to(pool.dtype)
    else:
        pages.write(pool, rows, values.detach())


def _are_same(keys: Tensor, values: Tensor) -> bool:
    """DeepSeek-V4's keys are its values. Those of padding may be NaN."""
    return keys.shape == values.shape and torch.allclose(keys, values, 0, 0, equal_nan=True)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"this cache, which no patched model filled, {reason}")
