"""One layer's memory in a cache."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from c128_inductor._cache.allocator import PageAllocator
from c128_inductor._cache.plan import RingSizes
from c128_inductor._cache.progress import DAMAGED, Origin, writable
from c128_inductor._compat import (
    as_text,
    at_fixed_address,
    expect_same_columns,
    fail,
    is_traced,
)
from c128_inductor._config import AttentionConfig
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.indexer.shared import key_pages

_POOLS = ("window", "entries", "groups")
_COUNTS = {"key_counts": "window", "group_counts": "groups"}  # and the ring that each is of


class Memory:
    """The pools and the settings that a step uses. `LayerCache` describes and owns them."""

    window: Any
    entries: Any
    groups: Any
    key_counts: Any
    group_counts: Any
    indexer: Any
    _channels: int
    _ratio: int | None
    _overlap: bool
    _has_wider_plan: bool = False  # whether only other layers of its ratio overlap
    _window: int
    _ring: int  # the rows of a slot in `window`
    _sizes: list[int]
    _origin: Origin  # of the cache that it belongs to
    _host_counts: dict[str, NDArray[np.int64]]  # by the counts' name, a copy of their first column

    def _edit_counts(self, change: Callable[[Tensor], Any], names: Iterable[str] = ()) -> None:
        """`change` writes to a tensor of each slot's token count, for these rings or for all."""
        for name in names or self._host_counts:
            change(torch.from_numpy(self._host_counts[name])[1:])
            change(getattr(self, name)[1:, 0])

    def _damage(self, slots: list[int], names: Iterable[str] = ()) -> None:
        self._edit_counts(lambda x: x.index_fill_(0, x.new_tensor(slots), DAMAGED), names)

    def _write_entries(self, rows: Tensor, entries: Tensor) -> None:
        has_index_format = self.window is None and self.entries.dtype == torch.uint8
        (key_pages if has_index_format else pages).write(self.entries, rows, entries)

    def _check_attention(self, ratio: int | None, channels: int, window: int) -> None:
        if self.window is None:
            fail(ValueError, "cache must be a layer's, got an indexer's")
        self._check(ratio=ratio, channels=channels)
        if window > self._window:
            fail(
                ValueError,
                f"window must be at most the cache's {self._window}, got {as_text(window)}",
            )

    def _check(self, **given: Any) -> None:
        """Check that a call's settings are those that this memory was made for."""
        own = {"ratio": self._ratio, "channels": self._channels, "overlap": self._overlap}
        for name, value in given.items():
            if value != own[name]:
                got = "None" if value is None else as_text(value)
                fail(ValueError, f"this cache was made for {name}={own[name]}, got {got}")


_SETTINGS = [name for name in Memory.__annotations__ if name.startswith("_")]


