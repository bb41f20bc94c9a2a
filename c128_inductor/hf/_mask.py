"""What a model gets in place of a tokens × tokens mask, and hands to each of its layers."""

import copy
from typing import Any, NamedTuple, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.masking_utils import causal_mask_function
from transformers.utils.import_utils import is_tracing

from c128_inductor._batch.batch import Batch
from c128_inductor._checks import check_offsets, check_shape
from c128_inductor._compat import (
    as_text,
    expect_true,
    fail,
    is_dynamic,
    is_traced_checkpoint,
    is_tracing_subgraph,
    map_tensors,
)
from c128_inductor.hf import _layout
from c128_inductor.hf._layout import Layout
from c128_inductor.hf._pattern import MaskFunction, Pattern

_NOT_A_TENSOR = (
    'attn_implementation="c128" builds no mask tensor, and this model computes with its '
    "attention_mask itself ({}): use another attn_implementation"
)
_NO_CACHE = "packed documents cannot follow cached tokens or go into a static cache"


class Marks(NamedTuple):
    """The arguments that say where documents begin. transformers gives them only to the layers."""

    bounds: Tensor | None = None  # cu_seq_lens_q
    positions: Tensor | None = None  # position_ids
    numbers: Tensor | None = None  # seq_idx


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Any = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> "Mask":
    """transformers' mask interface. The offsets are the columns of the first query and key."""
    if isinstance(attention_mask, Mask):  # `generate` makes a static cache's masks in advance
        return attention_mask
    is_key = None
    if attention_mask is not None:
        check_shape("attention_mask", attention_mask, ["B", "T"], " or four dimensions")
        columns = torch.arange(kv_length, device=device) + kv_offset
        is_key = F.pad(attention_mask, (0, 1))[:, columns.clamp(max=attention_mask.shape[1])]
        is_key = is_key.bool().expand(batch_size, -1)
    sizes = batch_size, q_length, kv_length
    return Mask(sizes, torch.device(device), mask_function, is_key, q_offset, kv_offset)


