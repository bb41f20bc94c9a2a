"""The lightning indexer: it picks the entries that each token attends to, and learns to."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from c128_inductor._batch.batch import Batch
from c128_inductor._batch.collectives import check_mesh, gather
from c128_inductor._batch.forms import Form, form_of
from c128_inductor._batch.options import SelectOptions
from c128_inductor._cache.layer import LayerCache
from c128_inductor._checks import (
    FLOATS,
    INDICES,
    check_flag,
    check_int32,
    check_tensor,
)
from c128_inductor._compat import fail
from c128_inductor._functional.attention import pack_entries, query_options, rope_of
from c128_inductor._functional.binding import bind
from c128_inductor._ops import composite
from c128_inductor._ops.indexer import divergence_forward, scores_forward, target
from c128_inductor.kernels.indexer.divergence.torch import divergence


def index_topk(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    k: int,
    *,
    ratio: int,
    offsets: Tensor | Batch | None = None,
    cache: LayerCache | None = None,
    fp8: bool = False,
    candidates: Tensor | None = None,
    block_size: int = 8,
) -> Tensor:
    """The `k` visible entries of each token with the highest scores.

        score[t, i] = Σ_h weights[t, h] · relu(index_q[t, h] · index_keys[i])

    Args:
        index_q: `[N, H_i, D_i]`.
        index_keys: `D_i` wide, and laid out as `compress` returns entries.
        weights: `[N, H_i]`.
        offsets: `[B + 1]` or a `Batch`, for a packed batch.
        cache: `cache[layer].indexer`, beside a batch from `Cache.extend`. `index_keys` is then the
            new ones, which it stores.
        fp8: first round each row of `index_q` and `index_keys` to e4m3, with a scale that is a
            power of two. Hopper then multiplies in FP8. A cache of FP8 index keys implies it.
        candidates: `[N, C]`, as `index_blocks` returns them: score only these blocks' entries.
        block_size: as it was given to `index_blocks`.

    Returns:
        `[N, k]` int32: entries' numbers within their sequence in ascending order, then -1.
        A tie goes to the lower number.
    """
    offsets = bind("index_topk", offsets, cache)
    check_int32("k", k, 1)
    check_flag("fp8", fp8)
    check_int32("block_size", block_size, 1)
    form, inputs = _pack(index_q, index_keys, weights, ratio, offsets)
    size = None
    if candidates is not None:
        candidates, size = _pack_candidates(form, candidates, block_size, inputs[0]), block_size
    options = SelectOptions(ratio=ratio, k=k, fp8=fp8, block_size=size, candidates=candidates)
    return _select(form, inputs, options)


def index_blocks(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    blocks: int,
    *,
    ratio: int,
    block_size: int = 8,
    offsets: Tensor | Batch | None = None,
    fp8: bool = False,
) -> Tensor:
    """Each token's best `blocks` blocks of `block_size` consecutive entries.

    A block scores as its best visible entry. The one that holds the token's last visible entry is
    always taken. The other arguments are those of `index_topk`.

    Returns:
        `[N, blocks]` int32: blocks' numbers within their sequence in ascending order, then -1.
        A tie goes to the lower number.
    """
    offsets = bind("index_blocks", offsets)
    check_int32("blocks", blocks, 1)
    check_int32("block_size", block_size, 1)
    check_flag("fp8", fp8)
    form, inputs = _pack(index_q, index_keys, weights, ratio, offsets)
    return _select(
        form, inputs, SelectOptions(ratio=ratio, k=blocks, fp8=fp8, block_size=block_size)
    )


def indexer_loss(
    index_q: Tensor,
    index_keys: Tensor,
    weights: Tensor,
    indices: Tensor | None,
    q: Tensor,
    entries: Tensor,
    lse: Tensor,
    *,
    ratio: int,
    offsets: Tensor | Batch | None = None,
    scale: float | None = None,
    q_norm_eps: float | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    head_mesh: DeviceMesh | None = None,
) -> Tensor:
    """Each token's KL divergence from attention's weights to the softmax of the indexer's scores.

    Both are over the entries in `indices`, or with None over every visible entry. Attention's
    weights are summed over the heads and normalised. Only the first three arguments get gradients.

    Args:
        index_q, index_keys, weights: as for `index_topk`.
        indices, q, entries, scale, q_norm_eps, rope: as they were given to `compressed_attention`.
        lse: as `compressed_attention` returned it.
        head_mesh: the ranks over which the heads of `q` are split, under tensor parallelism.

    Returns:
        `[N]` in fp32, or fp64 for fp64. It is zero for padding and for a token with no entries.
    """
    offsets = bind("indexer_loss", offsets)
    form, (index_q, index_keys, weights) = _pack(index_q, index_keys, weights, ratio, offsets)
    check_tensor("q", q, FLOATS, index_q.device)
    check_tensor("entries", entries, [q.dtype], index_q.device)
    check_tensor("lse", lse, FLOATS, index_q.device)
    q = form.pack("q", q, "H", "D").detach()
    entries = pack_entries(form, "entries", entries, ratio, q.shape[2]).detach()
    lse = form.pack("lse", lse, q.shape[1]).detach()
    cos, sin, scale = query_options(form, q, scale, q_norm_eps, rope)

    table = form.batch._table(ratio)
    attended = {"q": q, "entries": entries, "lse": lse, "cos": cos, "sin": sin, "table": table}
    options = {"ratio": ratio, "scale": scale, "q_norm_eps": q_norm_eps}
    if indices is None:
        if head_mesh is not None:
            fail(ValueError, "head_mesh must be None with indices=None, which needs all the heads")
        indexer = {"index_q": index_q, "index_keys": index_keys, "weights": weights}
        return form.unpack(divergence_forward(**indexer, **attended, **options))

    check_tensor("indices", indices, INDICES, index_q.device)
    indices = form.pack("indices", indices, "K")
    scores = scores_forward(
        q=index_q, keys=index_keys, weights=weights, indices=indices, table=table, ratio=ratio
    )
    log_weights = target(indices=indices, **attended, **options)
    if head_mesh is not None:
        check_mesh(head_mesh)
        log_weights = gather(log_weights.unsqueeze(0), head_mesh).logsumexp(0)
    return form.unpack(divergence(log_weights.to(scores.dtype), scores))


def _pack(
    index_q: Tensor, index_keys: Tensor, weights: Tensor, ratio: int, offsets: Tensor | Batch | None
) -> tuple[Form, list[Tensor]]:
    check_tensor("index_q", index_q, FLOATS)
    check_tensor("index_keys", index_keys, [index_q.dtype], index_q.device)
    check_tensor("weights", weights, FLOATS, index_q.device)
    check_int32("ratio", ratio, 1)
    form = form_of("index_q", index_q, ["H", "D"], offsets, ratio)
    index_q = form.pack("index_q", index_q, "H", "D")
    index_keys = pack_entries(form, "index_keys", index_keys, ratio, index_q.shape[2])
    return form, [index_q, index_keys, form.pack("weights", weights, index_q.shape[1])]


def _pack_candidates(form: Form, candidates: Tensor, block_size: int, q: Tensor) -> Tensor:
    check_tensor("candidates", candidates, INDICES, q.device)
    candidates = form.pack("candidates", candidates, "C")
    check_int32("block_size times the columns of candidates", block_size * candidates.shape[1], 0)
    before, after = candidates[:, :-1], candidates[:, 1:]
    ascend = ((after < 0) | ((before >= 0) & (before < after))).all(1)
    message = "each row of candidates must ascend and then hold -1, as index_blocks gives them"
    torch.ops.c128.require(ascend | ~form.batch._locate()[1], message)
    return candidates


def _select(form: Form, inputs: list[Tensor], options: SelectOptions) -> Tensor:
    q, keys, weights = (x.detach() for x in inputs)
    return form.unpack(form.batch._select(q, keys, weights, options))


def _loss_op(cos: Tensor | None, sin: Tensor | None, **arguments: Any) -> Tensor:
    return indexer_loss(**arguments, rope=rope_of(cos, sin))


composite.implement("index_blocks", index_blocks)
composite.implement("index_topk", index_topk)
composite.implement("indexer_loss", _loss_op)
