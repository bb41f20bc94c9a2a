"""Cached batches inside `torch.func.grad`, whose writes must step outside that transform."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from c128_inductor._cache.batch import CachedBatch
from c128_inductor._cache.layer import Memory
from c128_inductor._cache.training import TrainingBatch
from c128_inductor._compat import outside_func_grad
from c128_inductor.kernels.compressor.paged.inputs import PrefillInputs


class TransformedBatch(CachedBatch):
    """A step without gradients."""

    _write_keys = outside_func_grad(CachedBatch._write_keys)
    _write_entries = outside_func_grad(CachedBatch._write_entries)

    def _bound_to(self, memory: Memory) -> CachedBatch:
        return TransformedBatch(self._step, memory)

    def _pool_piece(self, inputs: PrefillInputs) -> Tensor:
        pool = super()._pool_piece
        outside_func_grad(lambda fields: pool(PrefillInputs(**fields)))(vars(inputs))
        return inputs.out

    def _counted(self, name: str, write: Callable[..., Any], *inputs: Any) -> Any:
        if self._step._id is None:
            raise ValueError(
                "torch.func.grad has copied this batch, as it does its function's arguments: let "
                "the function close over the batch, or call Cache.extend inside it"
            )
        return super()._counted(name, write, *inputs)


class TransformedTrainingBatch(TrainingBatch, TransformedBatch):
    """A step with gradients."""
