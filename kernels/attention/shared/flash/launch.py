"""The launches of a forward and of a backward. No grid depends on a value on the device."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from c128_inductor.kernels.attention.shared.backward import Tensors
from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Keys, Queries, Rows
from c128_inductor.kernels.attention.shared.flash.configs import configs_for
from c128_inductor.kernels.attention.shared.flash.forward import attend, merge
from c128_inductor.kernels.attention.shared.flash.grad_keys import (
    add_splits,
    grad_keys,
    scatter_listed,
)
from c128_inductor.kernels.attention.shared.flash.grad_queries import (
    PreparedTensors,
    grad_queries,
    prepare,
)
from c128_inductor.kernels.attention.shared.flash.keys import read_rows
from c128_inductor.kernels.attention.shared.flash.queries import token_rows_of
from c128_inductor.kernels.attention.shared.options import Options
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.triton_table import ENTRY_ROW, KEY_ROW, tile_count
from c128_inductor.kernels.runtime.triton_host import Config, launch, padded

MAX_SPLITS = 32


class Attention:
    """One softmax of `q` over one or two sets of keys. Only the last may be listed.

    A `tail` needs a single set, in `Rows` whose keys are their own values.
    """

    def __init__(
        self, q: Tensor, queries: Queries, keys: Keys, more_keys: Keys | None = None, tail: int = 0
    ) -> None:
        self.q, self.queries, self.device = Heads.of(q, tail), queries, q.device
        self.tail = tail
        self.sequences, self.tokens = queries.table.shape[0], q.shape[0]
        self.key_sets = [keys] if more_keys is None else [keys, more_keys]
        values = getattr(keys.storage, "v", None)
        self.width = max(x.WIDTH.value for x in (self.q, values) if x is not None)
        self.width = max(self.width, 2 * padded(tail) if tail else 0)
        self.listed = self.key_sets[-1].LISTED.value
        # Triton 3.6 cannot evaluate `more_keys is None` if the tuple holds a None, hence the flag.
        self.arguments = queries, self.q, keys, more_keys, more_keys is not None

    @classmethod
    def compressed(
        cls, q: Tensor, tokens: Any, entries: Any | None, table: Tensor, options: Options
    ) -> Self:
        """Over a window of tokens and the entries, each given as its storage."""
        cos, sin, eps = options.cos, options.sin, options.q_norm_eps
        queries = Queries.of(q, table, options.sink, options, cos=cos, sin=sin, norm_eps=eps)
        window = Keys.of(tokens, table, KEY_ROW, reach=options.window - 1, window=options.window)
        if entries is None:
            return cls(q, queries, window)
        pooled = Keys.of(entries, table, ENTRY_ROW, ratio=options.ratio, indices=options.indices)
        return cls(q, queries, window, pooled)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        self._attend(out, lse, read_rows, self._configs("attend", self.listed > 0), None)

    def forward_in_splits(
        self, out: Tensor, lse: Tensor, splits: int, read: Any, kind: str = "attend"
    ) -> None:
        """`read` is a Triton function like `read_rows`, and `kind` names a list in `configs.py`."""
        tokens, heads, channels = out.shape
        parts = lse.new_empty(splits * tokens, heads, channels)
        part_lse = lse.new_empty(splits * tokens, heads)
        self._attend(parts, part_lse, read, self._configs(kind, by_token=True), splits)
        config = {"WIDTH": padded(channels), "MAX_SPLITS": MAX_SPLITS, "STEP": 4, "num_warps": 4}
        arguments = parts, part_lse, out, lse, splits, channels
        launch(merge, [lse.numel()], [config], self.device, *arguments)

    def backward(self, tensors: Tensors, grads_of_keys: Sequence[Sequence[Tensor]]) -> None:
        """`grads_of_keys` holds, for each set of keys, their gradient and that of any values."""
        stored = self._prepare(tensors)
        for keys, grads in zip(self.key_sets, grads_of_keys, strict=True):
            if keys.indices is not None and not torch.are_deterministic_algorithms_enabled():
                self._scatter(keys, stored, *grads)
            elif keys.RATIO.value > 1:
                self._gather_in_splits(keys, stored, *grads)
            else:
                self._gather(keys, stored, [grad.zero_() for grad in grads], 1)

        def grid(config: Config) -> list[int]:
            return [self._programs(config, self.listed)]

        configs = self._configs("grad_queries", self.listed > 0)
        arguments = (
            *self.arguments,
            stored,
            Heads.of(tensors.grad_q, self.tail),
            self.sequences,
            self.tokens,
            self.listed,
        )
        launch(grad_queries, grid, configs, self.device, *arguments)

    def _attend(
        self, out: Tensor, lse: Tensor, read: Any, configs: Sequence[Config], splits: int | None
    ) -> None:
        def grid(config: Config) -> list[int]:
            return [self._programs(config, self.listed), splits or 1]

        arguments = *self.arguments, Heads.of(out), lse, self.sequences, self.tokens
        launch(
            attend, grid, configs, self.device, *arguments, read, splits is not None, self.listed
        )

    def _prepare(self, tensors: Tensors) -> PreparedTensors:
        """The normed and rotated queries are kept in `grad_q`, which is overwritten last."""
        out, lse, grad_lse = tensors.out, tensors.lse, tensors.grad_lse
        grad_out = Heads.of(tensors.grad_out)
        rotates, norms = self.queries.cos is not None, self.queries.norm_eps is not None
        stored = PreparedTensors(
            Heads.of(tensors.grad_q) if rotates or norms else self.q,
            Heads.of(out.new_empty(out.shape)) if rotates else grad_out,
            dense(lse),
            lse.new_empty(lse.shape),
        )
        sink_terms = tensors.new_sink_terms()
        given = Heads.of(out), grad_out, None if grad_lse is None else dense(grad_lse)
        arguments = self.queries, self.q, *given, stored, sink_terms, self.sequences, self.tokens
        most_rows = 16 if out.dtype == torch.float32 else 64  # see `_row_dots`
        config = {"ROWS": min(4096 // self.width, most_rows) or 1, "num_warps": 4}
        launch(prepare, [self._programs(config)], [config], self.device, *arguments)
        tensors.sum_sink_terms(sink_terms)
        return stored

    def _gather(
        self, keys: Keys, stored: PreparedTensors, sums: Sequence[Tensor], splits: int
    ) -> None:
        rows = len(sums[0]) // splits

        def grid(config: Config) -> list[int]:
            return [-(-rows // config["KEYS"]) * self.queries.GROUPS.value, splits]

        configs = self._configs("grad_keys", keys.indices is not None)
        results = Rows(*[Heads.of(x, self.tail) for x in sums])
        arguments = self.queries, keys, stored, results, self.sequences, rows
        launch(grad_keys, grid, configs, self.device, *arguments)

    def _gather_in_splits(self, keys: Keys, stored: PreparedTensors, grad: Tensor) -> None:
        """Entries are few, and many queries see each. Splitting the queries `ratio` ways gives as
        many programs, and as many rows of partial sums, as the tokens' keys have."""
        splits = min(keys.RATIO.value, 128)
        parts = grad.new_zeros(splits * len(grad), grad.shape[1], dtype=torch.float32)
        self._gather(keys, stored, [parts], splits)
        config, size = {"BLOCK": 512, "num_warps": 4}, grad.numel()
        grid = [-(-size // config["BLOCK"])]
        launch(add_splits, grid, [config], self.device, parts, grad, size, splits)

    def _scatter(self, keys: Keys, stored: PreparedTensors, grad: Tensor) -> None:
        def grid(config: Config) -> list[int]:
            return [self.tokens * -(-self.listed // config["KEYS"])]

        total = grad.new_zeros(grad.shape, dtype=torch.float32)
        arguments = self.queries, keys, stored, Heads.of(total, self.tail), self.sequences
        launch(scatter_listed, grid, self._configs("grad_keys", True), self.device, *arguments)
        grad.copy_(total)

    def _programs(self, config: Config, listed: int = 0) -> int:
        """The grid's size, with a program for each tile of queries."""
        rows = config["ROWS"]
        token_rows = token_rows_of(self.queries.GROUP_HEADS.value, rows, listed)
        return tile_count(self.tokens, self.sequences, rows, token_rows) * self.queries.GROUPS.value

    def _configs(self, kind: str, by_token: bool) -> list[Config]:
        """With `by_token`, a tile seldom holds two tokens, so its rows are capped at the heads."""
        configs = configs_for(kind, self.q.data, self.width)
        heads = padded(self.queries.GROUP_HEADS.value)
        return [{**x, "ROWS": min(x["ROWS"], heads)} for x in configs] if by_token else configs
