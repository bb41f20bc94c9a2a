"""A step's plan: where its tokens are stored in the cache, and what they read.

A sequence with a few new tokens is *short*: it stores them and attends to the pages, with the
decode kernel. A *long* one copies its earlier keys out of the pages, and uses the training kernel.

An exported decode step takes a `Step` as its input. So the fields of the dataclasses that make up a
`Step`, their meanings and their serialized type names are a stored format, and must not change.
That is why a step's serial number lies in its first table, in a spare row that owns no token.
"""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._cache.allocator import MOST_TOKENS, PageAllocator
from c128_inductor._cache.progress import OUTDATED, UNCHECKED, Origin, StepId
from c128_inductor._compat import as_text, before_flattening, fail, serialize_context
from c128_inductor._old_names import add_safe_global
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.common.table import Sequences
from c128_inductor.kernels.compressor.paged.records import check_ratio, span_of

# The last row but one holds the high 31 bits as a negative `position`, and the low as `key_row`.
_SERIAL_ROW, _WORD = -2, 2**31


def max_short_tokens(rollback: int) -> int:
    """The most new tokens that a short sequence has."""
    return max(rollback + 1, 16)


@dataclass(frozen=True)
class RingSizes:
    """The sizes of the ring buffers in which each slot keeps its last tokens."""

    window: int  # the widest of the layers' windows
    rollback: int
    overlaps: dict[int, bool]  # for each ratio, whether some compressor's groups overlap

    @property
    def max_short_tokens(self) -> int:
        return max_short_tokens(self.rollback)

    @property
    def key_rows(self) -> int:
        """The rows in a slot's ring of window keys."""
        return _round_up(self.window + self.max_short_tokens - 1, PAGE_ROWS)

    def sizes(self, allocator: PageAllocator) -> list[int]:
        """The sizes on which a step and the cache that runs it must agree."""
        return [self.window, self.rollback, allocator.max_sequences, allocator.max_tokens]

    def check_limits(self, max_sequences: int, max_tokens: int) -> None:
        """Refuse a cache whose row numbers or plans would overflow the kernels' integers."""
        most = MOST_TOKENS
        if max_tokens > most:
            raise ValueError(f"max_tokens must be at most {most}, got {max_tokens}")
        for ratio, overlap in self.overlaps.items():
            check_ratio(ratio, overlap)
        ring = max([self.key_rows, *map(self.group_rows, self.overlaps)])
        if (max_sequences + 1) * ring > most:
            raise ValueError(
                f"the cache's rings must have under {most} rows in all, got {ring} for each of "
                f"max_sequences={max_sequences}, from sliding_window={self.window} and "
                f"max_rollback={self.rollback}"
            )

    def history(self, ratio: int) -> int:
        """How many of a sequence's last tokens the compressor may have to read again."""
        return span_of(ratio, self.overlaps[ratio]) - 1 + self.rollback

    def group_rows(self, ratio: int) -> int:
        """The rows in a slot's ring of compressor inputs."""
        return _round_up(self.history(ratio) + 1, ratio)


@dataclass
class PagedSequences:
    """Some of a step's sequences: their table, and the page that holds each 64 of their entries."""

    table: Tensor
    pages: Tensor


@dataclass
class RatioPlan:
    """The part of the plan that all the layers of one ratio share."""

    whole: PagedSequences
    short: PagedSequences | None  # this and `long` are None if every sequence is short
    long: PagedSequences | None
    plans: list[list[Tensor]]  # the compressor's `plan_c` and `plan_w`, for each MAX_TOKENS rows
    entry_rows: Tensor  # the pool row in which each of the compressor's results is stored
    entry_positions: Tensor


@dataclass
class MixedRows:
    """The row numbers that split a step with long sequences between the two kernels."""

    short_rows: Tensor  # the batch's rows that belong to short sequences
    earlier_rows: Tensor  # the pool's rows that hold the long sequences' earlier window keys
    order: Tensor  # gathers the training kernel's `kv` from those keys followed by the batch's


