"""One call's tokens: where they go in the cache, and what they read. It is planned on the host.

A sequence with a few new tokens is *short*: it stores them and attends over the pages, with the
decode kernel. A *long* one copies out its earlier keys, and uses the training kernel.

Lists that may be nearly empty end in spare items, as tracing would specialise a size of 0 or 1.
An exported step takes these dataclasses, so their names, fields and meanings are a stored format.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._cache.books import Books
from c128_inductor._compat import as_text, fail
from c128_inductor.kernels.common.pages import PAGE_ROWS
from c128_inductor.kernels.compressor.paged import planning
from c128_inductor.kernels.compressor.paged.records import MAX_TOKENS, span_of

NO_RATIO = 0  # stands in where no layer has entries
_SPARES = 2

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Rings:
    """The sizes of what each slot keeps of its last tokens."""

    window: int  # the widest of the layers'
    rollback: int
    overlaps: dict[int, bool]  # by ratio

    @property
    def drafts(self) -> int:
        """The most new tokens of a short sequence."""
        return max(self.rollback + 1, 16)

    @property
    def key_rows(self) -> int:
        return _round_up(self.window + self.drafts - 1, PAGE_ROWS)

    def sizes(self, books: Books) -> list[int]:
        """What a batch and a cache must agree on."""
        return [self.window, self.rollback, books.max_sequences, books.max_tokens]

    def reach(self, ratio: int) -> int:
        """How many of its last tokens a compressor may need again."""
        return span_of(ratio, self.overlaps[ratio]) - 1 + self.rollback

    def group_rows(self, ratio: int) -> int:
        return _round_up(self.reach(ratio) + 1, ratio)


@dataclass
class Part:
    """Some of the sequences: their table, and the page that holds each 64 of its entry rows."""

    table: Tensor
    pages: Tensor


@dataclass
class Stream:
    """What the layers of one ratio share. `short` and `long` are None if all are short."""

    whole: Part
    short: Part | None
    long: Part | None
    plans: list[list[Tensor]]  # the compressor's two, for each MAX_TOKENS rows
    entry_rows: Tensor  # where each of its results goes in the pool
    entry_positions: Tensor


@dataclass
class Mixed:
    """The rows that a batch with long sequences takes apart."""

    short_rows: Tensor  # of the batch
    earlier_rows: Tensor  # of the pool: the windows before the long sequences' new tokens
    order: Tensor  # of those and then the batch's keys: the kv that the long table describes


@dataclass(frozen=True)
class Ticket:
    """Which cache made a batch, and at which call of `extend`. Graphs do not see it."""

    origin: object
    number: int | None  # None for a batch without tokens, which changes nothing


@dataclass(eq=False, repr=False)
class Step(Batch):
    """What `Cache.extend` returns."""

    offsets: Tensor
    _key_rows: Tensor  # where each token's key goes in the pool
    _streams: dict[int, Stream]
    _mixed: Mixed | None
    _sizes: list[int]  # of the cache that made it
    _is_fixed: bool  # whether all its shapes follow from its rows

    lengths = None
    _ticket = None

    @property
    def rows(self) -> int:  # type: ignore[override]
        return self._key_rows.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        """An exported program saves its example batch, whose ticket is of this process alone."""
        return {name: value for name, value in vars(self).items() if name != "_ticket"}

    def _stream(self, ratio: int | None) -> Stream:
        if ratio is None:
            return next(iter(self._streams.values()))
        if ratio not in self._streams:
            fail(
                ValueError, f"the cache that made this batch has no layer of ratio {as_text(ratio)}"
            )
        return self._streams[ratio]

    def _table(self, ratio: int | None = None) -> Tensor:
        return self._stream(ratio).whole.table

    def _entry_positions(self, ratio: int) -> Tensor:
        return self._stream(ratio).entry_positions


for _node in Part, Stream, Mixed, Step:
    torch.export.register_dataclass(_node, serialized_type_name=f"c128.{_node.__name__}")
    torch.serialization.add_safe_globals([_node])


class _Sequences(NamedTuple):
    """The batch's sequences, then empty ones of slot -1."""

    slot: Ints
    first_row: Ints
    count: Ints  # type: ignore[assignment]
    start: Ints  # the position of the first new token

    @property
    def end(self) -> Ints:
        return self.start + self.count


