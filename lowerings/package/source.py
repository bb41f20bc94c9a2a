"""The C++ of one `call`, and the values that it takes."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from c128_inductor._compat import is_dynamic
from c128_inductor.lowerings.package.call import call


@dataclass(frozen=True)
class Variable:
    """An integer that only the C++ knows, such as a loop's."""

    name: str


@dataclass
class Source:
    """`writable` holds, by their ids, the tensors that a kernel may write."""

    writable: dict[int, Tensor]
    lines: list[str] = field(default_factory=list)
    read: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
    numbers: list[Any] = field(default_factory=list)

    def tensor(self, x: Tensor) -> str:
        is_written = id(x) in self.writable
        tensors = self.written if is_written else self.read
        if not any(x is y for y in tensors):
            tensors.append(x)
        return f"{'written' if is_written else 'read'}{[*map(id, tensors)].index(id(x))}"

    def integer(self, number: Any) -> str:
        if isinstance(number, Variable):
            return number.name
        if not is_dynamic(number):
            return f"{int(number)}"
        self.numbers.append(number)
        return f"number{len(self.numbers) - 1}"

    def real(self, number: float) -> str:
        if math.isnan(number):
            return "NAN"
        return {math.inf: "INFINITY", -math.inf: "-INFINITY"}.get(number, number.hex())

    def trace(self) -> None:
        """Add the call to the graph that is being traced. The code is one line, since Inductor
        quotes a node's arguments in the comments of the Python that it generates."""
        strides = [stride for x in (*self.read, *self.written) for stride in x.stride()]
        call(" ".join(self.lines), self.read, self.written, self.numbers, strides)