class LayerCache(nn.Module, Memory):
    """`cache[layer]`, for the `cache` argument of the functions.

    Attributes:
        window: the pool of the sequences' last keys; None for an indexer.
        entries: the pool of their entries; None for a sliding layer.
        groups: the compressor's `kv_buffer`; None for a sliding layer.
        key_counts, group_counts: what `window` and `groups` have been given; see `progress.py`.
        indexer: the memory of a sparse layer's indexer; None for other layers.
    """

    def __init__(
        self,
        config: AttentionConfig,
        like: Tensor,
        dtype: torch.dtype,
        index_dtype: torch.dtype | None,
    ) -> None:
        """The pools are empty until `_allocate`. `like` has the layer's device and dtype.

        An indexer's own memory has no `index_dtype`.
        """
        super().__init__()
        is_indexer = index_dtype is None
        self._channels = config.index_head_dim if is_indexer else config.head_dim
        self._ratio, self._overlap = config._ratio, config._is_sparse
        pool, groups = pages.empty(0, self._channels, dtype, like.device), None
        if is_indexer and dtype == pages.FP8:
            pool = pool.new_empty(0, key_pages.page_bytes(self._channels))
        if self._ratio is not None:
            groups = like.new_empty(0, self._ratio, self._channels * (4 if self._overlap else 2))
        self.register_buffer("window", None if is_indexer else pool)
        self.register_buffer("entries", None if groups is None else pool.clone())
        self.register_buffer("groups", groups)
        self._add_counts([])
        self.indexer = None
        if config._is_sparse and index_dtype is not None:
            self.indexer = LayerCache(config, like, index_dtype, None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, pool in [*self.named_buffers(recurse=False)]:
            setattr(self, name, writable(pool))

    @torch.inference_mode(False)
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move calls this. The counts follow the pools, and outlast `to_empty`."""
        before = {name: getattr(self, name) for name in self._host_counts}
        super()._apply(fn, recurse)
        for name, old in before.items():
            if (new := getattr(self, name)) is not old:
                values = torch.zeros_like(old, device="cpu") if old.is_meta else old
                self._replace_counts(name, values.to(new.device, copy=True))
        return self

    def _read_keys(self, positions: Tensor) -> Tensor:
        """`[B, T, D]`: the window keys of the first B slots, and zeros at negative positions."""
        positions, pool = positions.to(self.window.device), self.window
        starts = pages.PAGE_ROWS + self._ring * torch.arange(len(positions), device=pool.device)
        rows = (starts[:, None] + positions % self._ring).flatten()
        keys = pages.read(pool, rows, self._channels, read_dtype(pool))
        keys = keys.unflatten(0, positions.shape)
        return keys.where(positions[..., None] >= 0, 0)

    def _resizable(self) -> Memory:
        """A view that is no module. Dynamo compiles again for each size of a module's buffers."""
        view, state = Memory(), vars(self)
        buffers = {name: getattr(self, name) for name in (*_POOLS, *_COUNTS)}
        vars(view).update({name: state.get(name) for name in _SETTINGS}, **buffers)
        view.indexer = self.indexer and self.indexer._resizable()
        return view

    def _pools(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.named_buffers(recurse=False) if name in _POOLS}

    @torch.inference_mode(False)
    def _add_counts(self, lengths: list[int]) -> None:
        self._host_counts = {}
        for name, ring in _COUNTS.items():
            self.register_buffer(name, None)
            if (pool := getattr(self, ring)) is not None:
                self._replace_counts(name, counts_of(lengths).to(pool.device))

    def _replace_counts(self, name: str, counts: Tensor) -> None:
        setattr(self, name, at_fixed_address(expect_same_columns(counts)))
        self._read_counts(name)

    def _read_counts(self, name: str) -> None:
        """Bring the host's copy up to date. This waits for the device."""
        tokens = getattr(self, name)[:, 0]
        is_empty = tokens.is_meta or is_traced(tokens)
        self._host_counts[name] = np.array([0] * len(tokens) if is_empty else tokens.tolist())

    @torch.inference_mode(False)  # so that any mode can write to the pools
    def _grown(self, allocator: PageAllocator, rings: RingSizes) -> dict[str, Any]:
        """The attributes of this memory with room for every page that `allocator` may hand out."""
        slots = allocator.max_sequences
        grown: dict[str, Any] = {}
        sizes = {"window": 1 + slots * rings.key_rows // pages.PAGE_ROWS}
        if (ratio := self._ratio) is not None:
            sizes["entries"] = allocator.pools[ratio].size
            sizes["groups"] = slots * rings.group_rows(ratio) // ratio
            grown["_has_wider_plan"] = rings.overlaps[ratio] != self._overlap
        for name, old in self._pools().items():
            grown[name] = old.new_zeros(sizes[name], *old.shape[1:])
            at_fixed_address(expect_same_columns(grown[name]))  # for `_resizable`
            if name == "entries" or not allocator.sequences or self._sizes[1] == rings.rollback:
                grown[name][: len(old)] = old
            else:
                self._copy_rings(name, grown[name], allocator, rings)
        grown["_host_counts"] = {}
        for name, on_host in self._host_counts.items():
            more = 1 + slots - len(on_host)
            counts = F.pad(getattr(self, name), (0, 0, 0, more))
            grown[name] = at_fixed_address(expect_same_columns(counts))
            grown["_host_counts"][name] = np.pad(on_host, (0, more))
        settings = {"_window": rings.window, "_ring": rings.key_rows}
        return grown | settings | {"_sizes": rings.sizes(allocator)}

    def _copy_rings(
        self, name: str, new: Tensor, allocator: PageAllocator, rings: RingSizes
    ) -> None:
        """Copy the rings into longer ones. A position's row is its remainder by a ring's length."""
        old, slots = getattr(self, name), self._sizes[2]
        if name == "window":
            sizes = self._ring, rings.key_rows
        else:
            sizes = len(old) * old.shape[1] // slots, rings.group_rows(old.shape[1])
        ends = torch.tensor(allocator.slot_lengths()[:slots], device=old.device)
        positions = ends[:, None] - 1 - torch.arange(sizes[0], device=old.device)
        slot = torch.arange(slots, device=old.device)[:, None]
        source, target = ((slot * size + positions % size).flatten() for size in sizes)
        if name == "window":
            dtype = old.dtype if old.is_floating_point() else torch.float32
            keys = pages.read(old, pages.PAGE_ROWS + source, self._channels, dtype)
            pages.write(new, pages.PAGE_ROWS + target, keys)
        else:
            new.flatten(0, 1)[target] = old.flatten(0, 1)[source]


def read_dtype(pool: Tensor) -> torch.dtype:
    """That of a copy of a pool's rows. FP8 pages are held as bytes."""
    return pool.dtype if pool.is_floating_point() else torch.bfloat16


def counts_of(lengths: list[int]) -> Tensor:
    """The counts of a ring that has been given so many tokens of each slot."""
    return torch.tensor([[x, 0, 0, 0] for x in (0, *lengths)], device="cpu")
