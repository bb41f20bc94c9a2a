"""The tuples that describe a call to the kernels.

Triton takes them as arguments. It specialises a kernel on the fields that are None and on those in
capitals, which are constants, so an option that is off costs nothing.

A tuple that holds both tuples and plain values must have a constant or a None after the tuples.
Otherwise Triton 3.6 loses the inner tuples' constants at a loop.
"""

import math
from typing import Any, NamedTuple, Self

import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.attention.shared.flash.logits import Logits
from c128_inductor.kernels.attention.shared.options import LogitOptions
from c128_inductor.kernels.common.layout import dense, dense_floats, regular_rows
from c128_inductor.kernels.runtime.triton_host import padded

_NO_WINDOW = 2**31 - 1


class Heads(NamedTuple):
    """A tensor `[rows, heads, D]` whose channels are dense.

    The *tail* is the last channels of a query or a key, which count in the logit and are no part of
    the value. It is a block of its own, so 512 + 64 channels are not padded to 1024.
    """

    data: Tensor
    row_stride: int
    head_stride: int
    ALIGNMENT: tl.constexpr  # divides both strides; Triton detects only multiples of 16
    CHANNELS: tl.constexpr  # before the tail
    WIDTH: tl.constexpr  # the channels, padded to a power of two
    TAIL: tl.constexpr
    TAIL_WIDTH: tl.constexpr

    @classmethod
    def of(cls, x: Tensor, tail: int = 0) -> Self:
        """`[rows, D]` is one head."""
        x = regular_rows(x)
        strides = x.stride(0), x.stride(1) if x.dim() == 3 and x.shape[1] > 1 else 0
        channels = x.shape[-1] - tail
        sizes = math.gcd(*strides, 8), channels, padded(channels), tail, padded(tail)
        return cls(x, *strides, *map(tl.constexpr, sizes))


class Queries(NamedTuple):
    """Everything about the queries except q itself. A *group* is heads that read the same keys."""

    table: Tensor
    sink: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    logits: Logits
    norm_eps: float | None
    GROUPS: tl.constexpr
    GROUP_HEADS: tl.constexpr
    CHANNELS: tl.constexpr  # before any tail, which goes with neither the norm nor RoPE
    WIDTH: tl.constexpr  # the channels, padded to a power of two
    PAIRS: tl.constexpr  # of rotary channels

    @classmethod
    def of(
        cls,
        q: Tensor,
        table: Tensor,
        sink: Tensor | None,
        options: LogitOptions,
        *,
        groups: int = 1,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        norm_eps: float | None = None,
        tail: int = 0,
    ) -> Self:
        heads, channels = q.shape[1], q.shape[2] - tail
        pairs = 0 if cos is None else cos.shape[1]
        rope = (dense_floats(cos), dense_floats(sin)) if pairs else (None, None)
        sizes = groups, heads // groups, channels, padded(channels), pairs
        return cls(
            table,
            dense_floats(sink),
            *rope,
            Logits.of(options),
            norm_eps,
            *map(tl.constexpr, sizes),
        )


class Rows(NamedTuple):
    """Keys and values that lie in consecutive rows. Without `v`, each key is its own value."""

    k: Heads
    v: Heads | None = None


class Keys(NamedTuple):
    """A set of keys, and which of them each query sees.

    A sequence's keys are numbered as its tokens are, or its groups of RATIO tokens, and end at
    `(position + length) // RATIO` of `table`. With CAUSAL the query at position t sees the last
    `window` of the keys before `(t + 1) // RATIO`, and otherwise all. `indices` narrows that.
    """

    storage: Any  # Rows, or what the op's own reader takes
    table: Tensor
    COLUMN: tl.constexpr  # of the table, with the row of entry 0 or of the key at `position`
    reach: int  # how many keys before `position` there may be
    window: int
    RATIO: tl.constexpr
    CAUSAL: tl.constexpr
    indices: Tensor | None
    LISTED: tl.constexpr  # the columns of `indices`

    @classmethod
    def of(
        cls,
        storage: Any,
        table: Tensor,
        column: tl.constexpr,
        *,
        reach: int = 0,
        window: int | None = None,
        ratio: int = 1,
        causal: bool = True,
        indices: Tensor | None = None,
    ) -> Self:
        rule = reach, window or _NO_WINDOW, tl.constexpr(ratio), tl.constexpr(causal)
        if indices is None:
            return cls(storage, table, column, *rule, None, tl.constexpr(0))
        return cls(storage, table, column, *rule, dense(indices), tl.constexpr(indices.shape[1]))
