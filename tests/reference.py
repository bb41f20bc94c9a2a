"""The functions written out plainly for one sequence at a time, in the dtype of their inputs."""

import torch


def rope(x, cos, sin):
    width = 2 * cos.shape[-1]
    turned = x[..., -width:].to(cos.dtype)
    a, b = turned[..., 0::2], turned[..., 1::2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([x[..., :-width], turned.to(x.dtype)], -1)


def compress_one(kv, score, ape):
    shape = (len(kv) // len(ape), *ape.shape)
    kv, score = (x[: shape[0] * shape[1]].reshape(shape) for x in (kv, score))
    return (kv * (score + ape).softmax(1).to(kv.dtype)).sum(1)


def attend_one(q, kv, entries, sink, cos, sin, *, ratio, window, scale=None, q_norm_eps=None):
    length, heads, channels = q.shape
    if q_norm_eps is not None:
        q = q * (q.square().mean(-1, keepdim=True) + q_norm_eps).rsqrt()
    if cos is not None:
        q = rope(q, cos[:, None], sin[:, None])
    token = torch.arange(length, device=q.device)
    keys, seen = kv, (token <= token[:, None]) & (token > token[:, None] - window)
    if entries is not None:
        keys = torch.cat([kv, entries])
        seen = torch.cat([seen, token[: len(entries)] < (token[:, None] + 1) // ratio], 1)
    logits = q @ keys.T * (channels**-0.5 if scale is None else scale)
    logits = logits.masked_fill(~seen[:, None], -torch.inf)
    if sink is not None:
        logits = torch.cat([logits, sink.to(q.dtype)[:, None].expand(length, heads, 1)], -1)
    out = logits.softmax(-1)[..., : len(keys)] @ keys
    if cos is not None:
        out = rope(out, cos[:, None], -sin[:, None])
    return out, logits.logsumexp(-1)


def compress(lengths, kv, score, ape):
    """Packed, with the spare rows of `c128.compress`."""
    parts = zip(_split(kv, lengths), _split(score, lengths), strict=True)
    return join([compress_one(*part, ape) for part in parts], len(kv) // len(ape) + 2)


def attention(lengths, q, kv, entries=None, sink=None, cos=None, sin=None, *, ratio, **options):
    counts = [length // ratio for length in lengths]
    per_token = (_split(x, lengths) for x in (q, kv, cos, sin))
    results = [
        attend_one(q, kv, entries, sink, cos, sin, ratio=ratio, **options)
        for q, kv, cos, sin, entries in zip(*per_token, _split(entries, counts), strict=True)
    ]
    return tuple(join(parts, len(q)) for parts in zip(*results, strict=True))


def join(parts, rows):
    """Concatenate, then pad with zeros to `rows`."""
    joined = torch.cat(parts)
    return torch.cat([joined, joined.new_zeros(rows - len(joined), *joined.shape[1:])])


def _split(x, lengths):
    return [None] * len(lengths) if x is None else x[: sum(lengths)].split(list(lengths))