class Mask:
    """The sequences of one call of a model, and which of its sequence's keys a query sees.

    Attributes:
        sizes: the counts of rows, of a row's queries, and of its keys.
        left, right: the window, as `jagged_attention` takes it.
        function: the mask function, if the window and the layout do not say all that it does.
        origin: with `function`, the indices that it gives the first query and the first key.
    """

    ndim = 4  # by this transformers knows a mask that is already prepared

    def __init__(
        self,
        sizes: tuple[int, int, int],
        device: torch.device,
        function: MaskFunction,
        is_key: Tensor | None = None,
        q_offset: Any = 0,
        kv_offset: int = 0,
    ) -> None:
        rows, queries, keys = self.sizes = sizes
        pattern, shift = Pattern(function), q_offset - kv_offset
        self.device, self.left, self.right = device, pattern.left, pattern.right
        # A static cache counts its tokens in a tensor, and has room for keys past the last query.
        is_static = isinstance(shift, Tensor)
        ends_meet = not is_static and bool(shift + queries == keys)
        self._is_square = ends_meet and bool(queries == keys)

        if self.right == 0 and not ends_meet and (is_static or shift + queries < keys):
            is_filled = (torch.arange(keys, device=device) < shift + queries).expand(rows, -1)
            is_key = is_filled if is_key is None else is_key & is_filled
        elif self._has_window() and not ends_meet:  # the op aligns a window to the ends
            self.left, self.right, pattern.is_complete = -1, -1, False
        if pattern.documents is not None and not self._is_square:
            pattern.documents, pattern.is_complete = None, False
        if pattern.chunks is not None and not self._is_square:
            pattern.is_complete = False

        # The function counts chunks from the start of a row, whatever documents a layer is told of.
        self._chunks = pattern.chunks if pattern.is_complete else None
        self.function, self.origin = None, None
        if not pattern.is_complete:
            zero = torch.zeros(1, dtype=torch.int64, device=device)
            self.function, self.origin = function, torch.cat([zero + q_offset, zero + kv_offset])

        self._is_key, self._is_packed = is_key, pattern.documents is not None
        self._is_query = is_key
        if is_key is not None and not self._is_square:
            own_keys = torch.arange(queries, device=device) + shift
            self._is_query = is_key[:, own_keys.clamp(0, keys - 1)]
        if pattern.documents is not None:
            starts = pattern.documents != pattern.documents.roll(1, 1)
            self._plain = self._chunked(self._documents(_layout.document_bounds(starts)), starts)
        else:
            self._plain = self._chunked(self._rows(shift))
        self._last: tuple[Marks, Layout] | None = None

    def layout(self, marks: Marks) -> Layout:
        """The layout for a layer that was given these marks. The first layer makes it for all."""
        is_step = not is_dynamic(self.sizes[1]) and self.sizes[1] == 1
        if self._is_packed or is_step:  # the positions have no more to say
            marks = Marks(marks.bounds, None, marks.numbers)
        if all(mark is None for mark in marks):
            return self._plain
        if self._last is not None and all(
            old is new for old, new in zip(self._last[0], marks, strict=True)
        ):
            return self._last[1]
        layout = self._marked(marks)
        if not is_tracing_subgraph():
            self._last = marks, layout
        return layout

    def _has_window(self) -> bool:
        return self.left >= 0 or self.right >= 0

    def _chunked(self, layout: Layout, starts: Tensor | None = None) -> Layout:
        if self._chunks is not None:
            if starts is None:
                starts = torch.zeros(self.sizes[:2], dtype=torch.bool, device=self.device)
            layout.chunks = _layout.chunk_numbers(*self._chunks, starts)
        return layout

    def _rows(self, shift: Any) -> Layout:
        rows, queries, keys = self.sizes
        if self._is_square:
            return self._documents(_layout.row_bounds(rows, keys, self.device))
        key_batch, is_key = self._keys(_layout.row_bounds(rows, keys, self.device))
        if self._has_window() and self._is_key is not None:
            return Layout(_layout.queries_of(key_batch, keys, queries, shift), key_batch, is_key)
        whole = Batch(_layout.row_bounds(rows, queries, self.device), rows * queries)
        return Layout(whole, key_batch, is_key)

    def _documents(self, bounds: Tensor) -> Layout:
        """Without a window this may be cross attention, so every query is kept."""
        keys, is_key = self._keys(bounds)
        if self._is_key is None or self._has_window():
            return Layout(keys, None, is_key)
        return Layout(Batch(bounds, keys.rows), keys, is_key)

    def _keys(self, bounds: Tensor) -> tuple[Batch, Tensor | None]:
        if self._is_key is None:
            return Batch(bounds, self.sizes[0] * self.sizes[2]), None
        batch, has_gaps = _layout.trimmed(bounds, self._is_key)
        return batch, self._is_key.flatten() if is_tracing(has_gaps) or has_gaps else None

    def _marked(self, marks: Marks) -> Layout:
        rows, queries, _ = self.sizes
        if marks.bounds is not None:
            check_offsets("cu_seq_lens_q", marks.bounds)
            if not expect_true(rows == 1):
                fail(ValueError, f"cu_seq_lens_q needs a batch of one row, got {as_text(rows)}")
            if not self._is_square:
                fail(ValueError, f"{_NO_CACHE}, got cu_seq_lens_q")
            batch = _layout.given_batch(marks.bounds.to(self.device), queries)
            bounds = batch.offsets
            layout = Layout(batch) if self._is_key is None else self._documents(bounds.long())
            if self._chunks is None:
                return layout
            return self._chunked(layout, _layout.starts_at(bounds, queries))

        is_token = self._is_query
        if is_token is None:
            is_token = torch.ones(rows, queries, dtype=torch.bool, device=self.device)
        starts = _layout.marked_starts(marks.positions, marks.numbers, is_token)
        if not self._is_square:
            torch.ops.c128.require(~starts, f"{_NO_CACHE}, got position_ids or seq_idx of several")
            return self._plain
        if self._is_key is None or not is_tracing(starts):
            return self._chunked(self._documents(_layout.document_bounds(starts)), starts)
        # A padded row is nearly always one document, so a graph does not wait to count them.
        layout = Layout(self._plain.queries, self._plain.keys, self._plain.is_key)
        layout.documents = _layout.document_numbers(starts)
        return self._chunked(layout, starts)

    def to(self, device: Any = None, *_: Any, **__: Any) -> Self:
        """Accelerate calls this for each layer of a model that is spread over devices."""
        if not isinstance(device, (torch.device, str, int)) or torch.device(device) == self.device:
            return self
        moved = _moved(self, torch.device(device))
        moved.device, moved._last = torch.device(device), None
        return moved

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """transformers reads this when one model hands its mask to another, as PaliGemma does."""
        rows, queries, keys = self.sizes
        return rows, 1, queries, keys

    def contiguous(self) -> Self:
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_NOT_A_TENSOR.format(f"it reads .{name}"))

    def _refuse(self, *_: Any) -> NoReturn:
        fail(ValueError, _NOT_A_TENSOR.format("it indexes it or does arithmetic"))

    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __and__ = __rand__ = __or__ = __ror__ = __invert__ = __lt__ = __gt__ = _refuse
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_traced_checkpoint(function):
            return _checkpointed(function, *args, **(kwargs or {}))
        fail(ValueError, _NOT_A_TENSOR.format(f"it calls {function.__name__}"))


def _checkpointed(checkpoint: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The masks reach the layer in a closure, since `checkpoint` would defer to them again."""

    def call(*given: Any, **named: Any) -> Any:
        pairs = zip(args, given, strict=True)
        return layer(*[x if isinstance(x, Mask) else y for x, y in pairs], **named, **masks)

    masks = {name: x for name, x in kwargs.items() if isinstance(x, Mask)}
    others = {name: x for name, x in kwargs.items() if name not in masks}
    return checkpoint(call, *[None if isinstance(x, Mask) else x for x in args], **others)


def _moved(x: Any, device: torch.device) -> Any:
    if not isinstance(x, (Mask, Layout, Batch)):
        return map_tensors(lambda tensor: tensor.to(device), x)
    moved = copy.copy(x)
    vars(moved).update({name: _moved(value, device) for name, value in vars(x).items()})
    return moved
