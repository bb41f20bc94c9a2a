"""Reads a transformers mask function, to find the parts that the kernels serve without a mod."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import masking_utils

from c128_inductor._compat import closure_of

MaskFunction = Callable[[Any, Any, Any, Any], Any]  # of a row, a head, a query and a key


def _code_made_by(name: str, *arguments: Any) -> Any:
    """The code that all of a factory's functions share, or None if transformers lacks it."""
    factory = getattr(masking_utils, name, None)
    return None if factory is None else factory(*arguments).__code__


_AND = _code_made_by("and_masks")
_WINDOW = _code_made_by("sliding_window_overlay", 0)
_TWO_SIDED_WINDOW = _code_made_by("sliding_window_bidirectional_overlay", 0)
_CHUNKS = _code_made_by("chunked_overlay", 0, None)
_PACKED = _code_made_by("packed_sequence_mask_function", None)
_REMAPPED = _code_made_by("remap_positions_for_packed_sequence", None, None)


class Pattern:
    """The conditions that a mask function joins with `and`.

    Attributes:
        left, right: how many keys before and after its own a query may see, or -1 for all.
        documents: `[B, T]`, a number for each token, if a token sees only those with its number.
        chunks: if a token sees only its own chunk, their size and where each row's first begins.
        is_complete: whether the function has no other condition.
    """

    def __init__(self, function: MaskFunction) -> None:
        self.left, self.right, self.is_complete = -1, -1, True
        self.documents: Tensor | None = None
        self.chunks: tuple[int, Tensor] | None = None
        self._read(function)

    def _read(self, function: MaskFunction) -> None:
        code = getattr(function, "__code__", "")
        if function is masking_utils.causal_mask_function:
            self.right = 0
        elif code is _AND:
            for part in closure_of(function)[0]:
                self._read(part)
        elif code is _WINDOW and closure_of(function)[0] >= 1:
            self.left = _least(self.left, closure_of(function)[0] - 1)
        elif code is _TWO_SIDED_WINDOW and (reach := closure_of(function)[0]) >= 0:
            self.left, self.right = _least(self.left, reach), _least(self.right, reach)
        elif code is _CHUNKS and self.chunks is None:
            size, left_padding = closure_of(function)
            self.chunks = size, left_padding
        elif code is _PACKED and self.documents is None:
            self.documents = closure_of(function)[0]
        elif code is _REMAPPED:  # to positions, whose distances in a document are the columns'
            self._read(closure_of(function)[0])
            self.is_complete = self.is_complete and self.chunks is None
        elif function is not masking_utils.bidirectional_mask_function:
            self.is_complete = False


def _least(limit: int, other: int) -> int:
    return other if limit < 0 else min(limit, other)
