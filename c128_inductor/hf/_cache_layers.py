"""The layers of a patched model's cache that hold no memory of their own."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer

HOLDS_NOTHING = (
    "this cache holds nothing: a call stores no tokens if it has packed documents, if it is "
    "exported, or if it is given no cache and trains with gradient_checkpointing"
)


class ReadOnlyLayer(DynamicLayer):
    """Shows a model layer's window as transformers' `keys` and `values`, which are copies."""

    def __init__(self) -> None:
        """The base class sets `keys` too, and torch 2.11's Dynamo would read that value back."""

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.get_seq_length() > 0

    def _window(self) -> Tensor | None:
        raise NotImplementedError

    def _refuse_keys(self, keys: Tensor | None) -> None:
        if keys is not None:
            raise ValueError(
                "the keys and values of a patched model's cache cannot be replaced: to detach "
                "them, call the cache's crop(0) under no_grad"
            )

    keys = values = property(lambda self: self._window(), _refuse_keys)

    def update(self, *_: Any, **__: Any) -> Any:
        raise ValueError(
            "this cache has been given to a patched model, and serves only patched ones: make a "
            "new one"
        )

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    offload = prefetch = lazy_initialization = _do_nothing


class LaterCacheLayer(ReadOnlyLayer):
    """Each layer after the first. The first one makes every change for all of them."""

    def __init__(self, first: Any, number: int) -> None:
        super().__init__()
        self.first, self.number, self.is_compileable = first, number, first.is_compileable

    def get_seq_length(self) -> int:
        return self.first.get_seq_length()

    def _window(self) -> Tensor | None:
        return self.first._window(self.number)

    reset = crop = reorder_cache = ReadOnlyLayer._do_nothing
    batch_select_indices = batch_repeat_interleave = ReadOnlyLayer._do_nothing


class UnfilledCacheLayer(DynamicLayer):
    """Marks the cache of a call that stored no keys, so that no later call takes it for empty."""

    def crop(self, _: int) -> None:
        raise ValueError(HOLDS_NOTHING)
