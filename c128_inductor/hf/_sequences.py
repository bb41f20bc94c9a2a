"""Finds the sequences among the `[B, T]` tokens of a call, however transformers marks them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.batch import Batch, NamedBatch
from c128_inductor._checks import check_offsets, check_shape
from c128_inductor._compat import as_text, expect_true, fail

_NO_GAPS = (
    "attention_mask must have no gap inside a sequence: to generate, pad on the left of all of a "
    "row's turns together, and pass a mask if a prompt holds the pad token"
)


class TokenLayout:
    """Reads where a call's sequences lie from its arguments. A cache holds `past` more columns."""

    def __init__(self, arguments: dict[str, Any], past: int = 0) -> None:
        given = self.main_input(arguments)
        self.rows, self.columns, self.device = given.shape[0], given.shape[1], given.device
        self.mask = arguments.get("attention_mask")
        self.bounds: Any = arguments.get("cu_seq_lens_q")
        self.positions, self.numbers = arguments.get("position_ids"), arguments.get("seq_idx")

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
            check_shape("attention_mask", self.mask, [self.rows, past + self.columns])
            runs = _run_starts(self.mask != 0).sum(1)
            torch.ops.c128.require(
                self.mask >= 0, "attention_mask must not be negative or additive"
            )
            torch.ops.c128.require(runs <= 1, _NO_GAPS)

    @staticmethod
    def main_input(arguments: dict[str, Any]) -> Any:
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        if (ids is None) == (embeddings is None):
            fail(ValueError, "exactly one of input_ids and inputs_embeds must be given")
        return embeddings if ids is None else ids

    def batch(self, ratios: Sequence[int]) -> Batch:
        """The packed batch. Unless the count of sequences is known, it is read from the device."""
        total = self.rows * self.columns
        if self.mask is None and self.bounds is not None:
            return NamedBatch("cu_seq_lens_q", self._checked_bounds(), total, ratios)
        is_token, starts = self.is_token().flatten(), self.starts().flatten().cumsum(0)
        if self.positions is None and self.numbers is None and self.mask is None:
            count = self.rows
        else:
            count = torch.ops.c128.read_size(starts[-1])
        offsets = torch.searchsorted(starts, torch.arange(count + 1, device=self.device) + 1)
        lengths = F.pad(is_token.cumsum(0), (1, 0))[offsets].diff()
        return Batch(offsets, total, ratios=ratios, lengths=lengths)

    def is_token(self) -> Tensor:
        """`[B, T]`: true for a token, and false for padding."""
        if self.mask is None:
            return torch.ones(self.rows, self.columns, dtype=torch.bool, device=self.device)
        return self.mask.narrow(1, self.mask.shape[1] - self.columns, self.columns) != 0

    def starts(self) -> Tensor:
        """`[B, T]`: true for a token that begins a sequence, and for each row's first token."""
        is_token = self.is_token()
        starts = _run_starts(is_token)
        if self.positions is not None:
            starts = starts | (_increments(self.positions) != 1)
        for numbers in self.mask, self.numbers:  # some collators number the documents in the mask
            if numbers is not None:
                starts = starts | (_increments(numbers).narrow(1, -self.columns, self.columns) != 0)
        if self.bounds is not None:
            bounds = self._checked_bounds().long()
            torch.ops.c128.require(
                (bounds[0] == 0) & (bounds.diff() >= 0).all() & (bounds[-1] <= self.columns),
                "cu_seq_lens_q must start at 0, not decrease, and end within the batch's rows",
            )
            marks = F.pad(starts.flatten(), (0, 1)).index_fill(0, bounds.clamp(0, self.columns), 1)
            starts = marks[:-1].view(self.rows, self.columns)
        return starts & is_token

    def _checked_bounds(self) -> Tensor:
        check_offsets("cu_seq_lens_q", self.bounds)
        if not expect_true(self.rows == 1):
            fail(ValueError, f"cu_seq_lens_q needs a batch of one row, got {as_text(self.rows)}")
        return self.bounds.to(self.device)


def _run_starts(flags: Tensor) -> Tensor:
    return _increments(flags) > 0


def _increments(x: Tensor) -> Tensor:
    """Each column less the one before it. The first column is compared with 0."""
    return F.pad(x.long(), (1, 0)).diff()
