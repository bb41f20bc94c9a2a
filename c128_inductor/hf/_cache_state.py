"""What a patched model keeps inside one of transformers' caches: a sequence for each batch row.

A plain call without gradients has them in the pages of a `c128.Cache`, and any other in a
`TensorCache`. A call of the other kind converts them. Only the host can assign pages, so a graph
that may not break keeps tensors, unless its call was planned before it began.
"""

import contextlib
import copy
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from c128_inductor._cache.allocator import Mark
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.model import Cache
from c128_inductor._cache.plan import Step
from c128_inductor._cache.settings import configs_of
from c128_inductor._cache.tensors import TensorCache, read_pages, refuse_where
from c128_inductor._compat import (
    anywhere,
    fail,
    forbids_graph_breaks,
    is_transformed,
    outside_transforms,
)
from c128_inductor.hf._cache_layers import HOLDS_NOTHING, ReadOnlyLayer
from c128_inductor.hf._hidden import HiddenTokens
from c128_inductor.hf._page_copy import Handle, copy_of_pages
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._tensor_step import TensorStep

_NO_TOKENS = torch.ones(0, 0, dtype=torch.bool, device="cpu")
_TRUE = torch.ones(1, dtype=torch.bool, device="cpu")
_SETTLING = threading.Lock()


class Pending(NamedTuple):
    """The latest call. It counts once its plan has run, and is taken back otherwise."""

    plan: ForwardBatch
    is_token: Tensor  # with the earlier columns
    shape: tuple[int, int] = (0, 0)  # of its own tokens
    droppable: int = 0
    mask: Tensor | None = None
    mask_version: int | None = None
    document_marks: tuple[Any, ...] = ()
    marks: list[Mark | None] | None = None  # of a step on the pages
    has_documents: Tensor | None = None  # of a first call, if the host has not looked


@dataclass
class Reused:
    """What calls on the pages share while `key` stays the same, to save the host's time."""

    key: tuple[Any, ...]
    memories: dict[int, Memory]  # by `layer_idx`
    decodes: Step | None = None  # a static cache's batch, which each decode step overwrites