class Planner:
    """Plans, on the CPU, for tokens that the books have just taken in.

    With `places`, every size follows from it and from `rows`, unless a sequence is long.
    """

    def __init__(
        self,
        books: Books,
        rings: Rings,
        slots: list[int],
        counts: list[int],
        rows: int,
        places: int | None,
    ) -> None:
        self.books, self.rings, self.rows = books, rings, rows
        size = (len(slots) if places is None else places) + _SPARES
        count = _padded(counts, size)
        self.offsets = np.append(0, count.cumsum())
        start = _padded([books.held[slot].length for slot in slots], size) - count
        self.all = _Sequences(_padded(slots, size, -1), self.offsets[:-1], count, start)
        self.ring_row = np.where(self.all.slot < 0, 0, PAGE_ROWS + self.all.slot * rings.key_rows)
        self.is_long = count > rings.drafts
        self.is_fixed = places is not None and not self.is_long.any()
        self.earlier = np.minimum(start, rings.window - 1) * self.is_long

    def step(self) -> Step:
        all_, ring = self.all, self.rings.key_rows
        owner, position = _ranges(np.maximum(all_.start, all_.end - ring), all_.end)
        key_rows = np.zeros(self.rows, np.int64)
        key_rows[(all_.first_row - all_.start)[owner] + position] = self._ring_rows(owner, position)
        streams = {ratio: self._stream(ratio) for ratio in self.books.ratios or [NO_RATIO]}
        mixed = self._mixed() if self.is_long.any() else None
        offsets, sizes = _tensor(self.offsets[:-_SPARES]), self.rings.sizes(self.books)
        return Step(offsets, _tensor(key_rows), streams, mixed, sizes, self.is_fixed)

    def _ring_rows(self, owner: Ints, position: Ints) -> Ints:
        return self.ring_row[owner] + position % self.rings.key_rows

    def _mixed(self) -> Mixed:
        all_ = self.all
        short_rows = _ranges(all_.first_row, all_.first_row + all_.count * ~self.is_long)[1]
        earlier_rows = _spared(self._ring_rows(*_ranges(all_.start - self.earlier, all_.start)))
        owner, index = _ranges(-self.earlier, all_.count * self.is_long)
        earlier_end, new_start = self.earlier.cumsum(), len(earlier_rows) + all_.first_row
        order = index + np.where(index < 0, earlier_end[owner], new_start[owner])
        return Mixed(_tensor(_spared(short_rows)), _tensor(earlier_rows), _tensor(order))

    def _stream(self, ratio: int) -> Stream:
        all_, short, long = self.all, None, None
        whole = self._part(ratio, all_.first_row, all_.count, self.ring_row)
        if self.is_long.any():
            count = all_.count * ~self.is_long
            short = self._part(ratio, count.cumsum() - count, count, self.ring_row)
            count = all_.count * self.is_long
            long = self._part(ratio, all_.first_row, count, (self.earlier + count).cumsum() - count)
        if ratio == NO_RATIO:
            return Stream(whole, short, long, [], _tensor([]), _tensor([]))

        pieces = [self._piece(ratio, whole, row) for row in range(0, self.rows or 1, MAX_TOKENS)]
        plans, entry_rows, positions = zip(*pieces, strict=True)
        return Stream(whole, short, long, [*plans], torch.cat(entry_rows), torch.cat(positions))

    def _part(self, ratio: int, first_row: Ints, count: Ints, key_row: Ints) -> Part:
        """Of the sequences with a `count`."""
        held, start = self.books.held, self.all.start * (count > 0)
        lists = [
            held[slot].pages[ratio] if new and ratio != NO_RATIO else ()
            for slot, new in zip(self.all.slot.tolist(), count.tolist(), strict=True)
        ]
        bounds = np.cumsum([0, *map(len, lists)])
        pages = np.concatenate([*filter(None, lists), np.zeros(_SPARES, np.int32)])
        if self.is_fixed and ratio != NO_RATIO:
            pages = _padded(pages, self.books.pools[ratio].size + _SPARES)
        table = np.stack([first_row, count, start, key_row, bounds[:-1] * PAGE_ROWS], axis=1)
        return Part(_tensor(table), _tensor(pages))

    def _piece(self, ratio: int, whole: Part, first: int) -> tuple[list[Tensor], Tensor, Tensor]:
        """The compressor's plans for the rows from `first`, and its results' rows and positions."""
        all_, rings, rows = self.all, self.rings, min(MAX_TOKENS, self.rows - first)
        start, end = (
            all_.start + np.clip(row - all_.first_row, 0, all_.count)
            for row in (first, first + rows)
        )
        plans = planning.prefill(
            *map(torch.from_numpy, (end, end - start, all_.slot)),
            num_tokens=rows,
            ratio=ratio,
            ring_size=rings.group_rows(ratio),
            overlap=rings.overlaps[ratio],
            pad=rings.reach(ratio),
        )
        owner, entry = _ranges(start // ratio, end // ratio)
        page, row = np.divmod(whole.table.numpy()[owner, -1] + entry, PAGE_ROWS)
        results = whole.pages.numpy()[page] * PAGE_ROWS + row, entry * ratio
        entry_rows, positions = (_tensor(_padded(x, len(plans[0]))) for x in results)
        return [*plans], entry_rows, positions


def _ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Each `range(start, stop)` in turn: whose it is, and the numbers."""
    counts = stops - starts
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (stops - counts.cumsum())[owner]


def _padded(values: Any, size: int, fill: int = 0) -> Ints:
    padded = np.full(size, fill, np.int64)
    padded[: len(values)] = values
    return padded


def _spared(values: Ints) -> Ints:
    return _padded(values, len(values) + _SPARES)


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.int32))


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
