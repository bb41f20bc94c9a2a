"""The functions written out plainly for one sequence at a time, in the dtype of their inputs."""

import torch


def rope(x, cos, sin):
    width = 2 * cos.shape[-1]
    turned = x[..., -width:].to(cos.dtype)
    a, b = turned[..., 0::2], turned[..., 1::2]
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    return torch.cat([x[..., :-width], turned.to(x.dtype)], -1)


def compress_one(kv, score, ape, overlap=False):
    shape = (len(kv) // len(ape), *ape.shape)
    kv, score = (x[: shape[0] * shape[1]].reshape(shape) for x in (kv, score))
    score = score + ape
    if overlap:
        kv, score = _overlapped(kv, 0), _overlapped(score, -torch.inf)
    return (kv * score.softmax(1).to(kv.dtype)).sum(1)


def _overlapped(groups, blank):
    first, last = groups.chunk(2, -1)
    earlier = torch.cat([torch.full_like(first[:1], blank), first[:-1]])
    return torch.cat([earlier, last], 1)


def query(q, cos, sin, q_norm_eps):
    if q_norm_eps is not None:
        q = q * (q.square().mean(-1, keepdim=True) + q_norm_eps).rsqrt()
    return q if cos is None else rope(q, cos[:, None], sin[:, None])


def visible(length, ratio, indices, device):
    """[length, entries]: which entries each token sees."""
    entry = torch.arange(length // ratio, device=device)
    seen = entry < (torch.arange(length, device=device)[:, None] + 1) // ratio
    return seen if indices is None else seen & (indices[..., None] == entry).any(1)


def attend_one(
    q, kv, entries, sink, cos, sin, indices=None, *, ratio, window, scale=None, q_norm_eps=None
):
    length, heads, channels = q.shape
    q = query(q, cos, sin, q_norm_eps)
    token = torch.arange(length, device=q.device)
    keys, seen = kv, (token <= token[:, None]) & (token > token[:, None] - window)
    if entries is not None:
        keys = torch.cat([kv, entries])
        seen = torch.cat([seen, visible(length, ratio, indices, q.device)], 1)
    logits = q @ keys.T * (channels**-0.5 if scale is None else scale)
    logits = logits.masked_fill(~seen[:, None], -torch.inf)
    if sink is not None:
        logits = torch.cat([logits, sink.to(q.dtype)[:, None].expand(length, heads, 1)], -1)
    out = logits.softmax(-1)[..., : len(keys)] @ keys
    if cos is not None:
        out = rope(out, cos[:, None], -sin[:, None])
    return out, logits.logsumexp(-1)


def compress(lengths, kv, score, ape, overlap=False):
    """Packed, with the spare rows of `c128.compress`."""
    parts = zip(_split(kv, lengths), _split(score, lengths), strict=True)
    return join([compress_one(*part, ape, overlap) for part in parts], len(kv) // len(ape) + 2)


def attention(
    lengths, q, kv, entries=None, sink=None, cos=None, sin=None, indices=None, *, ratio, **options
):
    counts = [length // ratio for length in lengths]
    per_token = (_split(x, lengths) for x in (q, kv, cos, sin, indices))
    results = [
        attend_one(q, kv, entries, sink, *rest, ratio=ratio, **options)
        for q, kv, *rest, entries in zip(*per_token, _split(entries, counts), strict=True)
    ]
    return tuple(join(parts, len(q)) for parts in zip(*results, strict=True))


def index_scores(index_q, index_keys, weights):
    return ((index_q @ index_keys.T).relu() * weights[..., None]).sum(1)


def index_topk(lengths, index_q, index_keys, weights, k, *, ratio):
    rows, counts = [], [length // ratio for length in lengths]
    parts = _split(index_q, lengths), _split(index_keys, counts), _split(weights, lengths)
    for part in zip(*parts, strict=True):
        for t, scores in enumerate(index_scores(*part).tolist()):
            best = sorted(range((t + 1) // ratio), key=lambda i: (-scores[i], i))[:k]
            rows.append(sorted(best) + [-1] * (k - len(best)))
    rows += [[-1] * k] * (len(index_q) - len(rows))
    return torch.tensor(rows, dtype=torch.int32, device=index_q.device).view(-1, k)


def indexer_loss(
    lengths, index_q, index_keys, weights, indices, q, entries, lse, cos, sin, *, ratio, q_norm_eps
):
    losses, counts = [], [length // ratio for length in lengths]
    q = query(q, cos, sin, q_norm_eps) * q.shape[2] ** -0.5
    per_token = (_split(x, lengths) for x in (index_q, weights, indices, q, lse))
    per_entry = (_split(x, counts) for x in (index_keys, entries))
    for part in zip(*per_token, *per_entry, strict=True):
        index_q, weights, indices, queries, lse, index_keys, entries = part
        seen = visible(len(queries), ratio, indices, q.device)
        target = (queries @ entries.T - lse[..., None]).exp().sum(1).detach() * seen
        target = target / target.sum(1, keepdim=True).clamp(min=1e-30)
        scores = index_scores(index_q, index_keys, weights).masked_fill(~seen, -1e4)
        losses.append((target.xlogy(target) - target * scores.log_softmax(1)).sum(1))
    return join(losses, len(q))


def join(parts, rows):
    """Concatenate, then pad with zeros to `rows`."""
    joined = torch.cat(parts)
    return torch.cat([joined, joined.new_zeros(rows - len(joined), *joined.shape[1:])])


def _split(x, lengths):
    return [None] * len(lengths) if x is None else x[: sum(lengths)].split(list(lengths))