class CacheState(ReadOnlyLayer):
    """The memory of all the model's layers, with transformers' ways to change it between calls.

    Attributes:
        is_token: `[B, columns]` of the calls before `pending`, false for padding.
        record_past: whether `crop` must be able to drop all that came since the last one.
        records_prompts: whether that is also the tokens before a draft.
        droppable: how many columns that is.
        keeps_all: whether `crop` must be able to drop any number of columns.
        follows_positions: whether its keys are rotated by `position_ids`, if a call has those.
        counts_padding: whether they are rotated by their columns otherwise. A graph that may not
            break leaves these two as tensors.
        max_columns: a static cache's length, for which room is made at once.
        is_changing: whether its rows are being cropped or selected, or that was cut short.
        reach: how many tokens under the most that it has held `crop` can go.
        cache: the pages. It is None until some call needs a plan from the host.
        tensors: what it holds, unless the pages do.
        made_for: what decided the pages' format.
        original: the attributes of transformers' cache before this layer, until anything changes.
        hidden: tokens that a mask may show again.
        configs: those of its model's layers, while it has no pages that a model has adopted.
    """

    is_token = _NO_TOKENS
    pending: Pending | None = None
    configs: list[Any] | None = None
    reused: Reused | None = None
    made_for: tuple[Any, ...] = ()
    original: dict[str, Any] | None = None
    tensors: TensorCache | None = None
    hidden: HiddenTokens | None = None
    record_past = records_prompts = False
    droppable = max_columns = 0
    reach = 32  # at first: assisted generation drafts up to 20 tokens by default
    follows_positions: bool | Tensor = False
    counts_padding: bool | Tensor = False
    keeps_all = is_changing = holds_nothing = False

    def __init__(self, cache: Cache | None) -> None:
        super().__init__()
        self.cache: Any = cache
        # Dynamo compiles again when an attribute of the class becomes one of the instance.
        self.droppable, self.is_changing, self.holds_nothing = 0, False, False
        self.pending = self.tensors = self.hidden = self.reused = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        state = self._settled_state()
        pages = outside_transforms(lambda: copy.deepcopy(self.cache, memo))()
        vars(clone).update(state, cache=pages)  # nothing else is changed in place
        clone._make_handle()
        return clone

    def __copy__(self) -> Self:
        """transformers' own layers can be branched in this way, as they write to no tensor."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the configs of the model's layers in place of the layers, and no graph."""
        state, cache = self._settled_state(), copy.copy(self.cache)
        if cache is not None:
            cache._layer_numbers = {}
        return state | {"cache": cache, "configs": self.layer_configs()}

    def _make_handle(self) -> None:
        self.handle = None if self.cache is None else Handle.of(self)

    def adopt(self, layers: nn.Module, cache: Cache) -> None:
        """Serve these from now on, with these pages."""
        configs = configs_of(layers)
        self.check_configs([*configs.values()])
        cache._layer_numbers = {layer: number for number, layer in enumerate(configs)}
        self.cache, self.configs = cache, None

    def check_configs(self, configs: list[Any]) -> None:
        if configs != self.layer_configs():
            fail(
                ValueError,
                "this cache was filled by a model with other attention layers, or another "
                "quantize_keys",
            )

    def layer_configs(self) -> list[Any]:
        return self.configs or [layer.cache_config for layer in self.cache._layer_numbers]

    @property
    def columns(self) -> int:
        return self.is_token.shape[1]

    @property
    def only_slides(self) -> bool:
        """Whether the model has no layer with entries."""
        return all(config._ratio is None for config in self.layer_configs())

    @property
    def window(self) -> int:
        return max(config.sliding_window for config in self.layer_configs())

    def _as_tensors(self) -> TensorCache:
        if self.tensors is None and forbids_graph_breaks():
            return copy_of_pages(self, self.columns)
        return self.tensors or read_pages(self.cache, len(self.is_token))

    def _uses_pages(self) -> bool:
        """Whether a change between calls is made to the pages."""
        return self.tensors is None and not (is_transformed() or forbids_graph_breaks())

    def _drop_pages(self) -> None:
        """A graph cannot free them, so a later call makes others."""
        self.configs, self.cache, self.reused = self.layer_configs(), None, None

    def _choose_positions(self, first: Tensor) -> None:
        """Calls disagree on whether padding takes up positions, so with any we count for them."""
        self.follows_positions = self.only_slides and everywhere(first)
        self.counts_padding = False

    def get_seq_length(self) -> int:
        pending = self.pending
        return pending.is_token.shape[1] if pending and pending.plan.has_run else self.columns

    def activate_past_recording(self, **options: Any) -> None:
        """`generate` gives options, and a user has none to give."""
        self.record_past, self.original = True, None
        self.records_prompts = self.records_prompts or not options

    @outside_transforms
    def reset(self) -> None:
        self.is_changing = True
        if forbids_graph_breaks():
            self._drop_pages()
        elif self.cache is not None:
            self.cache.free(list(self.cache.lengths))
            self.cache._edit_counts(Tensor.zero_)
        self.is_token, self.droppable, self.holds_nothing = _NO_TOKENS, 0, False
        self.pending = self.tensors = self.hidden = self.original = None
        self.is_changing = False

    def crop(self, tokens_to_remove: int) -> None:
        """A negative argument is the count to drop. Older transformers pass the length to keep."""
        self._check_whole()
        count = int(tokens_to_remove)
        count = min(-count, self.columns) if count <= 0 else max(self.columns - count, 0)
        if count == self.columns:
            self.reset()
            return
        try:
            self._keep(self.is_token[:, : self.columns - count])
        except ValueError as error:
            raise ValueError(
                f"a patched model's cache can be cropped to {self.reach} tokens under the most "
                f"that it has held, even in a call that failed, and dropping {count} goes further: "
                "call activate_past_recording before the calls that you may crop. If an unpatched "
                "model began the cache, its tokens can go only if it recorded them for the present "
                "rows"
            ) from error
        self.droppable = 0

    def batch_select_indices(self, indices: Any) -> None:
        self._settle()
        if not (rows := len(self.is_token)):
            return
        chosen = indices.cpu() if isinstance(indices, Tensor) else indices
        sources = torch.arange(rows, device="cpu")[chosen, ...]
        tensors = None if self._uses_pages() else self._as_tensors().selected(sources)
        if tensors is None:
            self._make_room(max(rows, len(sources)), self.columns)
        with self._changing():
            if tensors is None:
                self.cache.fork(sources[rows:].tolist(), range(rows, len(sources)))
                self.cache.reorder(sources[:rows].tolist())
                self.cache.free(range(len(sources), rows))
            self.is_token, self.tensors = self.is_token[sources], tensors
            self.hidden = self.hidden and self.hidden.selected(sources)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._settle()
        self.batch_select_indices(torch.arange(len(self.is_token)).repeat_interleave(repeats))

    def _window(self, number: int = 0) -> Tensor | None:
        """`[B, 1, T, D]`: the last columns' keys, as transformers keeps them. Padding is 0."""
        if self.pending and self.pending.plan.has_run:
            self._settle()
        if not self.columns:
            return None
        first = 0 if self.keeps_all else max(self.columns + 1 - self.window, 0)
        positions = (self.is_token.cumsum(1) - 1).where(self.is_token, -1)[:, first:]
        if self.tensors is not None:
            return self.tensors.keys(number, positions).unsqueeze(1)
        return self.cache.layers[number]._read_keys(positions).unsqueeze(1)

    def _settled_state(self) -> dict[str, Any]:
        with _SETTLING:  # threads may copy one prompt's cache at once
            self._settle()
        return vars(self) | {"original": None, "reused": None, "handle": None}

    def _settle(self) -> None:
        if (pending := self.pending) is None:
            return
        plan, step = pending.plan, pending.plan.cache
        if plan.has_run:
            tensors = step.result() if isinstance(step, TensorStep) else None
            is_token, has_documents = on_cpu(pending.is_token), pending.has_documents
            if has_documents is not None:
                self._choose_positions(is_token)
                if forbids_graph_breaks():
                    refuse_where(has_documents, HOLDS_NOTHING)
                elif anywhere(has_documents):
                    tensors = None
            self.holds_nothing = isinstance(step, TensorStep) and tensors is None
            self.is_token, self.tensors = _NO_TOKENS if self.holds_nothing else is_token, tensors
            self.droppable, self.original = self.droppable + pending.droppable, None
            if self.hidden and not (isinstance(step, TensorStep) and step.has_gradients):
                with torch.no_grad():
                    self.hidden = self.hidden.cropped(self.columns)
        elif pending.marks is not None and forbids_graph_breaks():
            if self.columns and self.tensors is None:
                self.tensors = copy_of_pages(self, self.columns, retracts=True)
            self._drop_pages()
        elif pending.marks is not None:
            outside_transforms(lambda: self.cache._retract(plan.batch._id, pending.marks))()
        self.pending, self.is_token = None, self.is_token.cpu()

    def _keep(self, is_token: Tensor) -> None:
        """Roll each row back to the tokens that this marks."""
        counts = self.is_token.sum(1) - is_token.sum(1)
        with self._changing():
            if self._uses_pages():
                self.cache.rollback(range(len(counts)), counts.tolist())
            else:
                self.tensors = self._as_tensors().rolled_back(counts)
            self.is_token = is_token
            self.hidden = self.hidden and self.hidden.cropped(self.columns)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """A `ValueError` is a refusal, which has changed nothing."""
        self._check_whole()
        self.is_changing = True
        try:
            yield
        except ValueError:
            self.is_changing = False
            raise
        self.is_changing, self.original = False, None

    def _check_whole(self) -> None:
        if self.is_changing:
            fail(RuntimeError, "a change of this cache's rows or length was interrupted: reset it")
        self._settle()
        if self.holds_nothing:
            fail(ValueError, HOLDS_NOTHING)

    def _make_room(self, rows: int, columns: int) -> None:
        """Grow in powers of two, since each new size copies the cache."""
        self.cache._grow(
            max_sequences=rows,
            max_tokens=rows * power_of_two(max(columns, self.max_columns, 4096)),
            max_rollback=self.reach,
        )


def on_cpu(marks: Tensor) -> Tensor:
    """In a graph they also read a tensor, as Inductor cannot move a sum of constants to a GPU."""
    return marks.cpu() & _TRUE if forbids_graph_breaks() else marks.cpu()


def everywhere(x: Tensor) -> bool | Tensor:
    """Whether all are true. A graph that may not break gets a tensor."""
    return x.all() if forbids_graph_breaks() else not anywhere(~x)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
