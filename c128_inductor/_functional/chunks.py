"""The planners for kernels that work on a packed batch in chunks."""

import torch
from torch import Tensor

from c128_inductor._checks import MAX_ROWS, check_int32, check_offsets
from c128_inductor._ops.planning import chunks


def prepare_lens(offsets: Tensor) -> Tensor:
    """`[B]`: each sequence's length, in the dtype of `offsets`."""
    _check(offsets, 1, None)
    return _plan(offsets, 1, None)[0]


def prepare_chunk_offsets(
    offsets: Tensor, chunk_size: int, *, num_tokens: int | None = None
) -> tuple[Tensor, int]:
    """`[B + 1]`: the number of each sequence's first chunk, then their count. And that count.

    A partial last chunk counts. The second result is read from the device, unless `num_tokens`
    says where `offsets` ends at the latest: then it is the bound `num_tokens // chunk_size + B`.
    """
    _check(offsets, chunk_size, num_tokens)
    chunk_offsets = _plan(offsets, chunk_size, num_tokens)[1]
    if num_tokens is not None:
        return chunk_offsets, _bound(offsets, chunk_size, num_tokens)
    return chunk_offsets, torch.ops.c128.read_size(chunk_offsets[-1])


def prepare_chunk_indices(
    offsets: Tensor, chunk_size: int, *, num_tokens: int | None = None
) -> Tensor:
    """`[chunks, 2]`: each chunk's sequence and its number within it, in the dtype of `offsets`.

    `chunks` is what `prepare_chunk_offsets` returns. The rows that a bound leaves spare are -1.
    """
    _check(offsets, chunk_size, num_tokens)
    if num_tokens is None:
        rows = prepare_chunk_offsets(offsets, chunk_size)[1]
    else:
        rows = _bound(offsets, chunk_size, num_tokens)
    return _plan(offsets, chunk_size, num_tokens, rows)[2]


def _bound(offsets: Tensor, chunk_size: int, num_tokens: int) -> int:
    """The most chunks that there can be: every whole one, and a partial one for each sequence."""
    return num_tokens // chunk_size + offsets.shape[0] - 1


def _plan(
    offsets: Tensor, chunk_size: int, num_tokens: int | None, rows: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = MAX_ROWS if num_tokens is None else num_tokens
    return chunks(offsets=offsets, chunk_size=chunk_size, tokens=tokens, rows=rows)


def _check(offsets: Tensor, chunk_size: int, num_tokens: int | None) -> None:
    check_offsets("offsets", offsets)
    check_int32("chunk_size", chunk_size, 1)
    if num_tokens is not None:
        check_int32("num_tokens", num_tokens, 0)
