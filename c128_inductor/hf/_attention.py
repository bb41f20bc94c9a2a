"""A patched attention module."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import (
    DeepseekV4Attention,
    DeepseekV4RMSNorm,
)

from c128_inductor._batch.batch import Batch
from c128_inductor._compat import expect_true, fail
from c128_inductor.hf._absorbable import adapter_names
from c128_inductor.hf._both_ways import attend_both_ways
from c128_inductor.hf._indexer import Losses
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._rotary import TransformersRotary
from c128_inductor.hf._tensor_step import TensorStep, WithoutGradient
from c128_inductor.nn._attention import CompressedAttention, Rope
from c128_inductor.nn._small_steps import can_fuse_norm

_NO_BACKWARD = (
    "a patched model has no gradient through a call with a c128.Cache: use a DynamicCache, or give "
    "the model the whole sequence"
)
_NO_ROW_COPIES = "adapter_names takes no compressor or indexer in modules_to_save: use set_adapter"


class PatchedAttention(CompressedAttention, DeepseekV4Attention):  # type: ignore[misc]
    """`patch` sets a module's `__class__` to this, which keeps its hooks and weights in place.

    The projections get `[B, T, ...]`, as they do unpatched, and only their results are packed.
    """

    original_config: Any

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        *_: Any,
        c128_plan: ForwardBatch | None = None,
        c128_loss: Losses | None = None,
        **__: Any,
    ) -> tuple[Tensor, None]:
        plan, x, shape = c128_plan, hidden_states, hidden_states.shape[:2]
        if plan is None:
            fail(TypeError, "a patched attention is called by its model, which plans the batch")
        if self._context_mesh is not None:
            fail(TypeError, "context parallelism needs packed layers, and got a patched model")
        for part in self.compressor, getattr(self.compressor, "indexer", None):
            if part is not None and adapter_names(part):  # we read its weights, and never call it
                fail(ValueError, _NO_ROW_COPIES)
        batch = plan.batch_of(self)
        if plan.has_padding:  # it is zeroed, or a NaN there would reach the gradients
            is_token = plan.unpack(plan.is_token, *shape).unsqueeze(2)
            x = x.where(is_token, 0)

        projections, with_loss = self._project(x), c128_loss is not None
        packed = projections.map(plan.pack)
        attend = None if plan.is_causal else attend_both_ways
        out, _, loss = self._mix(packed, batch, plan.positions, None, with_loss, attend)
        if c128_loss is not None:
            c128_loss.add(loss.sum() / plan.is_token.sum().clamp(min=1))
        if isinstance(plan.cache, TensorStep):
            plan.cache.keep(batch)
        if not batch._has_gradients and torch.is_grad_enabled() and expect_true(out.shape[0] > 0):
            inputs = [x for x in (*projections, *self._mixing_weights()) if x is not None]
            out = WithoutGradient.apply(_NO_BACKWARD, out, *inputs)

        y = self._project_out(plan.unpack(out, *shape))
        return (y.where(is_token, 0) if plan.has_padding else y), None

    def _mixing_weights(self) -> list[Tensor]:
        """The parameters that reach the output other than through the projections."""
        return [self.sinks, *([] if self.compressor is None else self.compressor.parameters())]

    def _norm(self, module: Any, x: Tensor) -> Tensor:
        """transformers' norm takes eight launches, and this two."""
        if type(module) is DeepseekV4RMSNorm and can_fuse_norm(module, x):
            return module.weight * F.rms_norm(x, x.shape[-1:], None, module.variance_epsilon)
        return module(x)

    def _entry_rope(self, batch: Batch, ratio: int) -> Rope:
        if isinstance(self.rotary_emb, TransformersRotary):
            return self.rotary_emb.of_entries(batch, ratio)
        return super()._entry_rope(batch, ratio)

    def _entries(self, compressor: Any, *arguments: Any) -> Tensor:
        if not compressor.position_bias.is_meta:
            return super()._entries(compressor, *arguments)
        with loaded(compressor):
            return super()._entries(compressor, *arguments)


def loaded(compressor: Any) -> AbstractContextManager[Any]:
    """Loads an offloaded compressor's weights.

    Accelerate does that when a module is called, but we only read the compressor's attributes.
    """
    if not hasattr(compressor, "_hf_hook"):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(compressor)
