"""One call of a patched model whose cache is held as tensors."""

from typing import Any

import torch
from torch import Tensor

from c128_inductor._batch.batch import Batch
from c128_inductor._cache.tensor_batch import ContinuingBatch, KeepingBatch
from c128_inductor._cache.tensors import Held, TensorCache
from c128_inductor._compat import escaping_subgraph

_CHECKPOINTED = (
    "a patched model has no gradient into a call that filled its cache under a reentrant "
    "checkpoint: pass use_reentrant=False, or give the model the whole sequence"
)
with torch.inference_mode(False):  # whatever the mode in which this module is first used
    _LEAF = torch.empty(0, device="cpu", requires_grad=True)  # a graph cannot make one


class _Link:
    """A linked list. Dynamo guards on a list's length, so no two layers would share a graph."""

    def __init__(self, before: "_Link | None", held: Held) -> None:
        self.before, self.held = before, held


class TensorStep:
    """Hands each layer what it held before the call, and collects what it holds afterwards.

    Args:
        past: None for a cache's first call.
        order: each `layer_idx`, in the order in which the layers run.
        is_token: `[B, columns]`, with the earlier columns.
        spare: how many tokens it must be possible to roll back.
    """

    def __init__(
        self, past: TensorCache | None, order: list[int], is_token: Tensor, spare: int
    ) -> None:
        self.past, self.order, self.is_token, self.spare = past, order, is_token, spare
        self.numbers = {layer_idx: number for number, layer_idx in enumerate(sorted(order))}
        self.least = 0 * is_token.sum(1) if past is None else past.least
        self.has_gradients = torch.is_grad_enabled()
        self.kept = _Link(None, {})
        self.last: _Link | None = None

    def bind(self, batch: Any, ends: Any, layer: Any) -> Batch:
        """A whole `batch` has the `ends` of the rows' sequences, and any other continues `past`."""
        columns = self.is_token.shape[1]
        if self.past is not None:
            held = self.past.layers[self.numbers[layer.layer_idx]]
            return ContinuingBatch(batch, held, columns, self.spare)
        return KeepingBatch(batch, ends, columns, self.spare)

    def keep(self, batch: Any) -> None:
        """A checkpoint runs a layer again after `close`. If compiled, it needs the same graph."""
        if not torch.compiler.is_compiling() and self.last is not None:
            return
        if self.has_gradients and not torch.is_grad_enabled():
            with torch.enable_grad():
                keys = batch.kept["window"]
                batch.kept["window"] = WithoutGradient.apply(_CHECKPOINTED, keys, _LEAF)
        escaping_subgraph(self._add, batch.kept)

    def _add(self, held: Held) -> None:
        self.kept = _Link(self.kept, held)

    def close(self) -> None:
        self.last = self.kept

    def result(self) -> TensorCache | None:
        """None unless each layer has kept its tensors once."""
        layers: list[Held] = []
        link = self.last
        while link is not None and link.before is not None:
            layers.insert(0, link.held)
            link = link.before
        if len(layers) != len(self.order):
            return None
        lengths = self.is_token.sum(1).to(layers[0]["window"].device)
        least = (lengths - self.spare).maximum(self.least.to(lengths.device))
        return TensorCache([layers[self.order.index(x)] for x in self.numbers], lengths, least)


class WithoutGradient(torch.autograd.Function):
    """Ties a tensor to `inputs` that it has no gradient for, so that a backward raises."""

    @staticmethod
    def forward(message: str, x: Tensor, *inputs: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.inputs = inputs[0], len(inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A compiler traces this early, so the error comes from an op that waits for `grad`.
        torch.ops.c128.require(grad.abs().sum().cpu() < 0, ctx.message)
        return (None,) * ctx.inputs
