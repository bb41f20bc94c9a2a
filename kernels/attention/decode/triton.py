"""Decode attention on the kernels of `flash`, which read the pages where they lie.

A step has too few tokens to fill a GPU, so each token's keys are split among several programs.
Under deterministic algorithms a token is instead computed in the tile that training gives it.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.attention.decode.inputs import Inputs
from c128_inductor.kernels.attention.shared.flash import configs
from c128_inductor.kernels.attention.shared.flash.arguments import Heads, Queries
from c128_inductor.kernels.attention.shared.flash.keys import Extent
from c128_inductor.kernels.attention.shared.flash.launch import MAX_SPLITS, Attention
from c128_inductor.kernels.attention.shared.flash.queries import row_pointers
from c128_inductor.kernels.common import pages as formats
from c128_inductor.kernels.common.layout import dense
from c128_inductor.kernels.common.table import Sequences, Tokens, table_of
from c128_inductor.kernels.runtime.device import properties_of
from c128_inductor.kernels.runtime.triton_host import padded

_PAGE_ROWS = tl.constexpr(formats.PAGE_ROWS)
_SCALED = tl.constexpr(formats.SCALED_CHANNELS)

# The split sets the order of a token's sums, so deterministic algorithms fix it for FP8 pages.
_DETERMINISTIC_SPLITS = 8


def declines(inputs: Inputs) -> str | None:
    return configs.declines(inputs.q, values=None)


def forward(inputs: Inputs, *, out: Tensor, lse: Tensor) -> None:
    is_fp8 = inputs.window_pool.dtype == torch.uint8
    if torch.are_deterministic_algorithms_enabled() and not is_fp8:
        return _in_training_tiles(inputs, out, lse)
    attention = PagedAttention.of(inputs)
    splits = 1 if len(attention.key_sets) == 1 else _splits(inputs.q)
    attention.forward_in_splits(out, lse, splits, _read, "attend_fp8" if is_fp8 else "attend")


class PagedAttention(Attention):
    @classmethod
    def of(cls, inputs: Inputs, last_keys: int | None = None) -> Self:
        tokens, entries = Pool.of(inputs.window_pool, ring=inputs.ring, last_keys=last_keys), None
        if inputs.entry_pool is not None and inputs.pages is not None:
            entries = Pool.of(inputs.entry_pool, pages=dense(inputs.pages))
        return cls.compressed(inputs.q, tokens, entries, inputs.table, inputs)

    def forward(self, out: Tensor, lse: Tensor) -> None:
        """With the tiles of the training forward, and no split."""
        self._attend(out, lse, _read, self._configs("attend", self.listed > 0), None)


def _in_training_tiles(inputs: Inputs, out: Tensor, lse: Tensor) -> None:
    """A tile's first token decides where its steps of keys begin, and so the order of its sums.

    So each token becomes the last of a sequence that starts where a training tile does. Copies of
    it stand in for the tokens before it, and their results are dropped.
    """
    q = inputs.q
    rows = max(x["ROWS"] for x in configs.configs_for("attend", q, padded(q.shape[2])))
    span = 1 if inputs.indices is not None else rows // math.gcd(rows, q.shape[1])
    tokens, own = Tokens.of(inputs.table, q.shape[0]), torch.arange(q.shape[0], device=q.device)
    position, live = tokens.position.squeeze(1), tokens.live.squeeze(1)
    earlier = position % span
    sequences = Sequences(
        query_row=own * span,
        length=(earlier + 1) * live,
        position=position - earlier,
        key_row=tokens.sequence.key_row.squeeze(1),
        entry_row=tokens.sequence.entry_row.squeeze(1),
    )
    copies = own[:, None].expand(-1, span).flatten()
    tiled = replace(inputs.for_rows(copies), q=q[copies], table=table_of(sequences))
    results = [x.new_empty(copies.shape[0], *x.shape[1:]) for x in (out, lse)]
    PagedAttention.of(tiled, last_keys=inputs.window).forward(*results)
    for target, result in zip((out, lse), results, strict=True):
        target.copy_(result[sequences.query_row + earlier])


def _splits(q: Tensor) -> int:
    """Enough splits for two programs on each multiprocessor, if a program takes 32 heads."""
    if torch.are_deterministic_algorithms_enabled():
        return _DETERMINISTIC_SPLITS
    programs = torch.sym_max(q.shape[0] * triton.cdiv(q.shape[1], 32), 1)
    wanted = triton.cdiv(2 * properties_of(q.device).multiprocessors, programs)
    return torch.sym_min(wanted, MAX_SPLITS)


class Fp8(NamedTuple):
    """Three views of an FP8 pool's memory, one for each type that it holds."""

    data: Tensor
    rotary: Tensor
    exponents: Tensor
    page_bytes: int

    @classmethod
    def of(cls, pool: Tensor) -> Self:
        has_type = properties_of(pool.device).capability >= (8, 9)
        data = pool.view(formats.FP8 if has_type else torch.int8)
        return cls(data, pool.view(torch.bfloat16), pool, pool.stride(0))


