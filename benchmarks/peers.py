"""The other implementations, each behind a function that takes our tensors.

None of them is a dependency. Their plans and index lists are made beforehand, outside the timing.
"""

import functools
import hashlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import c128_inductor as c128
from benchmarks.workloads import CHANNELS, DEVICE, RATIO, SPARSE_RATIO, TOP, WINDOW, offsets_of
from c128_inductor.kernels.common import pages
from c128_inductor.kernels.runtime import nvcc

# The modules that each peer needs.
_MODULES = {
    "cuDNN": ("cudnn", "cutlass"),
    "FlashAttention-4": ("flash_attn", "cutlass"),
    "FlashMLA": ("sgl_kernel",),
    "SGLang": ("sglang",),
    "SGLang + FlashMLA": ("sglang", "sgl_kernel"),
    "transformers": ("transformers",),
}


def why_missing(peer: str) -> str | None:
    """A peer's name may go on after a comma, with its mode."""
    for module in _MODULES.get(peer.partition(",")[0], ()):
        if importlib.util.find_spec(module) is None:
            return f"{module} is not installed"
    return None


@functools.cache
def sglang_library() -> Path:
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'sglang'", name="sglang")
    jit = Path(spec.origin).parent / "kernels" / "jit"
    headers = sorted([*jit.glob("include/**/*.*"), *jit.glob("csrc/deepseek_v4/*.*")])
    contents = hashlib.sha256(b"".join(header.read_bytes() for header in headers)).hexdigest()
    flags = ["-use_fast_math", f"-I{jit / 'include'}", f"-I{jit / 'csrc'}"]
    source = Path(__file__).with_name("sglang.cu")
    return nvcc.library(source, flags, SGL_CUDA_ARCH=900, SGLANG_SOURCES=contents).build()


@functools.cache
def _sglang() -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(sglang_library())


def sglang_compressor(launcher: str, ratio: int, dtype: torch.dtype) -> Callable[..., None]:
    """Its "prefill" or "decode", of `(kv_buffer, kv_input, out, ape, *plans)`. Ratio 4 overlaps."""
    return getattr(_sglang(), f"{launcher}_{ratio}_{str(dtype).removeprefix('torch.')}")


def sglang_plans(
    seq_lens: Tensor, extend_lens: Tensor | None, slots: Tensor, ratio: int, ring_size: int
) -> list[Tensor]:
    """From its own planners, with a ring for each slot. With no `extend_lens` it is a decode."""
    unread_maps = slots.new_zeros(1, 1, dtype=torch.int32), slots.new_zeros(1)
    ring = ratio, ring_size, ring_size, ratio == 4
    if extend_lens is None:
        plans = [_sglang().plan_decode(slots, *unread_maps, seq_lens, *ring)]
    else:
        tokens = int(extend_lens.sum())
        pinned = torch.empty(24 * tokens, dtype=torch.uint8, pin_memory=True)
        lengths = seq_lens.cpu(), extend_lens.cpu()
        plans = _sglang().plan_prefill(slots, *unread_maps, *lengths, pinned, tokens, *ring, False)
    torch.cuda.synchronize()  # its kernels read a plan before they await the kernel before them
    return [torch.from_dlpack(plan) for plan in plans]


