"""The cache of a whole model."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from c128_inductor._cache import saving, settings
from c128_inductor._cache.allocator import Mark, PageAllocator, integers
from c128_inductor._cache.decodes import Decodes
from c128_inductor._cache.layer import LayerCache
from c128_inductor._cache.plan import RingSizes, Step
from c128_inductor._cache.planner import Planner, least_page_list
from c128_inductor._cache.progress import DAMAGED, Origin, StepId
from c128_inductor._cache.transfer import Packed, Staging, on_any_device, row_copier
from c128_inductor._checks import check_int, check_int32
from c128_inductor._compat import clamp_each, fail, is_dynamo_compiling, untraced
from c128_inductor._old_names import rename_attributes
from c128_inductor.kernels.common.pages import FP8
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS

_REMADE = ("_decodes", "_staging")  # attributes that a copy or a pickle leaves out


class Cache(nn.Module):
    """The keys and entries of the sequences that a model generates, for every attention layer.

    Args:
        model: a module that holds the layers. A layer is a `CompressedAttention`, or any module
            with an `AttentionConfig` as its `cache_config`. Its memory is on its own device.
        max_sequences: the number of slots. Each sequence lives in one, and they count from 0.
        max_tokens: the most tokens that all the sequences hold together. Shared ones count once.
        max_rollback: how many tokens `rollback` can drop.
        dtype: the keys' dtype, by default that of each layer's activations. `torch.float8_e4m3fn`
            stores them in FlashMLA's format.
        index_dtype: `torch.float8_e4m3fn` stores the indexers' keys in FP8. They then select as
            `index_topk(fp8=True)` does.

    Lengths and page tables are kept on the CPU. After a call that raises, the cache is as it was,
    or else its layers refuse the affected slots until those are freed.
    """

    # For each ratio, the length of a padded batch's page list once forks have outgrown the usual.
    _page_list_sizes: Mapping[int, int] = {}
    _decodes: Decodes | None = None  # from the latest step that had one token for each slot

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
        configs = settings.configs_of(model)
        settings.check_dtype("dtype", dtype, list(configs.values()))
        if index_dtype not in (None, FP8):
            raise TypeError(f"index_dtype must be None or {FP8}, got {index_dtype}")

        window = max(config.sliding_window for config in configs.values())
        self._rings = RingSizes(window, max_rollback, settings.overlaps_of(list(configs.values())))
        self._rings.check_limits(max_sequences, max_tokens)
        self._allocator = PageAllocator(
            self._rings.overlaps, max_sequences, max_tokens, max_rollback
        )
        self._layer_numbers = {layer: number for number, layer in enumerate(configs)}
        self.layers = nn.ModuleList()
        for layer, config in configs.items():
            like = settings.like_activations(layer, model)
            self.layers.append(
                LayerCache(config, like, dtype or like.dtype, index_dtype or like.dtype)
            )
        self._set_origin()
        self._allocate(self._allocator, self._rings)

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
        with self._origin.lock:
            return {slot: state.length for slot, state in sorted(self._allocator.sequences.items())}

    @property
    def free_tokens(self) -> int:
        """How many more tokens the cache can take, however they are divided among its slots."""
        with self._origin.lock:
            return self._allocator.free_tokens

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
        if is_dynamo_compiling():  # Dynamo cannot trace the planner, so the graph breaks here
            extend = functools.partial(self.extend, pad_to=pad_to, out=out)
            return untraced(extend, slots, counts)
        return self._extend(slots, counts, pad_to, out=out)[0]

    def rollback(self, slots: Sequence[int], counts: Sequence[int]) -> None:
        """Drop each sequence's last tokens: all, or to `max_rollback` below its greatest length."""
        slots, counts = integers("slots", slots), integers("counts", counts)
        with self._changing(slots):
            self._allocator.rollback(slots, counts)
            if any(counts):
                kept = self._allocator.slot_lengths()
                self._outdate({x: kept[x] for x, n in zip(slots, counts, strict=True) if n})

    def free(self, slots: Sequence[int]) -> None:
        """End the sequences, and return their pages to the pool."""
        slots = integers("slots", slots)
        with self._changing(slots):
            self._allocator.free(slots)
            if slots:
                self._outdate(dict.fromkeys(slots, 0))

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """Copy the sequence in `sources[i]` to `slots[i]`, which must be empty.

        The two share the full pages that no rollback can reach, whose tokens count once.
        """
        self._copy(sources, slots, replace=False)

    def reorder(self, sources: Sequence[int], slots: Sequence[int] | None = None) -> None:
        """Replace the sequence in `slots[i]`, by default `i`, with that now in `sources[i]`."""
        sources = integers("sources", sources)
        self._copy(sources, range(len(sources)) if slots is None else slots, replace=True)

    def get_extra_state(self) -> dict[str, Any]:
        return saving.extra_state(self._description(), self._allocator, self._origin)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """This runs before any tensor is loaded, so a refusal leaves the cache as it was."""
        saving.check_description(state, self._description())
        self._allocator = saving.read_allocator(state, self._allocator)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *rest: Any
    ) -> None:
        """A cache loads whole or not at all. A dict with none of its keys is left to `strict`."""
        if saved := {
            k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)
        }:
            is_shared = metadata.get("assign_to_params_buffers", False)  # perhaps with a program
            counts = saving.begin_loading(self, saved, is_shared)
            state_dict.update({prefix + name: x for name, x in counts.items()})
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name not in _REMADE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_attributes(Cache, state))
        if not isinstance(self._origin, Origin):  # release 0.1.0 kept no counts
            self._set_origin()
            for memory in self._memories():
                memory._add_counts(self._allocator.slot_lengths())

    @torch.inference_mode(False)  # so that any mode can write to the copy
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The copy serves the same layers, or their copies if this `deepcopy` has made any."""
        clone = memo[id(self)] = object.__new__(type(self))
        state = copy.deepcopy(self.__getstate__() | {"_layer_numbers": None}, memo)
        numbers = {memo.get(id(layer), layer): n for layer, n in self._layer_numbers.items()}
        vars(clone).update(state, _layer_numbers=numbers)
        return clone

    def _extend(
        self,
        slots: Sequence[int],
        counts: Sequence[int],
        pad_to: int | None,
        *,
        out: Step | None = None,
        all_long: bool = False,
    ) -> tuple[Step, list[Mark | None]]:
        """The batch, and what `_retract` needs to take it back."""
        slots, counts = integers("slots", slots), integers("counts", counts)
        with self._origin.lock:
            shape = self._shape(slots, counts, pad_to, out)
            marks = self._allocator.extend(slots, counts)
            starts = [x[0] if x else 0 for x in marks]
            try:
                step_id = StepId(self._origin, slots, starts, counts)
                sizes = self._page_list_sizes if out is None else _page_list_sizes(out)
                packed = self._plan(slots, counts, starts, (*shape, all_long), sizes)
                batch = self._send(packed.numbered(step_id.serial), out)
            except BaseException:
                self._allocator.restore(slots, marks)
                raise
            batch._id = step_id
        return batch, marks

    def _retract(self, step: StepId, marks: list[Mark | None]) -> None:
        """Take back the latest `extend`, however far its batch ran.

        A slot is damaged if a ring was given more new tokens than a rollback could drop.
        """
        rings = [(x, name) for x in self._memories() for name in x._host_counts]
        held = [getattr(memory, name)[1:, 0].tolist() for memory, name in rings]
        marks, step.is_outdated = marks.copy(), True
        for index, (slot, start) in enumerate(zip(step.slots, step.starts, strict=True)):
            least = self._allocator.sequences[slot].min_length
            for counts in held:
                if start == 0:
                    counts[slot] = 0
                elif counts[slot] != start:
                    marks[index] = start, min(least, start)
                    counts[slot] = min(counts[slot], start) if least <= start else DAMAGED
        self._allocator.restore(step.slots, marks)
        for (memory, name), counts in zip(rings, held, strict=True):
            memory._edit_counts(_setter(counts), [name])

    def _plan(
        self,
        slots: list[int],
        counts: list[int],
        starts: list[int],
        shape: tuple[int, int | None, bool],
        page_list_sizes: Mapping[int, int],
    ) -> Packed:
        """A step of NumPy arrays, which hold until the next call. `shape` is the `Planner`'s."""
        allocator, rings = self._allocator, self._rings
        key = slots, counts, shape, rings.sizes(allocator)
        if self._decodes is not None and self._decodes.key == key:
            return self._decodes.step(allocator, starts, page_list_sizes)
        planned = Planner(allocator, rings, slots, counts, *shape).step(page_list_sizes)
        if {*counts} == {1} and planned._mixed is None and planned.rows <= MAX_TOKENS:
            self._decodes = Decodes(key, planned, slots, rings)
            return self._decodes.packed
        return Packed(planned)

    @functools.cached_property
    def _staging(self) -> Staging:
        return Staging()

    def _send(self, packed: Packed, out: Step | None) -> Step:
        sizes = _page_list_sizes(packed.step) if packed.step._is_fixed else {}
        for ratio, size in sizes.items():
            least = least_page_list(self._allocator, ratio)
            if size > max(least, self._page_list_sizes.get(ratio, 0)):
                self._page_list_sizes = {**self._page_list_sizes, ratio: size}
        if out is None:
            first: Any = next(iter(self.layers))
            return self._staging.new_step(packed, first.window.device)
        if _page_list_sizes(out) != sizes:
            raise ValueError(
                "out is too small, since forks have made these sequences longer in all than "
                "max_tokens: pad a new batch, which will be large enough, and capture again"
            )
        if out._id is not None:
            out._id.is_outdated = True
        return self._staging.overwrite(out, packed)

    def _grow(self, **limits: int) -> None:
        """Raise the constructor's limits to at least these. Earlier batches no longer fit."""
        larger = {name: x for name, x in limits.items() if x > getattr(self._allocator, name)}
        if larger:
            allocator = copy.copy(self._allocator)
            vars(allocator).update(larger)
            rings = dataclasses.replace(self._rings, rollback=allocator.max_rollback)
            rings.check_limits(allocator.max_sequences, allocator.max_tokens)
            allocator.rebuild(allocator.sequences, allocator.max_tokens)
            self._allocate(allocator, rings)

    def _allocate(self, allocator: PageAllocator, rings: RingSizes) -> None:
        """Every layer's memory is made before any is replaced, in case there is too little."""
        grown = [(memory, memory._grown(allocator, rings)) for memory in self._memories()]
        for memory, attributes in grown:
            for name, value in attributes.items():
                setattr(memory, name, value)
        self._allocator, self._rings = allocator, rings

    def _set_origin(self) -> None:
        self._origin = Origin()
        for memory in self._memories():
            memory._origin = self._origin
        self.register_load_state_dict_post_hook(saving.finish_loading)

    def _edit_counts(self, change: Callable[[Tensor], Any]) -> None:
        for memory in self._memories():
            memory._edit_counts(change)

    def _count_every_token(self) -> None:
        """The rings have been given all that the allocator counts, though by no step."""
        self._edit_counts(_setter(self._allocator.slot_lengths()))

    def _outdate(self, kept: dict[int, int]) -> None:
        """Bring the counts down to the slots' lengths, and refuse batches beyond their `kept`."""
        if is_dynamo_compiling():
            return untraced(self._outdate, kept)  # type: ignore[no-any-return]
        self._origin.outdate(kept)
        allocator = self._allocator
        low, high = bounds = np.zeros((2, 1 + allocator.max_sequences, 4), np.int64)
        high[1:, 0], high[:, 1:] = allocator.slot_lengths(), np.iinfo(np.int64).max
        low[[1 + slot for slot in allocator.sequences], 0] = DAMAGED
        for slot, length in kept.items():
            bounds[:, 1 + slot, 2:] = self._origin.changed, length
        counts, sent = [], on_any_device(bounds)
        for memory in self._memories():
            for name, on_host in memory._host_counts.items():
                on_host[:] = np.maximum(np.minimum(on_host, high[:, 0]), low[:, 0])
                counts.append(getattr(memory, name))
        clamp_each(counts, *([sent(x.device)[side] for x in counts] for side in range(2)))

    def _description(self) -> dict[str, Any]:
        limits = ("max_sequences", "max_tokens", "max_rollback")
        pools = {name: x for name, x in self.named_buffers() if not saving.is_counts(name)}
        return {
            **{name: getattr(self._allocator, name) for name in limits},
            "window": self._rings.window,
            **{name: saving.describe(x) for name, x in pools.items()},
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
        pairs = [pair for pair in zip(sources, slots, strict=False) if pair[0] != pair[1]]
        changed = [slot for _, slot in pairs]
        with self._changing(changed):
            moves = self._allocator.copy(sources, slots, replace=replace)
            copy_rings, by_slot = row_copier(pairs), (self._allocator.max_sequences, -1)
            copy_pages = {ratio: row_copier(pages) for ratio, pages in moves.items()}
            for memory in self._memories():
                if memory.window is not None:
                    copy_rings(memory.window[1:].unflatten(0, by_slot))
                if memory._ratio is not None:
                    copy_rings(memory.groups.unflatten(0, by_slot))
                    copy_pages[memory._ratio](memory.entries)
            self._edit_counts(copy_rings)
            self._outdate(dict.fromkeys(changed, 0))

    @contextlib.contextmanager
    def _changing(self, slots: list[int]) -> Iterator[None]:
        """Damages `slots` if their change is cut short. The allocator refuses before it acts."""
        with self._origin.lock:
            try:
                yield
            except ValueError:
                raise
            except BaseException:
                slots = [x for x in slots if 0 <= x < self._allocator.max_sequences]
                for memory in self._memories():
                    memory._damage(slots)
                self._allocator.abandon(slots)
                raise

    def _memories(self) -> list[LayerCache]:
        return [memory for memory in self.modules() if isinstance(memory, LayerCache)]


def _page_list_sizes(step: Step) -> dict[int, int]:
    return {ratio: plan.whole.pages.shape[0] for ratio, plan in step._streams.items()}


def _setter(values: list[int]) -> Callable[[Tensor], Any]:
    return lambda x: x.copy_(x.new_tensor(values))