class Pool(NamedTuple):
    """A pool of keys, whose rows are found through either a ring or a list of pages."""

    memory: Any  # Heads or Fp8
    IS_FP8: tl.constexpr
    RING: tl.constexpr
    pages: Tensor | None
    last_keys: int | None  # if given, a sequence's earlier keys are zeros: the ring has lost them

    @classmethod
    def of(
        cls,
        pool: Tensor,
        *,
        ring: int = 0,
        pages: Tensor | None = None,
        last_keys: int | None = None,
    ) -> Self:
        is_fp8 = pool.dtype == torch.uint8
        memory = Fp8.of(dense(pool)) if is_fp8 else Heads.of(pool.flatten(0, 1))
        return cls(memory, tl.constexpr(is_fp8), tl.constexpr(ring), pages, last_keys)


@triton.jit
def _read(
    queries: Queries,
    pool: Pool,
    extent: Extent,
    group: tl.tensor,
    key_index: tl.tensor,
    seen: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    if pool.last_keys is not None:
        seen &= key_index >= extent.size - pool.last_keys
    if pool.pages is None:
        row = extent.base_row + (extent.number + key_index).to(tl.uint32) % pool.RING
    else:
        listed = (extent.row + key_index).to(tl.uint32)
        page = tl.load(pool.pages + listed // _PAGE_ROWS, seen, 0)
        row = page.to(tl.int64) * _PAGE_ROWS + listed % _PAGE_ROWS
    if pool.IS_FP8:
        keys = _read_fp8(queries, pool.memory, row, seen)
    else:
        pointers, mask = row_pointers(pool.memory, row, group, seen)
        keys = tl.load(pointers, mask, 0)
    return keys, keys


@triton.jit
def _read_fp8(queries: Queries, pool: Fp8, row: tl.tensor, seen: tl.tensor) -> tl.tensor:
    """Reads `[keys, chunks, 64]`. The last chunk is bf16, and each other one has a scale."""
    CHUNKS: tl.constexpr = queries.CHANNELS // _SCALED
    BLOCKS: tl.constexpr = queries.WIDTH // _SCALED
    ROW_BYTES: tl.constexpr = queries.CHANNELS + _SCALED
    row, seen = row[:, None, None], seen[:, None, None]
    page, row = row // _PAGE_ROWS * pool.page_bytes, row % _PAGE_ROWS
    chunk = tl.arange(0, BLOCKS)[None, :, None] - (BLOCKS - CHUNKS)
    channel = tl.arange(0, _SCALED)[None, None, :]
    is_scaled = seen & (chunk >= 0) & (chunk < CHUNKS - 1)

    starts = page + row * ROW_BYTES + chunk * _SCALED
    data = tl.load(pool.data + tl.multiple_of(starts, [16, 16, 16]) + channel, is_scaled, 0.0)
    scales = page + _PAGE_ROWS * ROW_BYTES + row * CHUNKS + chunk
    exponents = tl.load(pool.exponents + scales, is_scaled, 0).to(tl.int32)
    scaled = _from_e4m3(data) * (exponents << 23).to(tl.float32, bitcast=True)

    starts = (page + row * ROW_BYTES + (CHUNKS - 1) * _SCALED) // 2
    rotary = tl.load(pool.rotary + tl.multiple_of(starts, [8, 8, 8]) + channel, seen, 0)
    keys = tl.where(chunk == CHUNKS - 1, rotary.to(tl.float32), scaled)
    return tl.reshape(keys, [keys.shape[0], queries.WIDTH])


@triton.jit
def _from_e4m3(x: tl.tensor) -> tl.tensor:
    """On a GPU without FP8, `x` is int8. Its bits are shifted into an fp32, which then needs a
    factor of 2¹²⁰ for the different exponent bias.

    A NaN comes out as 480, and its scale is so large that the key is still not finite.
    """
    if x.dtype == tl.int8:
        bits = (x.to(tl.int32) << 20).to(tl.uint32) & 0x87F00000
        value = bits.to(tl.float32, bitcast=True) * 2.0**120
    else:
        value = x.to(tl.float32)
    return value