@dataclass(eq=False, repr=False)
class Step(Batch):
    """The batch that `Cache.extend` returns. It is the same for every layer of the model."""

    offsets: Tensor
    _key_rows: Tensor  # the pool row in which each token's key is stored
    _streams: dict[int, RatioPlan]  # by ratio
    _mixed: MixedRows | None
    _sizes: list[int]  # `RingSizes.sizes` of the cache that planned it
    _is_fixed: bool  # whether its row count decides all its shapes

    lengths = None
    _id = cast(StepId | None, None)  # not a field, so that exported programs do not see it

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self._key_rows.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        """Only the fields: the id means nothing in another process."""
        return {name: x for name, x in vars(self).items() if name in self.__dataclass_fields__}

    def _map(self, function: Callable[[Any], Any]) -> "Step":
        """A step of `function` of each tensor. This takes a tenth of the time of a pytree's map."""

        def paged(x: PagedSequences | None) -> Any:
            return x and PagedSequences(function(x.table), function(x.pages))

        def ratio_plan(x: RatioPlan) -> RatioPlan:
            parts = paged(x.whole), paged(x.short), paged(x.long)
            plans = [[*map(function, pair)] for pair in x.plans]
            return RatioPlan(*parts, plans, function(x.entry_rows), function(x.entry_positions))

        rows = function(self.offsets), function(self._key_rows)
        plans = {ratio: ratio_plan(x) for ratio, x in self._streams.items()}
        mixed = self._mixed and MixedRows(*map(function, vars(self._mixed).values()))
        return Step(*rows, plans, mixed, self._sizes, self._is_fixed)

    def _tensors(self) -> list[Any]:
        """In the order of `_map`."""
        tensors = [self.offsets, self._key_rows]
        for x in self._streams.values():
            for sequences in filter(None, (x.whole, x.short, x.long)):
                tensors += sequences.table, sequences.pages
            for pair in x.plans:
                tensors += pair
            tensors += x.entry_rows, x.entry_positions
        return [*tensors, *vars(self._mixed).values()] if self._mixed else tensors

    def _ratio_plan(self, ratio: int | None) -> RatioPlan:
        """The plan for `ratio`. A caller that reads no entries passes None, and gets any plan."""
        if ratio is None:
            return next(iter(self._streams.values()))
        if ratio not in self._streams:
            fail(
                ValueError, f"the cache that made this batch has no layer of ratio {as_text(ratio)}"
            )
        return self._streams[ratio]

    def _table(self, ratio: int | None = None) -> Tensor:
        return self._ratio_plan(ratio).whole.table

    def _serial(self) -> Tensor:
        row = Sequences(*self._table()[_SERIAL_ROW].long().unbind())
        return (row.key_row - row.position * _WORD).where(row.position < 0, UNCHECKED)

    def _locate(self) -> tuple[Tensor, Tensor]:
        """A step's sequences have no gaps, and the table's spare row owns the padding."""
        rows = torch.arange(self.rows, device=self.offsets.device, dtype=self.offsets.dtype)
        owner = torch.searchsorted(self.offsets, rows, right=True) - 1
        sequence, is_token = Sequences(*self._table()[owner].unbind(1)), rows < self.offsets[-1]
        return (rows + sequence.position - sequence.query_row).where(is_token, 0).long(), is_token

    def _entry_positions(self, ratio: int) -> Tensor:
        return self._ratio_plan(ratio).entry_positions


_SERIALIZED_NAMES: dict[type, str] = {
    PagedSequences: "c128.Part",
    RatioPlan: "c128.Stream",
    MixedRows: "c128.Mixed",
    Step: "c128.Step",
}
for _kind, _name in _SERIALIZED_NAMES.items():
    torch.export.register_dataclass(_kind, serialized_type_name=_name)
    add_safe_global(_kind)


def write_serial(table: Any, serial: int) -> None:
    """`table` is a step's first, as an array or a tensor."""
    high, low = divmod(serial, _WORD)
    table[_SERIAL_ROW, 2], table[_SERIAL_ROW, 3] = -high, low


def _note_flattened(step: Step) -> None:
    """A program may be about to run it. One with buffers of its own has seen no change."""
    if torch.compiler.is_compiling() or (known := step._id) is None:
        return
    known.origin.may_be_behind = True
    if known.is_outdated:
        with torch.inference_mode():
            write_serial(step._table(), OUTDATED)


class _UncountedFields(list[Any]):
    """The fields' names in a program of release 0.1.0, which saved them as text."""


def _save_fields(fields: Any) -> Any:
    return json.dumps(fields) if isinstance(fields, _UncountedFields) else {"fields": fields}


def _load_fields(saved: Any) -> Any:
    if not isinstance(saved, str):
        return saved["fields"]
    if not Origin.has_uncounted:
        Origin.has_uncounted = True
        warnings.warn(
            "release 0.1.0 exported this decode step, so it counts no tokens, and the caches of "
            "this process may miss a batch that is skipped or repeated: export it again",
            stacklevel=2,
        )
    return _UncountedFields(json.loads(saved))


before_flattening(Step, _note_flattened)
serialize_context(Step, _save_fields, _load_fields)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
