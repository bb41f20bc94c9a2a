"""The product of an indexer's keys and one token's heads in Triton, and the sizes that it takes."""

import triton
import triton.language as tl
from torch import Tensor

from c128_inductor.kernels.runtime import triton_host
from c128_inductor.kernels.runtime.triton_host import Config, padded

# A token's whole query is one operand. These leave room for the keys in 99 KB of shared memory.
_MAX_CHANNELS, _MAX_BYTES = 256, 32 * 1024


def declines_query(q: Tensor) -> str | None:
    _, heads, channels = q.shape
    if reason := triton_host.declines_dtype(q):
        return reason
    if channels > _MAX_CHANNELS or padded(heads) * padded(channels) * q.itemsize > _MAX_BYTES:
        return (
            f"it takes up to {_MAX_CHANNELS} channels and {_MAX_BYTES} bytes of a token's query, "
            f"padded to powers of two, not {heads} heads of {channels} in {q.dtype}"
        )
    return None


def configs_of(q: Tensor, max_keys: int, warps: int) -> list[Config]:
    """Best first. A block has `max_keys` keys up to V4's sizes, and fewer for larger queries.

    fp32 does not run on the tensor cores, so it gains nothing from large blocks.
    """
    _, heads, channels = q.shape
    sizes = {"HEADS": heads, "CHANNELS": channels, "H": padded(heads), "D": padded(channels)}
    keys = max_keys if padded(heads) <= 64 and padded(channels) <= 128 else max_keys // 2
    choices = [(keys, 2), (32, 1), (16, 1)] if q.itemsize == 2 else [(16, 1)]
    return [{**sizes, "KEYS": n, "num_warps": warps, "num_stages": s} for n, s in choices]


@triton.jit
def load_token(
    q: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A token's query `[H, D]` and its weights `[1, H]` in fp32, or zeros if it is not `wanted`."""
    head, channel = tl.arange(0, H), tl.arange(0, D)
    is_real = (head < HEADS) & wanted
    offsets = head[:, None] * CHANNELS + channel
    query = tl.load(
        q + row * (HEADS * CHANNELS) + offsets, is_real[:, None] & (channel < CHANNELS), 0
    )
    return query, tl.load(weights + row * HEADS + head, is_real, 0).to(tl.float32)[None, :]


@triton.jit
def load_keys(
    keys: tl.tensor, rows: tl.tensor, seen: tl.tensor, CHANNELS: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """`[KEYS, D]`, with zeros for those not `seen`."""
    channel = tl.arange(0, D)
    wanted = seen[:, None] & (channel < CHANNELS)
    return tl.load(keys + rows[:, None] * CHANNELS + channel, wanted, 0)


@triton.jit
def dots_of(keys: tl.tensor, query: tl.tensor) -> tl.tensor:
    """`[KEYS, H]`. With the heads last, the sum over them stays within four threads."""
    return tl.dot(keys, tl.trans(query), input_precision="ieee")


@triton.jit
def scores_of(
    keys: tl.tensor, query: tl.tensor, weights: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    terms = tl.maximum(dots_of(keys, query), 0.0, tl.PropagateNan.ALL) * weights
    if query.shape[0] > HEADS:  # a padding head times an infinite key is NaN
        terms = tl.where(tl.arange(0, query.shape[0]) < HEADS, terms, 0)
    return tl.sum(terms, 1)
