"""The cache of a whole model."""

import copy
from array import array
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from c128_inductor._cache.books import Books, Held, integers
from c128_inductor._cache.layer import LayerCache
from c128_inductor._cache.step import Planner, Rings, Step, Ticket
from c128_inductor._checks import FLOATS, MAX_ROWS, check_int
from c128_inductor._compat import expect_other_rows, fail, flatten, map_tensors
from c128_inductor._config import AttentionConfig
from c128_inductor.kernels.common.pages import FP8, SCALED_CHANNELS

FORMAT = 1  # of `state_dict`


class Cache(nn.Module):
    """What every attention layer of a model keeps of the sequences that it generates.

    Args:
        model: holds the layers: `CompressedAttention`s, and any module of yours with an
            `AttentionConfig` as its `cache_config`. Each one's memory is on its own device.
        max_sequences: a sequence lives in a slot, numbered from 0 to one less than this.
        max_tokens: of all the sequences together.
        max_rollback: how many tokens `rollback` can drop.
        dtype: of the keys; by default each layer's. `torch.float8_e4m3fn` is FlashMLA's format.

    The books are on the host. A call that raises leaves the cache as it was.
    """

    def __init__(
        self,
        model: nn.Module,
        max_sequences: int = 8,
        max_tokens: int = 65536,
        max_rollback: int = 8,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("max_sequences", max_sequences, 1)
        check_int("max_tokens", max_tokens, 1)
        check_int("max_rollback", max_rollback, 0)
        if max_tokens > MAX_ROWS // 2:
            raise ValueError(f"max_tokens must be at most {MAX_ROWS // 2}, got {max_tokens}")
        configs = _configs(model)
        _check_dtype(dtype, list(configs.values()))

        window = max(config.sliding_window for config in configs.values())
        self._rings = Rings(window, max_rollback, _overlaps(list(configs.values())))
        self._books = Books(self._rings.overlaps, max_sequences, max_tokens, max_rollback)
        self._numbers = {layer: number for number, layer in enumerate(configs)}
        self.layers = nn.ModuleList()
        for layer, config in configs.items():
            like = _largest_weight(layer)
            self.layers.append(LayerCache(config, like, dtype or like.dtype))
        self._origin, self._extends = object(), 0
        for part in self._parts():
            part._origin = self._origin
            part._fit(self._books, self._rings)

    def __getitem__(self, layer: nn.Module) -> Any:
        """One layer's part, for the `cache` argument of the functions."""
        if layer not in self._numbers:
            fail(
                ValueError,
                f"this {type(layer).__name__} is not a layer of the cache's model: to move a "
                "cache, make one for this model and use load_state_dict",
            )
        return self.layers[self._numbers[layer]]

    @property
    def lengths(self) -> dict[int, int]:
        """The tokens of each slot that holds a sequence."""
        return {slot: held.length for slot, held in sorted(self._books.held.items())}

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
        rows, places = self._shape(slots, counts, pad_to, out)
        self._books.extend(slots, counts)
        step = Planner(self._books, self._rings, slots, counts, rows, places).step()
        batch: Any = self._on_device(step) if out is None else _overwritten(out, step)
        self._extends += 1
        batch._ticket = Ticket(self._origin, self._extends if any(counts) else None)
        return batch

    def rollback(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        """Drop each sequence's last tokens, to `max_rollback` below the most that it has held."""
        self._books.rollback(integers("slots", slots), integers("counts", counts))

    def free(self, slots: Sequence[int]) -> None:
        """End the sequences, and return their pages to the pool."""
        self._books.free(integers("slots", slots))

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """Start a copy of each of `sources` in the empty slot beside it in `slots`."""
        self._copy(sources, slots, replace=False)

    def reorder(self, sources: Sequence[int], slots: Sequence[int] | None = None) -> None:
        """Replace the sequence in `slots[i]`, by default `i`, with that now in `sources[i]`."""
        sources = integers("sources", sources)
        self._copy(sources, range(len(sources)) if slots is None else slots, replace=True)

    def get_extra_state(self) -> dict[str, Any]:
        held = {
            slot: [x.length, x.floor, {ratio: list(pages) for ratio, pages in x.pages.items()}]
            for slot, x in self._books.held.items()
        }
        return {"format": FORMAT, "made with": self._description(), "sequences": held}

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
        held = {
            slot: Held(length, floor, {ratio: array("i", x) for ratio, x in pages.items()})
            for slot, (length, floor, pages) in state["sequences"].items()
        }
        self._books.open(held, self._books.max_tokens)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy serves the same layers, or their copies if those were made first."""
        clone = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(vars(self) | {"_numbers": None}, memo)
        numbers = {memo.get(id(layer), layer): n for layer, n in self._numbers.items()}
        vars(clone).update(state, _numbers=numbers)
        return clone

    def _on_device(self, step: Step) -> Step:
        device = next(self.buffers()).device
        step = map_tensors(lambda x: _sent(x, device), step)
        return step if step._is_fixed else map_tensors(expect_other_rows, step)

    def _grow(self, max_sequences: int, max_tokens: int) -> None:
        """Raise the limits to at least these. Earlier batches no longer fit."""
        books = self._books
        if max_sequences > books.max_sequences or max_tokens > books.max_tokens:
            books.max_sequences = max(max_sequences, books.max_sequences)
            books.open(books.held, max(max_tokens, books.max_tokens))
            for part in self._parts():
                part._fit(books, self._rings)

    def _description(self) -> dict[str, Any]:
        limits = ("max_sequences", "max_tokens", "max_rollback")
        return {
            **{name: getattr(self._books, name) for name in limits},
            "window": self._rings.window,
            **{name: f"{x.dtype} {list(x.shape)}" for name, x in self.named_buffers()},
        }

    def _shape(
        self, slots: list[int], counts: list[int], pad_to: int | None, out: Step | None
    ) -> tuple[int, int | None]:
        """The rows of a batch, and its places for sequences if it is padded."""
        if out is not None:
            if not isinstance(out, Step) or out._sizes != self._rings.sizes(self._books):
                raise TypeError("out must be a batch that this cache's extend returned")
            if not out._is_fixed or pad_to not in (None, out.rows):
                raise ValueError(
                    "out must be a batch of short sequences, padded by the same pad_to"
                )
            if max(counts, default=0) > self._rings.drafts:
                raise ValueError(
                    f"counts must be at most {self._rings.drafts} beside out, got {max(counts)}"
                )
            pad_to = out.rows
        if pad_to is None:
            return sum(counts), None
        check_int("pad_to", pad_to, 1)
        if max(sum(counts), len(slots)) > pad_to:
            raise ValueError(
                f"a batch padded to {pad_to} rows cannot hold {sum(counts)} tokens of "
                f"{len(slots)} sequences"
            )
        return pad_to, min(pad_to, self._books.max_sequences)

    def _copy(self, sources: Sequence[int], slots: Sequence[int], replace: bool) -> None:
        sources, slots = integers("sources", sources), integers("slots", slots)
        moves = self._books.copy(sources, slots, replace=replace)
        rings = [
            (source, slot) for source, slot in zip(sources, slots, strict=True) if source != slot
        ]
        by_slot = (self._books.max_sequences, -1)
        for part in self._parts():
            if part.window is not None:
                _move(part.window[1:].unflatten(0, by_slot), rings)
            if part._ratio is not None:
                _move(part.groups.unflatten(0, by_slot), rings)
                _move(part.entries, moves[part._ratio])

    def _parts(self) -> list[LayerCache]:
        return [part for part in self.modules() if isinstance(part, LayerCache)]


def _configs(model: nn.Module) -> dict[nn.Module, AttentionConfig]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    # A wrapper such as torch.compile's passes attributes through, so it is told by its type.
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


def _largest_weight(layer: nn.Module) -> Tensor:
    """It has the layer's device and dtype: small weights may be kept wider, or others quantised."""
    weights = [x.detach() for x in layer.parameters() if x.dtype in FLOATS]
    largest = max(weights, key=Tensor.numel, default=torch.empty(0))
    return torch.empty(0, dtype=largest.dtype, device=largest.device)


def _overwritten(out: Step, step: Step) -> Step:
    for target, source in zip(flatten(out)[0], flatten(step)[0], strict=True):
        if isinstance(source, Tensor):
            target.copy_(_pinned(source, target.device), non_blocking=True)
    return out


def _move(x: Tensor, moves: list[tuple[int, int]]) -> None:
    if moves:
        sources, targets = _sent(torch.tensor(moves, device="cpu"), x.device).unbind(1)
        x[targets] = x[sources]


def _sent(x: Tensor, device: torch.device) -> Tensor:
    return _pinned(x, device).to(device, non_blocking=True)


def _pinned(x: Tensor, device: torch.device) -> Tensor:
    """A copy from other memory would make the host wait."""
    return x.pin_memory() if device.type == "cuda" else x
