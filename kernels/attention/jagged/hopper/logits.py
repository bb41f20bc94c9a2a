"""Where the kernels make a logit, and its derivative: in the code of `mods/cuda.py`, if any.

Without mods a logit is `scale * dot`. The kernels then mask the dot products and take their maximum
before they scale them, which lets the scale and the subtraction in front of `exp2` be one FMA.
"""

from pathlib import Path
from typing import Any, NamedTuple

import tilelang.language as T

from c128_inductor.kernels.attention.mods.cuda import Code


class Pairs(NamedTuple):
    """A step's sequence and query head, and the positions of its first held and streamed rows."""

    sequence: Any
    head: Any
    held: Any
    streamed: Any
    holds_keys: bool = False

    def at(self, r: Any, c: Any) -> list[Any]:
        """A mod's `b`, `h`, `q_idx` and `kv_idx`."""
        positions = [self.held + r, self.streamed + c]
        return [self.sequence, self.head, *(positions[::-1] if self.holds_keys else positions)]


class Mods:
    """Calls the generated functions. Their arguments become the program's last parameters."""

    def __init__(self, code: Code) -> None:
        self.terms, self.has_dropout = code.terms, code.has_dropout
        self.source = code.with_helpers()
        self.arguments = [T.dynamic(f"captured_{i}", dtype) for i, dtype in enumerate(code.dtypes)]

    def __call__(
        self, name: str, pair: list[Any], dot: Any = 0, log2_sum: Any = 0, scale: Any = 0
    ) -> Any:
        """One of the `Results` of `mods/listing.py`."""
        given = dot, log2_sum, scale, *pair, *self.arguments
        return T.call_pure_extern("float32", f"mod_{name}", *given)

    def add_terms(self, runs: Any, factor: Any, pair: list[Any], *numbers: Any) -> Any:
        """Add to the learned tensors' gradients. `numbers` are `dot`, `log2_sum` and `scale`."""
        given = *map(_address, runs), factor, *numbers, *pair, *self.arguments
        return T.call_extern("handle", "add_terms", *given)

    def flush_terms(self, runs: Any) -> Any:
        return T.call_extern("handle", "flush_terms", *map(_address, runs), *self.arguments)


def _address(local: Any) -> Any:
    return T.access_ptr(local, "rw")


def prelude_of(mods: Mods | None) -> str | None:
    """Each kernel of a program repeats it, in one file."""
    source = Path(__file__).with_name("helpers.cuh").read_text() + (mods.source if mods else "")
    return f"#ifndef C128_PRELUDE\n#define C128_PRELUDE\n{source}#endif\n"


def with_arguments(program: Any, mods: Mods | None) -> Any:
    if mods is None:
        return program
    parameters = [*program.params, *mods.arguments]
    return type(program)(
        parameters, program.body, program.ret_type, program.buffer_map, program.attrs
    )
