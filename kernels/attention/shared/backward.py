"""What a backward launcher of attention takes beside its inputs."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Tensors:
    """It reads the first four and fills the rest. Each op adds the gradients of its keys."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    grad_q: Tensor
    grad_sink: Tensor | None

    @classmethod
    def launcher(cls, backward: Callable[[Any, Self], None]) -> Callable[..., None]:
        """Turn `backward(inputs, tensors)` into a launcher, which is given the tensors by name."""

        @functools.wraps(backward)
        def launch(inputs: Any, **tensors: Any) -> None:
            backward(inputs, cls(**tensors))

        first = inspect.Parameter("inputs", inspect.Parameter.POSITIONAL_ONLY)
        named = inspect.signature(cls).parameters.values()
        launch.__signature__ = inspect.Signature([first, *named])  # type: ignore[attr-defined]
        return launch

    def new_sink_terms(self) -> Tensor | None:
        """Room for each query's and head's term of the sink's gradient, if there is a sink."""
        return None if self.grad_sink is None else self.lse.new_empty(self.lse.shape)

    def sum_sink_terms(self, terms: Tensor | None) -> None:
        if self.grad_sink is not None and terms is not None:
            self.grad_sink.copy_(terms.sum(0))
