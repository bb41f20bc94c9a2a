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
from c128_inductor._compat import expect_true, fail, is_under_func_grad
from c128_inductor._functional.jagged import jagged_attention
from c128_inductor._functional.positions import apply_rope
from c128_inductor.hf._absorbable import adapter_names
from c128_inductor.hf._indexer import Losses
from c128_inductor.hf._plan import ForwardBatch
from c128_inductor.hf._rotary import TransformersRotary
from c128_inductor.kernels.common.formulas import widen
from c128_inductor.nn._attention import CompressedAttention, Projections, Rope
from c128_inductor.nn._rounding import rounded_keys
from c128_inductor.nn._small_steps import can_fuse_norm

_NO_BACKWARD = (
    "a patched model has no gradient through a call that continues a cache, if that is a "
    "c128.Cache or was filled under gradient checkpointing: use a DynamicCache without "
    "checkpointing, or give the model the whole sequence"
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
        if plan.is_causal:
            out, _, loss = self._mix(packed, batch, plan.positions, None, with_loss)
        else:
            out = self._mix_both_ways(packed, batch, plan.positions)
        if c128_loss is not None:
            c128_loss.add(loss.sum() / plan.is_token.sum().clamp(min=1))
        if (fill := plan.fill) is not None and not fill.has_run:  # a checkpoint runs this again
            self._fill(fill, projections)
        if not batch._has_gradients and torch.is_grad_enabled() and expect_true(out.shape[0] > 0):
            inputs = [x for x in (*projections, *self._mixing_weights()) if x is not None]
            out = _WithoutGradient.apply(out, *inputs)

        y = self._project_out(plan.unpack(out, *shape))
        return (y.where(is_token, 0) if plan.has_padding else y), None

    def _mix_both_ways(self, projections: Projections, batch: Batch, positions: Tensor) -> Tensor:
        """A sliding layer with `is_causal=False`, which sees a whole window on either side."""
        config, rope = self.config, [x.unsqueeze(1) for x in self.rotary_emb(positions)]
        q = projections.q.unflatten(1, (-1, config.head_dim))
        q = F.rms_norm(widen(q), q.shape[2:], None, config.rms_norm_eps)
        q, kv = (apply_rope(x, *rope).to(projections.q.dtype) for x in (q, projections.kv[:, None]))
        if config.quantize_keys:
            kv = rounded_keys(kv, 2 * rope[0].shape[2])
        window, sink = (config.sliding_window, config.sliding_window), self._local(self.sinks)
        out = jagged_attention(q, kv, kv, offsets=batch, window=window, sink=sink)
        return apply_rope(out, *rope, inverse=True)

    def _fill(self, fill: ForwardBatch, projections: Projections) -> None:
        batch = fill.batch_of(self)
        with _outside_checkpoints() if batch._has_gradients else torch.no_grad():
            self._mix(projections.map(fill.pack), batch, fill.positions)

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


def _outside_checkpoints() -> AbstractContextManager[Any]:
    """Saves tensors for the backward as they are, for work that a checkpoint will not repeat."""
    if torch.compiler.is_compiling() or is_under_func_grad():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


class _WithoutGradient(torch.autograd.Function):
    """Ties a cached step's output to its inputs, so that a backward raises and misses nothing."""

    @staticmethod
    def forward(out: Tensor, *inputs: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.inputs = len(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A compiler traces this early, so the error comes from an op that waits for `grad`.
        torch.ops.c128.require(grad.abs().sum().cpu() < 0, _NO_BACKWARD)
        return (None,) * ctx.inputs
