"""The launches of a forward and of a backward. No grid depends on a value on the device."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor.kernels.attention.shared.flash.forward import attend, merge
from c128_inductor.kernels.attention.shared.flash.grad_keys import (
    add_splits,
    grad_keys,
    scatter_listed,
)
from c128_inductor.kernels.attention.shared.flash.grad_queries import Stored, grad_queries, prepare
from c128_inductor.kernels.attention.shared.flash.inputs import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.keys import read_rows
from c128_inductor.kernels.attention.shared.flash.queries import places_of
from c128_inductor.kernels.attention.shared.flash.tiles import tiles_for
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.triton_table import ENTRY_ROW, KEY_ROW, tile_count
from c128_inductor.kernels.runtime.triton_host import Tile, launch, padded

MOST_SPLITS = 32


class Attention:
    """One softmax of `q` over one or two sets of keys. Only the second may be listed."""

    def __init__(
        self, q: Tensor, queries: Queries, keys: Keys, more_keys: Keys | None = None
    ) -> None:
        self.q, self.queries, self.device = Heads.of(q), queries, q.device
        self.sequences, self.tokens = len(queries.table), len(q)
        self.key_sets = [keys] if more_keys is None else [keys, more_keys]
        self.listed = self.key_sets[-1].LISTED.value
        # Triton 3.6 cannot compare a tuple that holds a None with None, so it is told which it is.
        self.inputs = queries, self.q, keys, more_keys, more_keys is not None

    @classmethod
    def compressed(
        cls, q: Tensor, tokens: Any, entries: Any | None, table: Tensor, options: Options
    ) -> Self:
        """Over a window of tokens and the entries, each given as its storage."""
        cos, sin, eps = options.cos, options.sin, options.q_norm_eps
        queries = Queries.of(q, table, options.sink, options.scale, cos=cos, sin=sin, norm_eps=eps)
        window = Keys.of(tokens, table, KEY_ROW, reach=options.window - 1, window=options.window)
        if entries is None:
            return cls(q, queries, window)
        pooled = Keys.of(entries, table, ENTRY_ROW, ratio=options.ratio, indices=options.indices)
        return cls(q, queries, window, pooled)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        self._attend(out, lse, read_rows, self._tiles("attend", self.listed > 0), None)

    def forward_in_splits(
        self, out: Tensor, lse: Tensor, splits: int, read: Any, tiles: str = "attend"
    ) -> None:
        """`read` is a Triton function that does the work of `read_rows`."""
        tokens, heads, channels = out.shape
        parts = lse.new_empty(splits * tokens, heads, channels)
        part_lse = lse.new_empty(splits * tokens, heads)
        self._attend(parts, part_lse, read, self._tiles(tiles, by_token=True), splits)
        tile = {"WIDTH": padded(channels), "MOST_SPLITS": MOST_SPLITS, "STEP": 4, "num_warps": 4}
        arguments = parts, part_lse, out, lse, splits, channels
        launch(merge, [lse.numel()], [tile], self.device, *arguments)

    def backward(
        self,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
        grad_q: Tensor,
        grad_sink: Tensor | None,
        grads_of_keys: Sequence[Sequence[Tensor]],
    ) -> None:
        """For each set of keys, `grads_of_keys` has that of the keys and of any separate values."""
        stored = self._prepare(Heads.of(grad_out), grad_lse, out, lse, grad_q, grad_sink)
        for keys, grads in zip(self.key_sets, grads_of_keys, strict=True):
            if keys.indices is not None and not torch.are_deterministic_algorithms_enabled():
                self._scatter(keys, stored, *grads)
            elif keys.RATIO.value > 1:
                self._gather_in_splits(keys, stored, *grads)
            else:
                self._gather(keys, stored, [grad.zero_() for grad in grads], 1)

        def grid(tile: Tile) -> list[int]:
            return [self._programs(tile, self.listed)]

        tiles = self._tiles("grad_queries", self.listed > 0)
        arguments = *self.inputs, stored, Heads.of(grad_q), self.sequences, self.tokens, self.listed
        launch(grad_queries, grid, tiles, self.device, *arguments)

    def _attend(
        self, out: Tensor, lse: Tensor, read: Any, tiles: Sequence[Tile], splits: int | None
    ) -> None:
        def grid(tile: Tile) -> list[int]:
            return [self._programs(tile, self.listed), splits or 1]

        arguments = *self.inputs, Heads.of(out), lse, self.sequences, self.tokens
        launch(attend, grid, tiles, self.device, *arguments, read, splits is not None, self.listed)

    def _prepare(
        self,
        grad_out: Heads,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
        grad_q: Tensor,
        grad_sink: Tensor | None,
    ) -> Stored:
        """The prepared queries wait in `grad_q`, which is written last."""
        rotates, norms = self.queries.cos is not None, self.queries.norm_eps is not None
        stored = Stored(
            Heads.of(grad_q) if rotates or norms else self.q,
            Heads.of(out.new_empty(out.shape)) if rotates else grad_out,
            dense(lse),
            lse.new_empty(lse.shape),
        )
        sink_terms = None if grad_sink is None else lse.new_empty(lse.shape)
        given = Heads.of(out), grad_out, None if grad_lse is None else dense(grad_lse)
        arguments = self.queries, self.q, *given, stored, sink_terms, self.sequences, self.tokens
        tile = {"ROWS": min(4096 // self.queries.WIDTH.value, 64) or 1, "num_warps": 4}
        launch(prepare, [self._programs(tile)], [tile], self.device, *arguments)
        if grad_sink is not None and sink_terms is not None:
            grad_sink.copy_(sink_terms.sum(0))
        return stored

    def _gather(self, keys: Keys, stored: Stored, sums: Sequence[Tensor], splits: int) -> None:
        rows = len(sums[0]) // splits

        def grid(tile: Tile) -> list[int]:
            return [-(-rows // tile["KEYS"]) * self.queries.GROUPS.value, splits]

        tiles = self._tiles("grad_keys", keys.indices is not None)
        arguments = self.queries, keys, stored, Rows(*map(Heads.of, sums)), self.sequences, rows
        launch(grad_keys, grid, tiles, self.device, *arguments)

    def _gather_in_splits(self, keys: Keys, stored: Stored, grad: Tensor) -> None:
        """Entries are few, and each is seen by many queries. With as many splits as the ratio they
        fill the card as the tokens' keys do, and take as many rows."""
        splits = min(keys.RATIO.value, 128)
        parts = grad.new_zeros(splits * len(grad), grad.shape[1], dtype=torch.float32)
        self._gather(keys, stored, [parts], splits)
        tile, size = {"BLOCK": 512, "num_warps": 4}, grad.numel()
        grid = [-(-size // tile["BLOCK"])]
        launch(add_splits, grid, [tile], self.device, parts, grad, size, splits)

    def _scatter(self, keys: Keys, stored: Stored, grad: Tensor) -> None:
        def grid(tile: Tile) -> list[int]:
            return [self.tokens * -(-self.listed // tile["KEYS"])]

        total = grad.new_zeros(grad.shape, dtype=torch.float32)
        arguments = self.queries, keys, stored, Heads.of(total), self.sequences
        launch(scatter_listed, grid, self._tiles("grad_keys", True), self.device, *arguments)
        grad.copy_(total)

    def _programs(self, tile: Tile, listed: int = 0) -> int:
        """One for each tile of queries."""
        rows = tile["ROWS"]
        places = places_of(self.queries.GROUP_HEADS.value, rows, listed)
        return tile_count(self.tokens, self.sequences, rows, places) * self.queries.GROUPS.value

    def _tiles(self, kernel: str, by_token: bool) -> list[Tile]:
        """`by_token`: a tile of queries will seldom or never hold more than one token."""
        tiles, heads = tiles_for(kernel, self.q.data), padded(self.queries.GROUP_HEADS.value)
        return [{**x, "ROWS": min(x["ROWS"], heads)} for x in tiles] if by_token else tiles
