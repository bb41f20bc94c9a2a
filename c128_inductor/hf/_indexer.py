"""Carries the indexers' loss out of a patched model's layers, and adds it to the model's."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as glm

from c128_inductor._compat import fail

_IGNORED = -100  # the label of a token that the loss leaves out


class Losses:
    """Collects losses. It is no list, because wrappers such as FSDP's copy the lists they see."""

    def __init__(self) -> None:
        self.items: list[Tensor] | None = []

    def add(self, loss: Tensor) -> None:
        if self.items is not None:
            self.items.append(loss)

    def take(self) -> list[Tensor]:
        """Nothing is collected after this, so that a recomputed checkpoint keeps no graph alive."""
        items, self.items = self.items, None
        return items or []


class TrainsIndexer(nn.Module):
    """A decoder layer whose indexer trains. Subclasses have the names that sharding looks for.

    A checkpoint gives a gradient only to what it returns. So `forward` returns the loss, and
    `__call__`, which is outside the checkpoint, takes it off again.
    """

    def __call__(self, *args: Any, c128_losses: Losses | None = None, **kwargs: Any) -> Any:
        if c128_losses is None:
            return super().__call__(*args, **kwargs)
        *outputs, loss = super().__call__(*args, c128_returns_loss=True, **kwargs)
        c128_losses.add(loss)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def forward(self, *args: Any, c128_returns_loss: bool = False, **kwargs: Any) -> Any:
        if not c128_returns_loss:
            return super().forward(*args, **kwargs)
        losses = Losses()
        outputs = super().forward(*args, c128_loss=losses, **kwargs)
        return *(outputs if isinstance(outputs, tuple) else (outputs,)), losses.take()[0]


class DeepseekV4DecoderLayer(TrainsIndexer, v4.DeepseekV4DecoderLayer):
    pass


class DeepseekV32DecoderLayer(TrainsIndexer, v32.DeepseekV32DecoderLayer):
    pass


class GlmMoeDsaDecoderLayer(TrainsIndexer, glm.GlmMoeDsaDecoderLayer):
    pass


TRAINING: dict[type, type] = {
    v4.DeepseekV4DecoderLayer: DeepseekV4DecoderLayer,
    v32.DeepseekV32DecoderLayer: DeepseekV32DecoderLayer,
    glm.GlmMoeDsaDecoderLayer: GlmMoeDsaDecoderLayer,
}


def indexer_of(layer: Any) -> Any:
    """A decoder layer's indexer, or None. DeepSeek-V4 keeps it in the compressor."""
    return getattr(getattr(layer.self_attn, "compressor", layer.self_attn), "indexer", None)


def with_losses(output: Any, losses: Losses, body: Any, arguments: dict[str, Any]) -> Any:
    """The model's output, whose loss has gained the indexers'."""
    own, items = output[0], losses.take()
    if torch.is_grad_enabled() and not all(x.requires_grad for x in items):
        _check_frozen(body, items)
    loss: Any = sum(x.to(own.device) for x in items)
    if (total := arguments.get("num_items_in_batch")) is not None:
        # `Trainer` adds up the losses of a step's batches, so each has its share of the labels.
        labels = arguments.get("shift_labels")
        labels = arguments["labels"][..., 1:] if labels is None else labels
        loss = loss * ((labels != _IGNORED).sum() / total).to(own.device).reshape(())
    if isinstance(output, tuple):
        return own + loss, *output[1:]
    return type(output)(**{**output, "loss": own + loss})


def _check_frozen(body: Any, items: list[Tensor]) -> None:
    layers: Any = [x for x in body.modules() if isinstance(x, TrainsIndexer)]
    for layer, loss in zip(layers, items, strict=False):
        weights = indexer_of(layer).parameters()
        if not loss.requires_grad and any(x.requires_grad for x in weights):
            fail(
                RuntimeError,
                "the indexers' loss has no gradient, as under a reentrant checkpoint that wraps a "
                "whole layer or whose input needs none: pass use_reentrant=False",
            )
