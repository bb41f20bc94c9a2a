"""Inputs for `jagged_attention`, and the function written out for one sequence at a time."""

from functools import partial

import torch

import c128_inductor as c128
from c128_inductor.kernels.attention.jagged.inputs import Inputs
from tests.support.harness import assert_matches, offsets_of
from tests.support.reference import join


def inputs_for(rows, kv_rows, device, dtype, *, heads=8, kv_heads=2, channels=16, sink=True):
    """`channels` may be a pair, for the keys and for the values."""
    of_k, of_v = channels if isinstance(channels, tuple) else (channels, channels)
    shapes = {
        "q": (rows, heads, of_k),
        "k": (kv_rows, kv_heads, of_k),
        "v": (kv_rows, kv_heads, of_v),
    }
    inputs = {n: torch.randn(shape, device=device, dtype=dtype) for n, shape in shapes.items()}
    wide = torch.promote_types(dtype, torch.float32)
    return inputs | ({"sink": torch.randn(heads, device=device, dtype=wide)} if sink else {})


def attend_one(q, k, v, sink=None, *, causal=False, window=None, scale=None):
    length, heads, channels = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("thd,shd->ths", q, k) * (channels**-0.5 if scale is None else scale)
    if causal:
        back = torch.arange(-length, 0)[:, None, None] - torch.arange(-len(k), 0)
        hidden = (back < 0) | (back >= (window or torch.inf))
        logits = logits.masked_fill(hidden.to(q.device), -torch.inf)
    if sink is not None:
        logits = torch.cat([logits, sink.to(q.dtype)[:, None].expand(length, heads, 1)], -1)
    return torch.einsum("ths,shd->thd", logits.softmax(-1)[..., : len(k)], v), logits.logsumexp(-1)


def plain(lengths, kv_lengths, q, k, v, sink=None, **options):
    sizes = (q, lengths), (k, kv_lengths), (v, kv_lengths)
    sequences = zip(*(x[: sum(counts)].split(counts) for x, counts in sizes), strict=True)
    results = [attend_one(*sequence, sink, **options) for sequence in sequences]
    return tuple(join(parts, len(q)) for parts in zip(*results, strict=True))


def packed(lengths, kv_lengths, q, k, v, **options):
    offsets = offsets_of(lengths, q.device)
    kv_offsets = None if kv_lengths is lengths else offsets_of(kv_lengths, q.device)
    return c128.jagged_attention(
        q, k, v, offsets=offsets, kv_offsets=kv_offsets, return_lse=True, **options
    )


def check(lengths, kv_lengths, inputs, **options):
    ours, theirs = (partial(f, lengths, kv_lengths, **options) for f in (packed, plain))
    assert_matches(ours, theirs, inputs)


def self_attention(q, table=None, causal=False, scale=1.0):
    """The record for a backend. To decline it, a backend needs no table."""
    return Inputs(
        q=q,
        k=q,
        v=q,
        table=table,
        kv_table=table,
        sink=None,
        causal=causal,
        window=None,
        scale=scale,
    )
