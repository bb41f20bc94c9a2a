"""Attention with `is_causal=False`, where a token sees a whole window on either side.

As in transformers, it still sees only the entries that are complete before it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._functional.attention import compressed_attention
from c128_inductor._functional.jagged import attend
from c128_inductor._functional.positions import apply_rope
from c128_inductor.kernels.common.formulas import widen


def attend_both_ways(
    q: Tensor, kv: Tensor, entries: Tensor | None, *, window: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """`compressed_attention`, whose softmax is then merged with one over the later keys."""
    out, lse = compressed_attention(q, kv, entries, window=window + 1, **options)

    batch, rope = options["offsets"], [x.unsqueeze(1) for x in options["rope"]]
    lengths = batch.offsets.diff() if batch.lengths is None else batch.lengths
    queries, keys = (
        Batch(batch.offsets, batch.rows, lengths=x) for x in (lengths, (lengths - 1).clamp(min=0))
    )
    q = apply_rope(F.rms_norm(widen(q), q.shape[2:], None, options["q_norm_eps"]), *rope)
    after = kv.roll(-1, 0).unsqueeze(1)  # each row has the next token's key
    later, later_lse = attend(
        q.to(kv.dtype), after, after, queries, keys, window=(0, window - 1), align_ends=False
    )
    later = apply_rope(widen(later), *rope, inverse=True)
    share = (later_lse - lse).sigmoid().unsqueeze(2)
    return torch.lerp(widen(out), later, share).to(out.dtype), lse - F.logsigmoid(lse - later_lse)
