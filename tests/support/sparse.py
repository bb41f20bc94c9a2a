"""Inputs for `sparse_attention`, and the same attention as a masked dense one."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F

import c128_inductor as c128
from tests.support.harness import assert_matches, offsets_of


def inputs_for(rows, kv_rows, device, dtype, heads=3, channels=24):
    return {
        "q": torch.randn(rows, heads, channels, device=device, dtype=dtype),
        "kv": torch.randn(kv_rows, channels, device=device, dtype=dtype),
        "sink": torch.randn(heads, device=device, dtype=torch.promote_types(dtype, torch.float32)),
    }


def packed(lengths, kv_lengths, indices, q, kv, **options):
    offsets, kv_offsets = (offsets_of(x, q.device) for x in (lengths, kv_lengths))
    options |= {"offsets": offsets, "kv_offsets": kv_offsets, "return_lse": True}
    return c128.sparse_attention(q, kv, indices, **options)


def plain(lengths, kv_lengths, indices, q, kv, sink=None, value_dim=None, scale=None):
    """Each sequence alone. Without a sink, every token must see a key."""
    outs, lses, wide = [], [], torch.promote_types(q.dtype, torch.float32)
    bounds = [itertools.pairwise([0, *itertools.accumulate(x)]) for x in (lengths, kv_lengths)]
    for (start, stop), (first, last) in zip(*bounds, strict=True):
        keys = kv[first:last]
        seen = (indices[start:stop, :, None] == torch.arange(len(keys), device=q.device)).any(1)
        logits = (q[start:stop] @ keys.T).to(wide) * (scale or q.shape[2] ** -0.5)
        logits = logits.masked_fill(~seen[:, None], -torch.inf)
        if sink is not None:
            logits = torch.cat([logits, sink.expand(stop - start, -1)[..., None]], dim=2)
        outs.append(logits.softmax(2)[..., : len(keys)].to(q.dtype) @ keys[:, :value_dim])
        lses.append(logits.logsumexp(2))
    padding = len(q) - sum(lengths)
    out = F.pad(torch.cat(outs), (0, 0, 0, 0, 0, padding))
    return out, F.pad(torch.cat(lses), (0, 0, 0, padding))


def check(lengths, kv_lengths, indices, inputs, **options):
    ours, theirs = (partial(f, lengths, kv_lengths, indices, **options) for f in (packed, plain))
    assert_matches(ours, theirs, inputs)
