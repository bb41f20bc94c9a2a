"""The attention of DeepSeek-V3.2 and GLM-5, in the absorbed form.

`kv_b_proj` would expand each token's latent into a key and a value for every head. Its key half is
multiplied into the query and its value half into the output, so all heads attend to the latents.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from c128_inductor._compat import fail
from c128_inductor._functional.indexer import index_topk, indexer_loss
from c128_inductor._functional.sparse import sparse_attention
from c128_inductor.hf._absorbable import check_absorbable
from c128_inductor.hf._forward import cache_of
from c128_inductor.hf._indexer import Losses
from c128_inductor.hf._latent_plan import LatentPlan
from c128_inductor.hf._per_head import per_head
from c128_inductor.kernels.common.formulas import widen

Rope = tuple[Tensor, Tensor]


class LatentAttention(nn.Module):
    """`patch` sets a module's `__class__` to a subclass, which keeps its hooks and weights.

    The projections get `[B, T, ...]`, as they do unpatched, and only their results are packed.
    """

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Rope,
        *_: Any,
        prev_topk_indices: Tensor | None = None,
        c128_plan: LatentPlan | None = None,
        c128_loss: Losses | None = None,
        **arguments: Any,
    ) -> tuple[Any, ...]:
        """The output, no weights, and the packed selection, which later layers may reuse."""
        if c128_plan is None:
            fail(TypeError, "a patched attention is called by its model, which plans the batch")
        plan, x, shape = c128_plan, hidden_states, hidden_states.shape[:2]
        tokens, rope = plan.queries, position_embeddings
        if tokens.has_padding:  # it is zeroed, or a NaN there would reach the gradients
            x = x.where(tokens.unpack(tokens.is_token, *shape).unsqueeze(2), 0)

        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        to_keys, to_values = self._expansions(q_latent)
        q, kv = self._absorbed(x, q_latent, to_keys, rope)
        index_keys = kv[..., :0]
        if self.indexer is not None:
            with torch.set_grad_enabled(torch.is_grad_enabled() and c128_loss is not None):
                index_q, index_keys, weights = self._index(x.detach(), q_latent.detach(), rope)
        elif prev_topk_indices is None:
            fail(ValueError, "a shared layer needs the selection of an earlier layer's indexer")
        kv, index_keys = plan.all_keys(kv, index_keys, cache_of(arguments), self.layer_idx)

        q, batch, indices = tokens.pack(q), tokens.batch, prev_topk_indices
        if self.indexer is not None:
            indexer = tokens.pack(index_q), index_keys, tokens.pack(weights)
            indices = index_topk(*indexer, self.indexer.index_topk, ratio=1, offsets=batch)
        assert indices is not None
        shared: dict[str, Any] = {"offsets": batch, "scale": self.scaling}
        of_keys = {"kv_offsets": plan.keys.batch, "value_dim": self.kv_lora_rank}
        out, lse = sparse_attention(q, kv, indices, **shared | of_keys, return_lse=True)
        if c128_loss is not None:
            inputs: Any = *indexer, indices, q, kv, lse
            loss = indexer_loss(*inputs, ratio=1, **shared)
            c128_loss.add(loss.sum() / tokens.is_token.sum().clamp(min=1))

        out = per_head(out, to_values.transpose(0, 1)).flatten(1)
        return self.o_proj(tokens.unpack(out, *shape)), None, indices

    def _expansions(self: Any, like: Tensor) -> tuple[Tensor, ...]:
        """The two halves of `kv_b_proj`, each `[rank, H, channels]`.

        The module is called on the identity, which also reads an adapted or a quantised matrix.
        """
        check_absorbable(self.kv_b_proj)
        identity = torch.eye(self.kv_lora_rank, dtype=like.dtype, device=like.device)
        sizes = [self.qk_nope_head_dim, self.v_head_dim]
        return self.kv_b_proj(identity[None])[0].unflatten(1, (-1, sum(sizes))).split(sizes, dim=2)

    def _absorbed(
        self: Any, x: Tensor, q_latent: Tensor, to_keys: Tensor, rope: Rope
    ) -> tuple[Tensor, Tensor]:
        """The queries `[B, T, H, D]` and the keys `[B, T, D]`: a latent, then rotary channels."""
        rotary = self.qk_rope_head_dim
        q = self.q_b_proj(q_latent).unflatten(2, (-1, self.qk_head_dim))
        q, q_rotary = q.split([self.qk_nope_head_dim, rotary], dim=3)
        kv, k_rotary = self.kv_a_proj_with_mqa(x).split([self.kv_lora_rank, rotary], dim=2)
        q_rotary, k_rotary = v32.apply_rotary_pos_emb_interleave(
            q_rotary, k_rotary.unsqueeze(2), *rope, unsqueeze_dim=2
        )
        q = per_head(q.flatten(0, 1), to_keys.permute(1, 2, 0), q_rotary.flatten(0, 1))
        kv = torch.cat([self.kv_a_layernorm(kv), k_rotary.squeeze(2)], dim=2)
        return q.unflatten(0, x.shape[:2]), kv.to(q.dtype)

    def _index(self: Any, x: Tensor, q_latent: Tensor, rope: Rope) -> tuple[Tensor, ...]:
        """The indexer's queries, keys and weights. Its rotary channels come first."""
        indexer, rotary = self.indexer, self.qk_rope_head_dim
        q = indexer.wq_b(q_latent).unflatten(2, (indexer.n_heads, indexer.head_dim))
        k, dtype = indexer.k_norm(indexer.wk(x)).unsqueeze(2), q.dtype
        rotated = self._rotate_for_indexer(q[..., :rotary], k[..., :rotary], *rope, unsqueeze_dim=2)
        q = torch.cat([rotated[0], q[..., rotary:]], dim=3).to(dtype)
        k = torch.cat([rotated[1], k[..., rotary:]], dim=3).to(dtype)
        weights = widen(indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)))
        return q, k.squeeze(2), weights * (indexer.n_heads**-0.5 * indexer.softmax_scale)


class PatchedV32Attention(LatentAttention, v32.DeepseekV32Attention):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)[:2]

    def _rotate_for_indexer(self, *args: Any, **kwargs: Any) -> Any:
        return v32.apply_rotary_pos_emb(*args, **kwargs)


class PatchedGlmAttention(LatentAttention, glm.GlmMoeDsaAttention):
    def _rotate_for_indexer(self, *args: Any, **kwargs: Any) -> Any:
        return glm.apply_rotary_pos_emb_interleave(*args, **kwargs)


BODIES = (v32.DeepseekV32Model, glm.GlmMoeDsaModel)
PATCHED: dict[type, type] = {
    v32.DeepseekV32Attention: PatchedV32Attention,
    glm.GlmMoeDsaAttention: PatchedGlmAttention,
}
