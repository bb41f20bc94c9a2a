"""A `c128.Cache` inside one of transformers' caches, with a slot for each row of the batch."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from c128_inductor._cache.allocator import Mark
from c128_inductor._cache.model import Cache
from c128_inductor._cache.progress import to_device
from c128_inductor._cache.settings import configs_of
from c128_inductor._compat import outside_func_grad
from c128_inductor.hf._cache_layers import ReadOnlyLayer
from c128_inductor.hf._conversion import Conversion
from c128_inductor.hf._history import History
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._sequences import TokenLayout

_SMALL_MASK = 1 << 14  # elements, which the host reads sooner than it launches kernels on them
_NO_TOKENS: NDArray[np.bool_] = np.ones((0, 0), bool)
_PLANNED = (  # the arguments that a plan depends on
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx",
    "logits_to_keep",
)  # fmt: skip


class _Pending(NamedTuple):
    """The latest call. It counts once its plan has run, and is taken back otherwise."""

    plan: ForwardBatch
    step: Any  # its `StepId`
    marks: list[Mark | None]
    shape: tuple[int, int]
    is_token: NDArray[np.bool_]  # with the earlier columns
    droppable: int
    has_gradients: bool
    mask: Tensor | None
    history: History | None


class PagedCacheLayer(ReadOnlyLayer):
    """The first layer of such a cache. It holds the memory of all the model's layers.

    Attributes:
        is_token: `[B, columns]` of the calls before `pending`, false for padding.
        record_past: whether `crop` must be able to drop all that came since the last one.
        droppable: how many columns that is.
        keeps_all: whether `crop` must be able to drop any number of columns.
        follows_positions: whether its keys are rotated by `position_ids`, if a call has those.
        counts_padding: whether they are rotated by their columns otherwise.
        max_columns: a static cache's length, for which room is made at once.
        is_changing: whether its rows are being cropped or selected, or that was cut short.
        history: the graph of the calls that had gradients.
        configs: those of its model's layers, from when it is unpickled until a model takes it.
    """

    is_token = _NO_TOKENS
    pending: _Pending | None = None
    configs: list[Any] | None = None
    history: History | None = None
    record_past, droppable, max_columns = False, 0, 0
    keeps_all = follows_positions = counts_padding = is_changing = False

    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self.cache = cache

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(self._settled_state(), memo))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the configs of the model's layers in place of the layers, and no graph."""
        state, cache = self._settled_state(), copy.copy(self.cache)
        cache._layer_numbers = {}
        return state | {"cache": cache, "configs": self._layer_configs(), "history": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "ends_in_padding" in state:  # release 0.1.0 took padding at one end of a row
            lengths = np.array([*self.cache.lengths.values()])
            is_token = np.arange(vars(self).pop("columns")) < lengths[:, None]
            self.is_token = is_token if vars(self).pop("ends_in_padding") else is_token[:, ::-1]

    def adopt(self, layers: nn.Module) -> None:
        """Serve these from now on."""
        configs = configs_of(layers)
        if [*configs.values()] != self._layer_configs():
            raise ValueError(
                "this cache was filled by a model with other attention layers, or another "
                "quantize_keys"
            )
        self.cache._layer_numbers = {layer: number for number, layer in enumerate(configs)}
        self.configs = None

    def _layer_configs(self) -> list[Any]:
        return self.configs or [layer.cache_config for layer in self.cache._layer_numbers]

    @property
    def columns(self) -> int:
        return int(self.is_token.shape[1])

    @property
    def only_slides(self) -> bool:
        """Whether the model has no layer with entries."""
        return not self.cache._allocator.ratios

    def take_over(self, layers: list[Any], arguments: dict[str, Any]) -> None:
        """Copy the `layers` that an unpatched model filled. This call's mask has their padding."""
        rows, columns = len(layers[0].keys), int(layers[0].get_seq_length())
        is_token = _marks(self._layout(arguments, rows, columns), columns)[:, :columns]
        # Only a layer that records, or one without a window, has more keys than its window needs.
        held = layers[0].keys.shape[2]
        spare = columns if held >= columns else max(held + 1 - self.cache._rings.window, 0)
        self.droppable = spare if self.only_slides or self.record_past else 0
        self._make_room(rows, columns, self.droppable)
        (conversion := Conversion(self.cache, layers, is_token)).run()
        self.is_token, self.history = is_token, conversion.history
        self.follows_positions = self.only_slides
        self.counts_padding = self.only_slides and not is_token.all()

    def plan(self, arguments: dict[str, Any]) -> ForwardBatch:
        """The plan of a call: the one that it brings, if that is still to run, or a new one."""
        pending, shape = self.pending, TokenLayout.main_input(arguments).shape[:2]
        is_planned = (
            pending and pending.plan is arguments.get("c128_plan") and pending.shape == shape
        )
        is_ready = pending and pending.has_gradients == torch.is_grad_enabled()
        is_ready = pending and is_planned and is_ready and not pending.plan.has_run
        mask = arguments.get("attention_mask")
        if pending and is_ready and (mask is pending.mask or _are_equal(mask, pending.mask)):
            return pending.plan
        plan = self._new_plan({name: arguments.get(name) for name in _PLANNED})
        if (pending := self.pending) and pending.has_gradients and any(pending.step.counts):
            history = History.of_step(self.cache, pending.step.counts, self.history)
            plan.shadows = self._by_layer_idx(history.shadows)
            self.pending = pending._replace(history=history)
        return plan

    @outside_func_grad
    def _new_plan(self, arguments: dict[str, Any]) -> ForwardBatch:
        self._check_whole()
        self._settle()
        rows, columns = TokenLayout.main_input(arguments).shape[:2]
        if not rows or not columns:
            raise ValueError(f"a patched model needs at least one token, got [{rows}, {columns}]")
        is_token = self._read_tokens(arguments)
        is_new = is_token[:, self.columns :]
        counts, has_padding = is_new.sum(1).tolist(), not is_new.all()

        droppable = 0
        if self.record_past:
            # A draft is the tokens whose logits are kept. Without entries a prompt may go as well.
            kept = None if self.only_slides else arguments.get("logits_to_keep")
            droppable = min(kept, columns) if kept and isinstance(kept, int) else columns
        self._make_room(rows, self.columns + columns, self.droppable + droppable)
        pad_to = None if has_padding else rows * columns
        # A prompt goes to the training kernel, so that a short one needs no graph of its own.
        is_prompt = self.columns == 0 and columns > 1
        trains = torch.is_grad_enabled() and any(counts)
        batch, marks = self.cache._extend(range(rows), counts, pad_to, all_long=is_prompt or trains)

        plan = ForwardBatch(batch, has_padding=has_padding)
        self.pending = _Pending(
            plan,
            batch._id,
            marks,
            (rows, columns),
            is_token,
            droppable,
            torch.is_grad_enabled(),
            arguments["attention_mask"],
            self.history,
        )
        plan.cache = self._by_layer_idx([x._resizable() for x in cast(Any, self.cache.layers)])
        plan.is_first = self.columns == 0
        if has_padding:
            plan.rows = to_device(torch.from_numpy(np.flatnonzero(is_new)), batch.offsets.device)
        if plan.is_first:
            # Calls disagree on whether padding takes up positions, so with any we count for them.
            self.follows_positions = self.only_slides and not has_padding
            self.counts_padding = False
        plan.follows_positions = self.follows_positions
        if self.counts_padding:
            span = self.columns, self.columns + columns
            plan.default_positions = torch.arange(*span, device=batch.offsets.device)
        return plan

    def _by_layer_idx(self, values: list[Any]) -> dict[Any, Any]:
        return {x.layer_idx: values[number] for x, number in self.cache._layer_numbers.items()}

    def get_seq_length(self) -> int:
        pending = self.pending
        return self.columns + (pending.shape[1] if pending and pending.plan.has_run else 0)

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    @outside_func_grad
    def reset(self) -> None:
        self.is_changing = True
        self.cache.free(list(self.cache.lengths))
        self.cache._edit_counts(Tensor.zero_)
        self.is_token, self.droppable, self.pending, self.history = _NO_TOKENS, 0, None, None
        self.is_changing = False

    @outside_func_grad
    def crop(self, tokens_to_remove: int) -> None:
        """A negative argument is the count to drop. Older transformers pass the length to keep."""
        self._settle()
        count = int(tokens_to_remove)
        count = min(-count, self.columns) if count <= 0 else max(self.columns - count, 0)
        if count == self.columns:
            self.reset()
            return
        try:
            self._keep(self.is_token[:, : self.columns - count])
        except ValueError as error:
            raise ValueError(
                f"a patched model's cache can be cropped to {self.cache._allocator.max_rollback} "
                "tokens under the most that it has held, but into an unpatched model's tokens only "
                f"if it recorded them for the present rows, and dropping {count} goes further: "
                "call activate_past_recording before the calls that you may crop, and keep their "
                "logits"
            ) from error
        self.droppable = 0

    @outside_func_grad
    def batch_select_indices(self, indices: Tensor) -> None:
        self._settle()
        if not (rows := len(self.is_token)):
            return
        sources = torch.arange(rows, device="cpu")[torch.as_tensor(indices).cpu()].tolist()
        self._make_room(max(rows, len(sources)), self.columns)
        with self._changing():
            self.cache.fork(sources[rows:], range(rows, len(sources)))
            self.cache.reorder(sources[:rows])
            self.cache.free(range(len(sources), rows))
            self.is_token = self.is_token[sources]
            self.history = self.history and self.history.selected(sources)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._settle()
        self.batch_select_indices(torch.arange(len(self.is_token)).repeat_interleave(repeats))

    @outside_func_grad
    def _window(self, number: int = 0) -> Tensor | None:
        """`[B, 1, T, D]`: the keys that a row's next token will see, after zeros if it has few."""
        if self.pending and self.pending.plan.has_run:
            self._settle()
        if not self.columns:
            return None
        memory: Any = self.cache.layers[number]
        ends = torch.from_numpy(self.is_token.sum(1, keepdims=True))
        positions = ends + torch.arange(-min(self.columns, memory._window - 1), 0, device="cpu")
        return memory._read_keys(positions).unsqueeze(1)

    def _settled_state(self) -> dict[str, Any]:
        with self.cache._origin.lock:  # threads may copy one prompt's cache at once
            self._settle()
        return vars(self)

    @outside_func_grad
    def _settle(self) -> None:
        if (pending := self.pending) is None:
            return
        if pending.plan.has_run:
            self.is_token, self.history = pending.is_token, pending.history
            self.droppable += pending.droppable
        else:
            self.cache._retract(pending.step, pending.marks)
        self.pending = None

    def _layout(self, arguments: dict[str, Any], rows: int, columns: int) -> TokenLayout:
        """That of a call which goes on from so many rows and columns."""
        mask = arguments.get("attention_mask")
        if self.is_compileable and isinstance(mask, Tensor):  # it may span the whole static cache
            mask = mask[..., : columns + TokenLayout.main_input(arguments).shape[1]]
        if isinstance(mask, Tensor) and mask.numel() <= _SMALL_MASK:
            mask = mask.cpu()
        layout = TokenLayout(arguments | {"attention_mask": mask}, columns)
        if columns and rows != layout.rows:
            raise ValueError(f"the cache holds {rows} rows, and the batch {layout.rows}")
        return layout

    def _read_tokens(self, arguments: dict[str, Any]) -> NDArray[np.bool_]:
        """`is_token` with this call's columns."""
        layout = self._layout(arguments, *self.is_token.shape)
        if layout.columns > 1 and layout.has_documents():
            self._check_jumps(layout)
        is_token = _marks(layout, self.columns)
        earlier = is_token[:, : self.columns]
        is_same = not self.columns or np.array_equal(earlier, self.is_token)
        # A mask may also move all the padding to the left.
        if not (is_same or np.array_equal(earlier, np.sort(self.is_token))):
            self._hide(earlier)
        return is_token

    def _hide(self, is_marked: NDArray[np.bool_]) -> None:
        """Turn the tokens that a mask no longer marks into padding, if they are the latest.

        A batch of drafts is rejected in this way, since `crop` takes one count for all rows.
        """
        is_kept = self.is_token & (self.is_token.cumsum(1) <= is_marked.sum(1, keepdims=True))
        if np.array_equal(is_marked, is_kept):
            with contextlib.suppress(ValueError):
                return self._keep(is_marked)
        row, column = np.argwhere(is_marked != self.is_token)[0]
        raise ValueError(
            f"attention_mask must mark the {self.is_token.sum(1).tolist()} tokens that the cache "
            f"holds, got {is_marked.sum(1).tolist()} and a first difference at [{row}, {column}]: "
            "it may hide only a row's latest tokens, as many as crop could drop"
        )

    def _keep(self, is_token: NDArray[np.bool_]) -> None:
        """Roll each row back to the tokens that this marks."""
        lengths = is_token.sum(1)
        with self._changing():
            self.cache.rollback(range(len(lengths)), (self.is_token.sum(1) - lengths).tolist())
            self.is_token = is_token
            self.history = self.history and self.history.cropped(lengths.tolist())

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
        self.is_changing = False

    def _check_whole(self) -> None:
        if self.is_changing:
            raise RuntimeError("a change of this cache's rows or length was interrupted: reset it")

    def _check_jumps(self, layout: TokenLayout) -> None:
        """A row seems to hold several sequences. It may be one, whose `position_ids` skip ahead."""
        if not layout.has_jump():
            raise ValueError("packed documents cannot go into a cache: pass use_cache=False")
        if not (self.columns and self.follows_positions) or layout.has_documents(jumps=False):
            raise ValueError(
                "position_ids jump within a row, which starts another document, and packed "
                "documents cannot go into a cache: pass use_cache=False, or positions that go up "
                "by one"
            )

    @outside_func_grad
    def _make_room(self, rows: int, columns: int, droppable: int = 0) -> None:
        """Grow in powers of two, since each new size copies the cache."""
        if self.only_slides:  # transformers can then crop whatever it still has the keys for
            droppable = columns if self.keeps_all else droppable + self.cache._rings.window
        self.cache._grow(
            max_sequences=rows,
            max_tokens=rows * _power_of_two(max(columns, self.max_columns, 4096)),
            max_rollback=_power_of_two(droppable),
        )


@outside_func_grad
def _marks(layout: TokenLayout, past: int) -> NDArray[np.bool_]:
    """`[B, past + T]`: false where the call's mask has padding."""
    if layout.mask is None:
        return np.ones((layout.rows, past + layout.columns), bool)
    return layout.mask.ne(0).cpu().numpy()  # type: ignore[no-any-return]


def _are_equal(x: Any, y: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(y, Tensor) and torch.equal(x, y.to(x.device))


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
