"""The adapter between the three forms of a batch and the packed tensors that the ops take.

A form is made from a call's first tensor. `pack` checks an argument's shape and returns its rows,
and `unpack` gives a result the form of that first tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from c128_inductor._batch.batch import DEFAULT_RATIO, Batch, NamedBatch
from c128_inductor._checks import Dim, check_shape, check_sizes
from c128_inductor._compat import (
    as_text,
    assume,
    expect_true,
    fail,
    is_dynamic,
    is_traced,
    known_lengths,
    nested_like,
    ragged_dim,
    share_ragged_dim,
)
from c128_inductor.kernels.common.table import entry_bound


class Packed:
    """`[N, ...]`, with a batch that says where its sequences lie."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def pack(self, name: str, x: Tensor, *dims: Dim) -> Tensor:
        check_shape(name, x, [self.batch.rows, *dims], " in this packed batch")
        return x

    def unpack(self, x: Tensor) -> Tensor:
        return x if self.batch._has_gradients else x.detach()

    def entry_rows(self, ratio: int) -> int:
        return entry_bound(self.batch.rows, ratio)

    def pack_entries(self, name: str, entries: Tensor, ratio: int, channels: int) -> Tensor:
        check_shape(name, entries, ["E", channels], " in this packed batch")
        return entries

    def unpack_entries(self, entries: Tensor, ratio: int) -> Tensor:
        return entries


class Dense:
    """`[B, T, ...]`."""

    def __init__(self, x: Tensor, ratio: int) -> None:
        self.sequences, self.length = x.shape[:2]
        offsets = torch.arange(self.sequences + 1, device=x.device) * self.length
        self.batch = Batch(offsets, self.sequences * self.length, ratios=[ratio])

    def pack(self, name: str, x: Tensor, *dims: Dim) -> Tensor:
        check_shape(name, x, [self.sequences, self.length, *dims], " in this dense batch")
        return x.flatten(0, 1)

    def unpack(self, x: Tensor) -> Tensor:
        return x.view(self.sequences, self.length, *x.shape[1:])

    def entry_rows(self, ratio: int) -> int:
        return self.sequences * (self.length // ratio)

    def pack_entries(self, name: str, entries: Tensor, ratio: int, channels: int) -> Tensor:
        check_shape(name, entries, [self.sequences, "E", channels], " in this dense batch")
        count = self.length // ratio
        if not expect_true(entries.shape[1] >= count):
            fail(
                ValueError,
                f"{name} must have {as_text(count)} rows a sequence at ratio {as_text(ratio)}, "
                f"got {as_text(entries.shape[1])}",
            )
        return entries[:, :count].flatten(0, 1)

    def unpack_entries(self, entries: Tensor, ratio: int) -> Tensor:
        return entries.view(self.sequences, self.length // ratio, entries.shape[1])


class Jagged:
    """A NestedTensor `[B, j, ...]`, whose holes are padding."""

    def __init__(self, name: str, x: Any, ratios: Sequence[int] = ()) -> None:
        _check_jagged(name, x)
        self.name, self.like = name, x
        self.batch = Batch(x.offsets(), x.values().shape[0], ratios=ratios, lengths=x.lengths())

    def pack(self, name: str, x: Any, *dims: Dim) -> Tensor:
        values = self._values(name, x, dims)
        if not expect_true(values.shape[0] == self.batch.rows):
            fail(
                ValueError,
                f"{name} must hold {as_text(self.batch.rows)} rows as {self.name} does, "
                f"got {as_text(values.shape[0])}",
            )
        if x is not self.like:
            message = f"{name} must have the offsets and lengths of {self.name}"
            _require_layout(x, self.like.offsets(), _lengths(self.like), message)
        return values

    def unpack(self, x: Tensor) -> Tensor:
        like = self.like
        return nested_like(like, x, like.offsets(), like.lengths(), known_lengths(like))

    def entry_rows(self, ratio: int) -> int:
        return entry_bound(self.batch.rows, ratio)

    def pack_entries(self, name: str, entries: Any, ratio: int, channels: int) -> Tensor:
        values = self._values(name, entries, [channels])
        offsets = self.batch._entry_offsets(ratio)
        message = f"{name} must have the lengths of {self.name} over the ratio, and no holes"
        _require_layout(entries, offsets, offsets.diff(), message)
        return values

    def unpack_entries(self, entries: Tensor, ratio: int) -> Tensor:
        """Spare rows would break `unbind` and `mean`, so this reads the count from the device."""
        offsets = self.batch._entry_offsets(ratio)
        count = torch.ops.c128.read_size(offsets[-1])
        assume(count <= entries.shape[0])
        if not is_traced(offsets):
            share_ragged_dim(offsets, self.like, ratio)
        known = [_length_over(length, ratio) for length in known_lengths(self.like)]
        return nested_like(self.like, entries.narrow(0, 0, count), offsets, None, known)

    def _values(self, name: str, x: Any, dims: Sequence[Dim]) -> Tensor:
        if not x.is_nested:
            fail(TypeError, f"{name} must be a NestedTensor as {self.name} is, got a plain tensor")
        _check_jagged(name, x)
        shape = [x.shape[0], "j", *x.shape[2:]]
        check_sizes(name, shape, [self.like.shape[0], "j", *dims], " in this jagged batch")
        return x.values()


Form = Packed | Dense | Jagged


def form_of(
    name: str,
    x: Tensor,
    dims: Sequence[Dim],
    offsets: Tensor | Batch | None,
    ratio: int | None,
    offsets_name: str = "offsets",
) -> Form:
    """The form of a batch in which each token of `x` has shape `dims`, planned for `ratio`."""
    ratio = DEFAULT_RATIO if ratio is None else ratio
    if x.is_nested:
        if offsets is not None:
            fail(
                ValueError,
                f"{offsets_name} must be None: {name} is a NestedTensor, which has its own",
            )
        return Jagged(name, x, [ratio])
    if offsets is None:
        check_shape(name, x, ["B", "T", *dims], " (a packed batch needs offsets)")
        return Dense(x, ratio)
    check_shape(name, x, ["N", *dims], f" beside {offsets_name}")
    if not isinstance(offsets, Batch):
        offsets = NamedBatch(offsets_name, offsets, x.shape[0], [ratio])
    if (device := offsets.offsets.device) != x.device:
        fail(ValueError, f"{offsets_name} must be on {x.device} with {name}, got {device}")
    return Packed(offsets)


def _check_jagged(name: str, x: Tensor) -> None:
    if x.layout != torch.jagged:
        fail(TypeError, f"{name} is a strided NestedTensor: build it with layout=torch.jagged")
    if ragged_dim(x) != 1:
        dim = as_text(ragged_dim(x))
        fail(
            ValueError,
            f"{name} must be ragged in dimension 1, got dimension {dim}: "
            f"pass {name}.transpose(1, {dim})",
        )


def _lengths(x: Any) -> Tensor:
    return x.offsets().diff() if x.lengths() is None else x.lengths()


def _length_over(known: Tensor | None, ratio: int) -> Tensor | None:
    """One of `known_lengths`, divided by the ratio."""
    if known is None:
        return None
    length = known.shape[0] // ratio
    if is_dynamic(length):
        # Tracing would compile again for a length of 0. Passing it through a CPU tensor hides it.
        length = torch.ops.c128.read_size(torch.full((), length, dtype=torch.int64, device="cpu"))
    return known.new_empty(length, 0)


def _require_layout(x: Any, offsets: Tensor, lengths: Tensor, message: str) -> None:
    torch.ops.c128.require((x.offsets()[:-1] == offsets[:-1]) & (_lengths(x) == lengths), message)
