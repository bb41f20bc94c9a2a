"""Mods for the tests, and attention under them written out for one sequence at a time."""

import math
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F

import c128_inductor as c128
from c128_inductor._ops.attention import jagged_forward
from tests.support.harness import assert_matches
from tests.support.jagged import packed
from tests.support.reference import join


def attend_one(b, q, k, v, sink=None, causal=False, window=None, scale=None, **mods):
    """The mods get whole tensors of indices, so PyTorch itself runs and differentiates them."""
    length, heads, channels = q.shape
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("thd,shd->ths", q, k) * (channels**-0.5 if scale is None else scale)
    ranges = (torch.arange(size, device=q.device) for size in logits.shape)
    q_idx, h, kv_idx = torch.meshgrid(*ranges, indexing="ij")
    indices = torch.full_like(h, b), h, q_idx, kv_idx
    if softcap := mods.get("softcap"):
        logits = softcap * torch.tanh(logits / softcap)
    if score_mod := mods.get("score_mod"):
        logits = score_mod(logits, *indices).to(logits.dtype).expand(h.shape)
    back = q_idx + len(k) - length - kv_idx
    left, right = window if isinstance(window, tuple) else ((window or 0) - 1, -1)
    seen = (back <= left if left >= 0 else True) & (-back <= right if right >= 0 else back == back)
    seen = seen & (back >= 0 if causal else True) & (logits != -torch.inf)
    if mask_mod := mods.get("mask_mod"):
        seen = seen & mask_mod(*indices)
    sink = q.new_full([heads], -torch.inf) if sink is None else sink.to(q.dtype)
    logits = torch.cat([logits.where(seen, -torch.inf), sink[:, None].expand(length, -1, 1)], -1)
    is_blind = logits.isneginf().all(-1, keepdim=True)
    weights = logits.masked_fill(is_blind, 0).softmax(-1)[..., :-1].masked_fill(is_blind, 0)
    if (keep := mods.get("keep")) is not None:
        weights = weights * keep[b].to(weights.dtype)
    return torch.einsum("ths,shd->thd", weights, v)


def plain(lengths, kv_lengths, q, k, v, **options):
    sizes = (q, lengths), (k, kv_lengths), (v, kv_lengths)
    sequences = zip(*(x[: sum(counts)].split(counts) for x, counts in sizes), strict=True)
    return join([attend_one(b, *x, **options) for b, x in enumerate(sequences)], len(q))


def check(lengths, kv_lengths, inputs, variant, attend=packed, **options):
    """`variant` makes the options from those of `inputs` that are not the op's own."""

    def call(function, q, k, v, sink=None, **captured):
        results = function(
            lengths, kv_lengths, q, k, v, sink=sink, **variant(**captured), **options
        )
        return results[0] if isinstance(results, tuple) else results

    assert_matches(partial(call, attend), partial(call, plain), inputs)


def record_of(q, **options):
    """What a backend is given for self-attention with these options."""
    with mock.patch.object(jagged_forward.kernel.module("torch"), "forward") as forward:
        c128.jagged_attention(q, q, q, **options)
    return forward.call_args.args[0]


def soft_cap():
    return {"softcap": 1.5}


def alibi():
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + (kv_idx - q_idx).abs() * -torch.exp2(-(h + 1.0))

    return {"score_mod": score_mod}


def t5(table):
    """`table` is `[16, H]`. A logarithm's last bit decides the bucket at 8, 16 and 32."""

    def score_mod(score, b, h, q_idx, kv_idx):
        distance = (kv_idx - q_idx).abs()
        far = 4 + (torch.log(distance.float() / 4) / math.log(16) * 4).to(torch.long)
        bucket = torch.where(distance < 4, distance, torch.min(far, torch.full_like(far, 7)))
        return score + table[bucket + 8 * (kv_idx > q_idx), h]

    return {"score_mod": score_mod}


def everything(slopes, gain):
    """`slopes` is `[H]`, and `gain` is `[B, 2]`. Some queries see no key."""

    def score_mod(score, b, h, q_idx, kv_idx):
        # It is NaN before a sequence's start, where a kernel's tiles may begin.
        nearness = torch.sqrt(kv_idx.double() + 1) / torch.sqrt(q_idx.double() + 1)
        logit = (
            F.silu(score) * gain[b, -1]
            + nearness.clamp(max=2) * slopes[h]
            + gain[b][..., 0] * score
        )
        return torch.where(kv_idx % 7 == 3, -torch.inf, logit)

    def mask_mod(b, h, q_idx, kv_idx):
        return ((q_idx - kv_idx) // 3 % 4 != h % 4) & (q_idx % 16 != b)

    return {"softcap": 4.0, "score_mod": score_mod, "mask_mod": mask_mod}


def captured_for(variant, heads, sequences, device, dtype):
    shapes = {
        t5: {"table": (16, heads)},
        everything: {"slopes": (heads,), "gain": (sequences, 2)},
    }.get(variant, {})
    return {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in shapes.items()}


VARIANTS = [soft_cap, alibi, t5, everything]
