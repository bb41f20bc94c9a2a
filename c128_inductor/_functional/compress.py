"""The compressor, which pools groups of tokens into entries.

Shapes are given for a packed batch: B sequences, N rows, D channels and ratio R. For a jagged batch
read `[B, j]` for `[N]`, and for a dense one `[B, T]`.
"""

import operator

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.forms import Form, form_of
from c128_inductor._batch.options import PoolOptions
from c128_inductor._cache.layer import LayerCache
from c128_inductor._checks import FLOATS, check_int32, check_shape, check_tensor
from c128_inductor._compat import as_text, expect_true, fail
from c128_inductor._functional.binding import bind
from c128_inductor._functional.once import pack_once
from c128_inductor._functional.provenance import record_settings
from c128_inductor._ops import composite


def compress(
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    *,
    offsets: Tensor | Batch | None = None,
    overlap: bool = False,
    out_dtype: torch.dtype | None = None,
    cache: LayerCache | None = None,
) -> Tensor:
    """Pool each whole group of R tokens into an entry, channel by channel.

        entry[i] = Σ_j softmax_j(score[iR + j] + ape[j]) · kv[iR + j]

    Args:
        kv, score: `[N, D]`, read in place.
        ape: `[R, D]`, the bias of each place in a group; their dtype or fp32.
        offsets: `[B + 1]` or a `Batch`, for a packed batch.
        overlap: the inputs are 2D wide, and an entry pools 2R rows: the first D channels of the
            group before its own, and the last D of its own.
        out_dtype: by default that of `kv`.
        cache: `cache[layer]`, beside a batch from `Cache.extend`. The result is then the entries
            that the new tokens close, in order, and zeros. It has no gradient.

    Returns:
        Packed: every sequence's entries in order, then zeros, `N // R + 2` rows in all.
        Jagged: a NestedTensor with a new ragged dimension. Dense: `[B, T // R, D]`.
    """
    offsets = bind("compress", offsets, cache)
    form, kv, score = pack_once(_pack, offsets, kv, score, ape, bool(overlap), out_dtype)

    dtype_name = str(kv.dtype if out_dtype is None else out_dtype).removeprefix("torch.")
    options = PoolOptions(ape=ape, overlap=bool(overlap), out_dtype=dtype_name)
    ratio = options.ratio
    entries = form.batch._pool(kv, score, options, form.entry_rows(ratio))
    entries = form.unpack_entries(entries, ratio)
    # Setting an attribute is a side effect, which Dynamo forbids in a checkpointed region.
    return entries if torch.compiler.is_compiling() else record_settings(entries, ratio=ratio)


def _pack(
    offsets: Tensor | Batch | None,
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    overlap: bool,
    out_dtype: torch.dtype | None,
) -> tuple[Form, Tensor, Tensor]:
    check_tensor("kv", kv, FLOATS)
    check_tensor("score", score, [kv.dtype], kv.device)
    check_tensor("ape", ape, [d for d in FLOATS if d in (kv.dtype, torch.float32)], kv.device)
    check_shape("ape", ape, ["R", "D"])
    out_dtype = kv.dtype if out_dtype is None else out_dtype
    if out_dtype not in FLOATS or (out_dtype == torch.float64 and kv.dtype != torch.float64):
        fail(
            TypeError,
            f"out_dtype must be float16, bfloat16, float32 or the dtype of kv, got {out_dtype}",
        )
    ratio = operator.index(ape.shape[0])
    check_int32("the row count of ape", ratio, 1)

    form = form_of("kv", kv, ["D"], offsets, ratio)
    kv = form.pack("kv", kv, "D")
    score = form.pack("score", score, kv.shape[1])
    check_shape("ape", ape, ["R", kv.shape[1]])
    if overlap and not expect_true(kv.shape[1] % 2 == 0):
        fail(ValueError, f"kv must have an even width for overlap, got {as_text(kv.shape[1])}")
    return form, kv, score


composite.implement("compress", compress)