def sglang_compress(lengths: list[int], dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    """From `[N, 2D]` rows of kv and score, and ape, to entries.

    It is given no tails to store in its cache, since our op stores none.
    """
    records, start = [], 0
    for page, length in enumerate(lengths):
        records += [(end, start + end - 1, page, page) for end in range(RATIO, length + 1, RATIO)]
        start += length
    groups = torch.tensor(records, dtype=torch.int32, device=DEVICE).view(torch.uint8)
    no_tails = groups.new_empty(0, 8)
    cache = groups.new_zeros(len(lengths), RATIO, 2 * CHANNELS, dtype=dtype)
    kernel = sglang_compressor("prefill", RATIO, dtype)

    def compress(projection: Tensor, ape: Tensor) -> Tensor:
        entries = ape.new_empty(len(records), CHANNELS)
        kernel(cache, projection, entries, ape, groups, no_tails)
        return entries

    return compress


def within_sglang_norm_and_rope(
    attend: Callable[[Tensor], Tensor], eps: float, cos: Tensor, sin: Tensor
) -> Callable[[Tensor], Tensor]:
    """Normalises and rotates the query before `attend`, and rotates the output back after it."""
    rotations = torch.stack([cos, sin], dim=-1).flatten(1)
    rows = torch.arange(len(rotations), dtype=torch.int32, device=DEVICE)

    def pipeline(q: Tensor) -> Tensor:
        prepared = torch.empty_like(q)
        _sglang().query_norm_and_rope(q, prepared, rotations, rows, eps)
        out = attend(prepared)
        _sglang().rope(out[..., -rotations.shape[1] :], None, rotations, rows, True)
        return out

    return pipeline


def flashmla(
    keys: Tensor, indices: Tensor, counts: Tensor, sink: Tensor
) -> Callable[[Tensor], Tensor]:
    """From q to the output, by FlashMLA's sparse prefill."""
    from sgl_kernel.flash_mla import flash_mla_sparse_fwd

    arguments = keys[:, None], indices[:, None], CHANNELS**-0.5, CHANNELS, sink, counts
    return lambda q: flash_mla_sparse_fwd(q, *arguments)[0]


def flashmla_decode(
    q: Tensor, sink: Tensor, window_rows: Tensor, entry_rows: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """From a layer's two pools of FP8 pages to the output, for one token of each sequence."""
    from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata

    options = {"softmax_scale": CHANNELS**-0.5, "is_fp8_kvcache": True, "attn_sink": sink}
    options["indices"] = window_rows[:, None].int()
    options["extra_indices_in_kvcache"] = entry_rows[:, None].int()
    rest = None, None, CHANNELS, get_mla_metadata()[0]

    def attend(*pools: Tensor) -> Tensor:
        window, entries = (
            pool[:, : pages.PAGE_ROWS * sum(pages.row_bytes(CHANNELS))]
            .view(pages.FP8)
            .view(len(pool), pages.PAGE_ROWS, 1, -1)
            for pool in pools
        )
        out = flash_mla_with_kvcache(q[:, None], window, *rest, extra_k_cache=entries, **options)[0]
        return out[:, 0]

    return attend


def cudnn_forward(
    q: Tensor, keys: Tensor, indices: Tensor, counts: Tensor, sink: Tensor
) -> list[Tensor]:
    """The output and the log-sum-exp."""
    from cudnn import DSA

    result = DSA.sparse_attention_forward_wrapper(
        q, keys, indices, attn_sink=sink, topk_length=counts
    )
    return [result["out"], result["lse"]]


def cudnn_backward(
    q: Tensor,
    keys: Tensor,
    indices: Tensor,
    counts: Tensor,
    sink: Tensor,
    grad: Tensor,
    deterministic: bool,
) -> Callable[[], list[Tensor]]:
    """Runs the forward, and returns what gives the gradients of q and the keys."""
    from cudnn import DSA

    out, lse = cudnn_forward(q, keys, indices, counts, sink)

    def backward() -> list[Tensor]:
        result = DSA.sparse_attention_backward_wrapper(
            q, keys, out, grad, lse, sink, indices, topk_length=counts, deterministic=deterministic
        )
        return [result["dq"], result["dkv"]]

    return backward


def cudnn_topk(
    q: Tensor, keys: Tensor, weights: Tensor, lengths: list[int], fp8: bool
) -> Callable[[], Tensor]:
    """Each token's best entries, in no order. The inputs are converted to FP8 beforehand."""
    from cudnn import DSA

    entries = [length // SPARSE_RATIO for length in lengths]
    keys, weights = keys[: sum(entries)].unsqueeze(1), weights.bfloat16()
    options: dict[str, Any] = {
        "ratio": SPARSE_RATIO,
        "cu_seqlens_q": offsets_of(lengths),
        "cu_seqlens_k": offsets_of(entries),
        "max_seqlen_q": max(lengths),
        "max_seqlen_k": max(entries),
        "return_softmax": False,
        "topk_indices_global": False,
    }
    if fp8:
        q, keys = q.to(torch.float8_e4m3fn), keys.to(torch.float8_e4m3fn)
        q_scale, k_scale = (torch.ones(x.shape[:2], device=DEVICE) for x in (q, keys))
        options |= {"precision": "fp8", "q_scale": q_scale, "k_scale": k_scale}
    return lambda: DSA.indexer_forward_top_k_wrapper(q, keys, weights, TOP, **options)["indices"]


def cudnn_loss(*inputs: Tensor) -> Callable[[], list[Tensor]]:
    """From `indexer_loss`'s tensors for one sequence to the gradients of the loss's mean.

    It computes both distributions and the gradients, but not the loss itself.
    """
    from cudnn import DSA

    index_q, keys, weights, indices, q, entries, lse = (x.unsqueeze(0) for x in inputs)
    weights, one = weights.bfloat16(), torch.ones(1, device=DEVICE)

    def gradients() -> list[Tensor]:
        scores = DSA.sparse_indexer_score_recompute_wrapper(index_q, keys, weights, indices)
        target = DSA.sparse_attn_score_recompute_wrapper(q, entries, lse, indices, CHANNELS**-0.5)
        result = DSA.indexer_backward_wrapper(
            index_q, weights, keys, target["target"], scores["predict"], indices, one
        )
        return [result[name][0] for name in ("d_index_q", "d_index_k", "d_weights")]

    return gradients


def flash_attention(
    lengths: list[int], causal: bool, window: int | None, deterministic: bool = False, **others: Any
) -> Callable[..., Tensor]:
    """From q, k and v to the output, as are the next three."""
    from flash_attn.cute import flash_attn_varlen_func

    offsets, longest = offsets_of(lengths), max(lengths)
    options: dict[str, Any] = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    options |= {"max_seqlen_q": longest, "max_seqlen_k": longest, "deterministic": deterministic}
    options |= {"causal": causal, "window_size": (window - 1, 0) if window else (None, None)}
    return lambda q, k, v: flash_attn_varlen_func(q, k, v, **options, **others)[0]


def cudnn_sdpa(lengths: list[int], causal: bool) -> Callable[..., Tensor]:
    from cudnn.sdpa.fwd.torch_op import sdpa

    offsets, longest = offsets_of(lengths), max(lengths)
    options: dict[str, Any] = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    options |= {"max_seqlen_q": longest, "max_seqlen_kv": longest, "is_causal": causal}
    return lambda q, k, v: sdpa(q, k, v, return_lse=True, **options)[0]


def varlen(lengths: list[int], causal: bool) -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    offsets, longest = offsets_of(lengths), max(lengths)
    batch, window = (offsets, offsets, longest, longest), (-1, 0 if causal else -1)
    return lambda q, k, v: varlen_attn(q, k, v, *batch, window_size=window)


def block_mask_of(lengths: list[int]) -> Any:
    """Causal, on the batch as one row."""
    from torch.nn.attention.flex_attention import create_block_mask

    offsets, rows = offsets_of(lengths), sum(lengths)
    starts = offsets[:-1].repeat_interleave(offsets.diff())

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (starts[q_idx] <= kv_idx) & (kv_idx <= q_idx)

    return create_block_mask(mask_mod, None, None, rows, rows, device=DEVICE)


def flex(lengths: list[int], score_mod: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`score_mod` may depend only on the indices' difference."""
    from torch.nn.attention.flex_attention import flex_attention

    block_mask = block_mask_of(lengths)

    @torch.compile(fullgraph=True, dynamic=False)
    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1).unsqueeze(0) for x in inputs)
        return flex_attention(q, k, v, score_mod, block_mask).squeeze(0).transpose(0, 1)

    return attend


def key_lists(
    lengths: list[int], ratio: int = RATIO, listed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rows of `cat([kv, entries])` that each token sees, padded with -1, and their number."""
    offsets, rows = offsets_of(lengths), sum(lengths)
    seen = c128.positions(offsets, rows)[:, None] + 1
    in_window, pooled = seen.clamp(max=WINDOW), seen // ratio
    if listed is not None:
        pooled = (listed >= 0).sum(1, keepdim=True)
    first_key = torch.arange(rows, device=DEVICE)[:, None] + 1 - in_window
    first_entry = rows + c128.entry_offsets(offsets, ratio)[:-1].repeat_interleave(offsets.diff())

    counts = in_window + pooled
    places = torch.arange(-(-int(counts.max()) // 128) * 128, device=DEVICE)  # whole tiles
    entry = places - in_window
    if listed is not None:
        entry = listed.gather(1, entry.clamp(0, listed.shape[1] - 1))
    indices = torch.where(places < in_window, first_key + places, first_entry[:, None] + entry)
    return indices.where(places < counts, -1).int(), counts.flatten().int()


def transformers_layer(
    layer: Any, sizes: dict[str, int], length: int
) -> tuple[nn.Module, Callable[[Tensor], Tensor]]:
    """A `DeepseekV4Attention` on the weights of `layer`, and its compiled call on one sequence."""
    from transformers.models.deepseek_v4 import DeepseekV4Config, modeling_deepseek_v4

    layers = {"num_hidden_layers": 1, "layer_types": [layer.config.layer_type]}
    config = DeepseekV4Config(attn_implementation="eager", **layers, **sizes)
    with DEVICE:
        attention = modeling_deepseek_v4.DeepseekV4Attention(config, 0)
    attention.load_state_dict(layer.state_dict(), assign=True)

    positions = torch.arange(length, device=DEVICE)[None]
    distances = positions.T - positions
    mask = torch.zeros(1, 1, length, length, dtype=torch.bfloat16, device=DEVICE)
    mask.masked_fill_((distances < 0) | (distances >= WINDOW), torch.finfo(mask.dtype).min)
    rotary = modeling_deepseek_v4.DeepseekV4RotaryEmbedding(config).to(DEVICE)
    tables = {"compress": rotary(mask, positions, "compress")}  # it reads only the mask's dtype
    if not hasattr(modeling_deepseek_v4, "DeepseekV4HCACompressor"):  # 5.17 takes the one mask
        counts = torch.arange(length + 1, device=DEVICE)[None]
        mask = {"sliding_attention": mask, "compression": counts}
    forward = torch.compile(attention, dynamic=False)
    return attention, lambda x: forward(x[None], tables, positions, mask)[0][0]
