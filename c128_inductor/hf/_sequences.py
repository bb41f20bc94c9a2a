"""Finds the sequences among the `[B, T]` tokens of a call, however transformers marks them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.batch import Batch, NamedBatch
from c128_inductor._checks import check_offsets, check_shape
from c128_inductor._compat import anywhere, as_text, expect_true, fail, is_eager, is_traced
from c128_inductor.kernels.common.table import require

CACHE_NAMES = ("cache", "past_key_values")  # newer transformers take both names


def cache_of(arguments: dict[str, Any]) -> Any:
    given = [arguments.get(name) for name in CACHE_NAMES]
    return given[1] if given[0] is None else given[0]


class TokenLayout:
    """Reads where a call's sequences lie from its arguments. A cache holds `past` more columns.

    Padding may lie anywhere. A sequence is its tokens, as if the padding among them were not there.
    """

    def __init__(self, arguments: dict[str, Any], past: int = 0) -> None:
        given = self.main_input(arguments)
        self.rows, self.columns, self.device = given.shape[0], given.shape[1], given.device
        self.mask = arguments.get("attention_mask")
        self.bounds: Any = arguments.get("cu_seq_lens_q")
        self.positions: Any = arguments.get("position_ids")
        self.numbers = arguments.get("seq_idx")

        for name, marks in ("position_ids", self.positions), ("seq_idx", self.numbers):
            if marks is not None and not expect_true(marks.shape[-1] >= self.columns):
                got = as_text(marks.shape[-1])
                fail(ValueError, f"{name} must have {as_text(self.columns)} columns, got {got}")
        if self.mask is not None:
            if not isinstance(self.mask, Tensor) or self.mask.dim() != 2:
                fail(
                    ValueError,
                    "a patched model takes no custom 4-D attention_mask: pass one of [B, T] for "
                    "padding, and position_ids that restart for packed documents",
                )
            has_cache = cache_of(arguments) is not None
            if has_cache and self.mask.shape[1] > past + self.columns:  # it spans later calls too
                self.mask = self.mask[:, : past + self.columns]
            check_shape("attention_mask", self.mask, [self.rows, past + self.columns])
            check = require if is_eager() else torch.ops.c128.require
            check(self.mask >= 0, "attention_mask must not be negative or additive")

    @staticmethod
    def main_input(arguments: dict[str, Any]) -> Any:
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        if (ids is None) == (embeddings is None):
            fail(ValueError, "exactly one of input_ids and inputs_embeds must be given")
        return embeddings if ids is None else ids

    def batch(self, ratios: Sequence[int]) -> tuple[Batch, Tensor | None]:
        """The packed batch, and the order in which it takes the flattened tokens if that changes.

        Unless the count of sequences is known, it is read from the device.
        """
        total, order = self.rows * self.columns, None
        if self.mask is None and self.bounds is not None:
            return NamedBatch("cu_seq_lens_q", self._checked_bounds(), total, ratios), None
        is_token, starts = self.is_token().flatten(), self.starts().flatten()
        if self.mask is not None and (is_traced(self.mask) or anywhere(self._follows_a_gap())):
            order = (~is_token).byte().argsort(stable=True)  # all the padding goes last
            is_token, starts = is_token[order], starts[order]
        starts = starts.cumsum(0)
        if self.positions is None and self.numbers is None and self.mask is None:
            count = self.rows
        else:
            count = torch.ops.c128.read_size(starts[-1])
        offsets = torch.searchsorted(starts, torch.arange(count + 1, device=self.device) + 1)
        lengths = F.pad(is_token.cumsum(0), (1, 0))[offsets].diff()
        return Batch(offsets, total, ratios=ratios, lengths=lengths), order

    def ends(self, order: Tensor | None) -> Tensor:
        """`[B]`: the packed row after each row's last token, given the order from `batch`."""
        is_token = self.is_token()
        if order is not None:
            return is_token.sum(1).cumsum(0)
        firsts = torch.arange(self.rows, device=self.device) * self.columns
        # Not `last_places`: on a GPU, Inductor cannot search the sums of a mask that is constant.
        return firsts + (torch.arange(1, self.columns + 1, device=self.device) * is_token).amax(1)

    def is_token(self) -> Tensor:
        """`[B, T]`: true for a token, and false for padding."""
        if self.mask is None:
            return torch.ones(self.rows, self.columns, dtype=torch.bool, device=self.device)
        return self.new(self.mask) != 0

    def starts(self) -> Tensor:
        """`[B, T]`: true for a token that begins a sequence, and for each row's first token."""
        previous = self._previous()
        starts = previous < 0
        if self.positions is not None:
            # Padding may or may not count as a position, so only a 0 begins a sequence after it.
            positions = self.new(self.positions)
            restarts = _increments(positions, previous) != 1
            if self.mask is not None:
                restarts = torch.where(self._follows_a_gap(), positions == 0, restarts)
            starts = starts | restarts
        # Some collators number the documents in the mask.
        for numbers in self.mask, self.numbers, self._numbers_of_bounds():
            if numbers is not None:
                starts = starts | (_increments(self.new(numbers), previous) != 0)
        return starts & self.is_token()

    def counts(self) -> Tensor:
        """`[B, T]`: how many tokens of its sequence come before each token, within this call."""
        earlier = self.is_token().cumsum(1) - 1
        return earlier - earlier.where(self.starts(), 0).cummax(1).values

    def has_documents(self) -> bool:
        """Whether some row holds more than one sequence."""
        return anywhere(self.starts().sum(1) > 1)

    def has_jump(self) -> bool:
        return anywhere(self.jumps())

    def jumps(self) -> Tensor:
        """`[B, T]`: true where `position_ids` alone begin a sequence at another position than 0."""
        if self.positions is None or self.bounds is not None or self.numbers is not None:
            return torch.zeros_like(self.is_token())
        return self.starts() & (self._previous() >= 0) & (self.new(self.positions) > 0)

    def new(self, x: Tensor) -> Tensor:
        """The columns of this call's tokens, for each row."""
        x = x.narrow(-1, x.shape[-1] - self.columns, self.columns)
        return x.to(self.device).expand(self.rows, self.columns)

    def _previous(self) -> Tensor:
        """`[B, T]`: the column of the token before, or -1."""
        column = torch.arange(self.columns, device=self.device)
        if self.mask is None:
            return (column - 1).expand(self.rows, self.columns)
        latest = column.where(self.is_token(), -1).cummax(1).values
        return latest[:, (column - 1).clamp(min=0)].where(column > 0, -1)

    def _follows_a_gap(self) -> Tensor:
        previous, column = self._previous(), torch.arange(self.columns, device=self.device)
        return self.is_token() & (previous >= 0) & (previous < column - 1)

    def _numbers_of_bounds(self) -> Tensor | None:
        """The number of each column's document, by `cu_seq_lens_q`."""
        if self.bounds is None:
            return None
        bounds = self._checked_bounds().long()
        torch.ops.c128.require(
            (bounds[0] == 0) & (bounds.diff() >= 0).all(),
            "cu_seq_lens_q must start at 0 and not decrease",
        )
        torch.ops.c128.require(
            bounds[-1] <= self.columns, "cu_seq_lens_q must end within the batch's rows"
        )
        column = torch.arange(self.columns, device=self.device)
        return torch.searchsorted(bounds, column, right=True)

    def _checked_bounds(self) -> Tensor:
        check_offsets("cu_seq_lens_q", self.bounds)
        if not expect_true(self.rows == 1):
            fail(ValueError, f"cu_seq_lens_q needs a batch of one row, got {as_text(self.rows)}")
        return self.bounds.to(self.device)


def _increments(x: Tensor, previous: Tensor) -> Tensor:
    """Each column less the one that `previous` names."""
    return x.long() - x.long().gather(1, previous.clamp(min=0))
