"""The cache of a whole model."""

import copy
from array import array
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from c128_inductor._cache.allocator import PageAllocator, SequenceState, integers
from c128_inductor._cache.layer import LayerCache
from c128_inductor._cache.plan import RingSizes, Step, StepId
from c128_inductor._cache.planner import Planner
from c128_inductor._checks import FLOATS, check_int, check_int32
from c128_inductor._compat import expect_other_rows, fail, flatten, map_tensors
from c128_inductor._config import AttentionConfig
from c128_inductor._old_names import rename_attributes
from c128_inductor.kernels.common.pages import FP8, SCALED_CHANNELS

FORMAT = 1  # the version of what `state_dict` saves


class Cache(nn.Module):
    """The keys and entries of the sequences that a model generates, for every attention layer.

    Args:
        model: a module that holds the layers. A layer is a `CompressedAttention`, or any module
            with an `AttentionConfig` as its `cache_config`. Its memory is on its own device.
        max_sequences: the number of slots. Each sequence lives in one, and they count from 0.
        max_tokens: the most tokens that all the sequences hold together.
        max_rollback: how many tokens `rollback` can drop.
        dtype: the keys' dtype, by default each layer's own. `torch.float8_e4m3fn` stores them in
            FlashMLA's format.
        index_dtype: `torch.float8_e4m3fn` stores the indexers' keys in FP8. They then select as
            `index_topk(fp8=True)` does.

    Lengths and page tables are kept on the CPU. A call that raises leaves the cache as it was.
    """

    def __init__(
        self,
        model: nn.Module,
        max_sequences: int = 8,
        max_tokens: int = 65536,
        max_rollback: int = 8,
        dtype: torch.dtype | None = None,
        *,
        index_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("max_sequences", max_sequences, 1)
        check_int("max_tokens", max_tokens, 1)
        check_int("max_rollback", max_rollback, 0)
        configs = _configs(model)
        _check_dtype(dtype, list(configs.values()))
        if index_dtype not in (None, FP8):
            raise TypeError(f"index_dtype must be None or {FP8}, got {index_dtype}")

        window = max(config.sliding_window for config in configs.values())
        self._rings = RingSizes(window, max_rollback, _overlaps(list(configs.values())))
        self._rings.check_limits(max_sequences, max_tokens)
        self._allocator = PageAllocator(
            self._rings.overlaps, max_sequences, max_tokens, max_rollback
        )
        self._layer_numbers = {layer: number for number, layer in enumerate(configs)}
        self.layers = nn.ModuleList()
        for layer, config in configs.items():
            like = _like_largest_weight(layer)
            self.layers.append(
                LayerCache(config, like, dtype or like.dtype, index_dtype or like.dtype)
            )
        self._origin, self._step_count = object(), 0
        for memory in self._memories():
            memory._origin = self._origin
            memory._allocate(self._allocator, self._rings)

    def __getitem__(self, layer: nn.Module) -> Any:
        """One layer's memory, for the `cache` argument of the functions."""
        if layer not in self._layer_numbers:
            fail(
                ValueError,
                f"this {type(layer).__name__} is not a layer of the cache's model: to move a "
                "cache, make one for this model and use load_state_dict",
            )
        return self.layers[self._layer_numbers[layer]]

    @property
    def lengths(self) -> dict[int, int]:
        """The token count of each slot that holds a sequence."""
        return {slot: state.length for slot, state in sorted(self._allocator.sequences.items())}

    def extend(
        self,
        slots: Sequence[int],
        counts: Sequence[int],
        *,
        pad_to: int | None = None,
        out: Step | None = None,
    ) -> Step:
        """Make room for `counts` more tokens in `slots`, and return the batch of those tokens.

        An empty slot starts a sequence. Give every layer the batch once, with the tokens packed in
        the order of `slots`.

        Args:
            pad_to: the batch's row count. While no count is over `max(16, max_rollback + 1)`, all
                batches padded to one count have the same shapes, and so one graph serves them.
            out: such a batch, to overwrite in place for a CUDA graph that captured it.
        """
        slots, counts = integers("slots", slots), integers("counts", counts)
        rows, padded_sequences = self._shape(slots, counts, pad_to, out)
        self._allocator.extend(slots, counts)
        step = Planner(self._allocator, self._rings, slots, counts, rows, padded_sequences).step()
        batch: Any = self._on_device(step) if out is None else _overwrite(out, step)
        self._step_count += 1
        batch._id = StepId(self._origin, self._step_count if any(counts) else None)
        return batch

    def rollback(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        """Drop each sequence's last tokens, at most to `max_rollback` below its greatest length."""
        self._allocator.rollback(integers("slots", slots), integers("counts", counts))

    def free(self, slots: Sequence[int]) -> None:
        """End the sequences, and return their pages to the pool."""
        self._allocator.free(integers("slots", slots))

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """Copy the sequence in `sources[i]` to `slots[i]`, which must be empty."""
        self._copy(sources, slots, replace=False)

    def reorder(self, sources: Sequence[int], slots: Sequence[int] | None = None) -> None:
        """Replace the sequence in `slots[i]`, by default `i`, with that now in `sources[i]`."""
        sources = integers("sources", sources)
        self._copy(sources, range(len(sources)) if slots is None else slots, replace=True)

    def get_extra_state(self) -> dict[str, Any]:
        sequences = {
            slot: [x.length, x.min_length, {ratio: list(pages) for ratio, pages in x.pages.items()}]
            for slot, x in self._allocator.sequences.items()
        }
        return {"format": FORMAT, "made with": self._description(), "sequences": sequences}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """This runs before any tensor is loaded, so a refusal leaves the cache as it was."""
        if state["format"] != FORMAT:
            raise ValueError(f"this release reads caches of format {FORMAT}, got {state['format']}")
        own, saved = self._description(), state["made with"]
        for name in own | saved:
            if own.get(name) != saved.get(name):
                raise ValueError(
                    f"the saved cache must be made as this one is, but its {name} is "
                    f"{saved.get(name)}, not {own.get(name)}"
                )
        sequences = {
            slot: SequenceState(
                length, min_length, {ratio: array("i", x) for ratio, x in pages.items()}
            )
            for slot, (length, min_length, pages) in state["sequences"].items()
        }
        self._allocator.rebuild(sequences, self._allocator.max_tokens)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_attributes(Cache, state))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy serves the same layers, or their copies if this `deepcopy` has made any."""
        clone = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(vars(self) | {"_layer_numbers": None}, memo)
        numbers = {memo.get(id(layer), layer): n for layer, n in self._layer_numbers.items()}
        vars(clone).update(state, _layer_numbers=numbers)
        return clone

    def _on_device(self, step: Step) -> Step:
        device = next(self.buffers()).device
        step = map_tensors(lambda x: _to_device(x, device), step)
        return step if step._is_fixed else map_tensors(expect_other_rows, step)

    def _grow(self, max_sequences: int, max_tokens: int) -> None:
        """Raise the limits to at least these. Earlier batches no longer fit."""
        allocator = self._allocator
        if max_sequences > allocator.max_sequences or max_tokens > allocator.max_tokens:
            self._rings.check_limits(max_sequences, max_tokens)
            allocator.max_sequences = max(max_sequences, allocator.max_sequences)
            allocator.rebuild(allocator.sequences, max(max_tokens, allocator.max_tokens))
            for memory in self._memories():
                memory._allocate(allocator, self._rings)

    def _description(self) -> dict[str, Any]:
        limits = ("max_sequences", "max_tokens", "max_rollback")
        return {
            **{name: getattr(self._allocator, name) for name in limits},
            "window": self._rings.window,
            **{name: f"{x.dtype} {list(x.shape)}" for name, x in self.named_buffers()},
        }

    def _shape(
        self, slots: list[int], counts: list[int], pad_to: int | None, out: Step | None
    ) -> tuple[int, int | None]:
        """The row count of a batch, and the sequence count to pad it to, if it is padded."""
        if out is not None:
            if not isinstance(out, Step) or out._sizes != self._rings.sizes(self._allocator):
                raise TypeError("out must be a batch that this cache's extend returned")
            if not out._is_fixed or pad_to not in (None, out.rows):
                raise ValueError(
                    "out must be a batch of short sequences, padded by the same pad_to"
                )
            if max(counts, default=0) > (most := self._rings.max_short_tokens):
                raise ValueError(f"counts must be at most {most} beside out, got {max(counts)}")
            pad_to = out.rows
        if pad_to is None:
            return sum(counts), None
        check_int32("pad_to", pad_to, 1)
        if max(sum(counts), len(slots)) > pad_to:
            raise ValueError(
                f"a batch padded to {pad_to} rows cannot hold {sum(counts)} tokens of "
                f"{len(slots)} sequences"
            )
        return pad_to, min(pad_to, self._allocator.max_sequences)

    def _copy(self, sources: Sequence[int], slots: Sequence[int], replace: bool) -> None:
        sources, slots = integers("sources", sources), integers("slots", slots)
        moves = self._allocator.copy(sources, slots, replace=replace)
        rings = [
            (source, slot) for source, slot in zip(sources, slots, strict=True) if source != slot
        ]
        by_slot = (self._allocator.max_sequences, -1)
        for memory in self._memories():
            if memory.window is not None:
                _copy_rows(memory.window[1:].unflatten(0, by_slot), rings)
            if memory._ratio is not None:
                _copy_rows(memory.groups.unflatten(0, by_slot), rings)
                _copy_rows(memory.entries, moves[memory._ratio])

    def _memories(self) -> list[LayerCache]:
        return [memory for memory in self.modules() if isinstance(memory, LayerCache)]


def _configs(model: nn.Module) -> dict[nn.Module, AttentionConfig]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    # Not `hasattr(layer, ...)`: a wrapper such as torch.compile's forwards its module's attributes.
    configs = {
        layer: layer.cache_config
        for layer in model.modules()
        if "cache_config" in vars(layer) or hasattr(type(layer), "cache_config")
    }
    if not configs:
        raise ValueError("model must hold a CompressedAttention, or a module with a cache_config")
    for config in configs.values():
        if not isinstance(config, AttentionConfig):
            raise TypeError(f"cache_config must be an AttentionConfig, got {type(config).__name__}")
    return configs  # type: ignore[return-value]


def _overlaps(configs: list[AttentionConfig]) -> dict[int, bool]:
    kinds = {(config._ratio, config._is_sparse) for config in configs if config._ratio is not None}
    if len(dict(kinds)) < len(kinds):
        raise ValueError("a cache needs different ratios for sparse and heavily compressed layers")
    return dict(sorted(kinds))


def _check_dtype(dtype: torch.dtype | None, configs: list[AttentionConfig]) -> None:
    if dtype not in (None, FP8, *FLOATS):
        raise TypeError(f"dtype must be None, {FP8} or a float of 16 bits or more, got {dtype}")
    for config in configs if dtype == FP8 else []:
        if config.head_dim % SCALED_CHANNELS or config.head_dim == SCALED_CHANNELS:
            raise ValueError(
                f"the FP8 format needs a head_dim that is a multiple of {SCALED_CHANNELS} from "
                f"{2 * SCALED_CHANNELS} on, got {config.head_dim}"
            )


def _like_largest_weight(layer: nn.Module) -> Tensor:
    """An empty tensor with the device and dtype of the layer's largest floating-point weight.

    Small weights may be kept in a wider dtype, and other weights may be quantised.
    """
    weights = [x.detach() for x in layer.parameters() if x.dtype in FLOATS]
    largest = max(weights, key=Tensor.numel, default=torch.empty(0))
    return torch.empty(0, dtype=largest.dtype, device=largest.device)


def _overwrite(out: Step, step: Step) -> Step:
    for target, source in zip(flatten(out)[0], flatten(step)[0], strict=True):
        if isinstance(source, Tensor):
            target.copy_(_pinned(source, target.device), non_blocking=True)
    return out


def _copy_rows(x: Tensor, moves: list[tuple[int, int]]) -> None:
    if moves:
        sources, targets = _to_device(torch.tensor(moves, device="cpu"), x.device).unbind(1)
        x[targets] = x[sources]


def _to_device(x: Tensor, device: torch.device) -> Tensor:
    return _pinned(x, device).to(device, non_blocking=True)


def _pinned(x: Tensor, device: torch.device) -> Tensor:
    """A copy to a GPU makes the host wait, unless it is from pinned memory."""
    return x.pin_memory() if device.type == "cuda" else x
