"""Context parallelism: each rank has a contiguous slice of a packed batch's rows."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from c128_inductor._batch.batch import DEFAULT_RATIO, Batch
from c128_inductor._batch.collectives import check_mesh, gather
from c128_inductor._batch.options import AttentionOptions, PoolOptions
from c128_inductor._checks import MAX_ROWS, check_int
from c128_inductor._compat import fail, is_dynamic
from c128_inductor._ops.attention import attention_forward
from c128_inductor._ops.compressor import compress_forward
from c128_inductor.kernels.common.table import Sequences, entry_bound, table_of
from c128_inductor.kernels.compressor.paged.records import span_of


class Slice(Batch):
    """One rank's rows of a packed batch. Every rank makes its own, and calls the same functions.

    The slices follow each other in the mesh's order, and may be cut anywhere. With one, `compress`
    returns the entries of the whole batch, and every other result is for this rank's rows.

    Args:
        offsets: `[B + 1]`, the whole batch's offsets.
        rows: how many rows this rank has.
        mesh: a one-dimensional mesh of the ranks.
        ratios: as for `Batch`.
        max_rows: a number that no rank's `rows` exceeds, the same on all. It sizes the exchanges,
            and by default is read from the device, which makes the host wait once.
    """

    def __init__(
        self,
        offsets: Tensor,
        rows: int,
        mesh: DeviceMesh,
        *,
        ratios: Sequence[int] = (DEFAULT_RATIO,),
        max_rows: int | None = None,
    ) -> None:
        super().__init__(offsets, rows, ratios=())
        check_mesh(mesh)
        self._mesh, self._rank = mesh, mesh.get_local_rank()
        counts = gather(offsets.new_full([1], rows, dtype=torch.int64), mesh)
        if max_rows is None:
            max_rows = torch.ops.c128.read_size(counts.max())
        check_int("max_rows", max_rows, 0)
        if not is_dynamic(max_rows) and max_rows > (most := MAX_ROWS // mesh.size()):
            fail(ValueError, f"max_rows must be at most {most} on this mesh, got {max_rows}")
        # Rank r holds the whole batch's rows from `_cuts[r]` up to `_cuts[r + 1]`.
        self._max_rows, self._cuts = max_rows, F.pad(counts.cumsum(0), (1, 0))
        # All ranks check all counts, so that they fail together.
        torch.ops.c128.require(counts <= max_rows, "max_rows must be at least every rank's rows")
        torch.ops.c128.require(offsets[-1] <= counts.sum(), "offsets must end within all the rows")
        self._whole = Batch(offsets, mesh.size() * max_rows, ratios=ratios)
        self._tables = {ratio: self._plan(ratio) for ratio in ratios}

    def _plan(self, ratio: int) -> Tensor:
        whole, first = self._sequences(ratio), self._cuts[self._rank]
        start, end = (
            (row - first).clamp(min=0).minimum(self._cuts[self._rank + 1] - first)
            for row in (whole.query_row, whole.query_row + whole.length)
        )
        position = (first + start - whole.query_row).where(end > start, 0)
        return table_of(Sequences(start, end - start, position, start, whole.entry_row))

    def _sequences(self, ratio: int) -> Sequences:
        return Sequences(*self._whole._table(ratio).long().unbind(1))

    def _entry_positions(self, ratio: int) -> Tensor:
        return self._whole._entry_positions(ratio)

    def _entry_offsets(self, ratio: int) -> Tensor:
        return self._whole._entry_offsets(ratio)

    def _attend(
        self, q: Tensor, kv: Tensor, entries: Tensor | None, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """The first tokens' windows reach into earlier slices, so those keys are fetched."""
        earlier = options.window - 1
        if not is_dynamic(self._whole.rows):
            earlier = min(earlier, self._whole.rows)
        own = Sequences(*self._table(None if entries is None else options.ratio).unbind(1))
        table = table_of(own._replace(key_row=own.key_row + earlier))
        kv = self._with_earlier_rows(kv, earlier)
        return attention_forward(options, q=q, kv=kv, entries=entries, table=table)

    def _all_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gather every rank's keys and values, and pack them as the whole batch's rows."""
        padded = F.pad(torch.cat([k, v], dim=2), (0, 0, 0, 0, 0, self._max_rows - self.rows))
        rows = torch.arange(self._whole.rows, device=k.device)
        owner = self._owner(rows, self._mesh.size() - 1)
        # A row past the last slice is padding, so any row will do for it.
        places = (owner * self._max_rows + rows - self._cuts[owner]).where(rows < self._cuts[-1], 0)
        k, v = gather(padded, self._mesh)[places].split([k.shape[2], v.shape[2]], dim=2)
        return k, v, self._whole._table()

    def _owner(self, rows: Tensor, last_rank: int) -> Tensor:
        """The rank that holds each of the whole batch's `rows`, clamped to `last_rank`."""
        # On a GPU, Inductor cannot search a part of the cuts, so this searches all and clamps.
        return (torch.searchsorted(self._cuts, rows, right=True) - 1).clamp(0, last_rank)

    def _with_earlier_rows(self, x: Tensor, count: int) -> Tensor:
        """Prepend the `count` rows before this slice, which may come from several ranks."""
        if count == 0:
            return x
        tails = gather(F.pad(x, (0, 0, count, 0)).narrow(0, x.shape[0], count), self._mesh)
        rows = self._cuts[self._rank] + torch.arange(-count, 0, device=x.device)
        owner = self._owner(rows, self._rank)
        places = (owner * count + (rows - self._cuts[owner + 1] + count)).where(rows >= 0, 0)
        return torch.cat([tails[places].where((rows >= 0)[..., None], 0), x])

    def _pool(self, kv: Tensor, score: Tensor, options: PoolOptions, entry_rows: int) -> Tensor:
        """Each rank pools the groups that end in its slice, and then all exchange the entries."""
        ratio = options.ratio
        span = span_of(ratio, options.overlap)
        kv, score = self._with_earlier_rows(torch.cat([kv, score], dim=1), span - 1).chunk(2, dim=1)
        own = Sequences(*self._table(ratio).unbind(1))
        # Positions are shifted by whole groups, so that a rank numbers its entries from 0. With
        # overlap, a sequence that continues from an earlier slice keeps one group before its own,
        # and that group's entry row is skipped below.
        position = own.position % ratio + (own.position // ratio * ratio).clamp(max=span - ratio)
        counts = (position + own.length) // ratio
        local = own._replace(
            position=position, key_row=own.key_row + span - 1, entry_row=counts.cumsum(0) - counts
        )
        room = entry_bound(self._max_rows, ratio)
        entries = compress_forward(
            options, kv=kv, score=score, table=table_of(local), rows=room + 1
        )
        places = torch.arange(room, device=kv.device)
        entries = gather(entries[places + (position // ratio).sum()], self._mesh)

        # Move the spare rows of every rank to the end.
        whole = self._sequences(ratio)
        before_cut = (self._cuts[..., None] - whole.query_row).clamp(min=0).minimum(whole.length)
        is_spare = places >= (before_cut // ratio).sum(1).diff()[..., None]
        order = is_spare.flatten().int().argsort(stable=True)
        return entries[order.narrow(0, 0, entry_bound(self._whole.rows, ratio))]


def slice_of(x: Tensor, offsets: object, mesh: DeviceMesh, ratio: int | None) -> Slice:
    """The batch of a context-parallel layer, which is given a `Slice` or the whole offsets."""
    if isinstance(offsets, Slice):
        return offsets
    if not isinstance(offsets, Tensor) or x.is_nested:
        fail(
            TypeError,
            "under context parallelism x must be packed, and offsets the whole batch's tensor or "
            f"a Slice, got {type(offsets).__name__}",
        )
    return Slice(offsets, x.shape[0], mesh, ratios=[ratio or DEFAULT_RATIO])
