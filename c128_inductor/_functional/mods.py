"""Joins the soft cap, a user's mods and dropout into one program, and calls the op with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from c128_inductor._checks import check_float
from c128_inductor._compat import (
    as_text,
    call_in_mode,
    fail,
    specialised,
    subgraph_caller,
    untraced,
)
from c128_inductor._functional.tracing.indexing import IndexWithoutReading
from c128_inductor._functional.tracing.value import Trace
from c128_inductor._ops.attention import jagged_mod_forward
from c128_inductor.kernels.attention.mods.program import INPUTS

Mod = Callable[..., Any]

_call_subgraph = subgraph_caller(
    "c128_mods", lambda call, inputs, *others: untraced(call, Trace(inputs.device), *others)
)


@dataclass(kw_only=True)
class Mods:
    """The arguments of `jagged_attention` that are compiled into the kernels."""

    softcap: float | None = None
    dropout_p: float = 0.0
    score_mod: Mod | None = None
    mask_mod: Mod | None = None

    def check(self) -> None:
        if self.softcap is not None:
            check_float("softcap", self.softcap)
            if self.softcap <= 0:
                fail(ValueError, f"softcap must be positive, got {as_text(self.softcap)}")
        check_float("dropout_p", self.dropout_p, 0)
        if self.dropout_p > 1:
            fail(ValueError, f"dropout_p must be at most 1, got {as_text(self.dropout_p)}")
        for name, mod in ("score_mod", self.score_mod), ("mask_mod", self.mask_mod):
            if mod is not None and not callable(mod):
                fail(TypeError, f"{name} must be a function, got {type(mod).__name__}")

    def change_nothing(self) -> bool:
        is_plain = self.softcap is None and self.score_mod is None and self.mask_mod is None
        return is_plain and self.dropout_p == 0

    def attend(self, shifts: Tensor | int, **arguments: Any) -> tuple[Tensor, Tensor]:
        """The op's results. `shifts` is how far the table has moved each sequence's queries."""
        q, dropout_p = arguments["q"], specialised(self.dropout_p)
        softcap = None if self.softcap is None else specialised(self.softcap)
        seeds = None
        if dropout_p > 0:
            seeds = torch.randint(-(2**31), 2**31 - 1, [2], dtype=torch.int32, device=q.device)

        def results_of(score: Any, b: Any, h: Any, position: Any, kv_idx: Any) -> list[Any]:
            q_idx = position - (shifts[b] if isinstance(shifts, Tensor) else shifts)
            score, seen, keep = score.float(), b.new_ones((), dtype=torch.bool), b.new_ones(())
            if softcap is not None:
                score = softcap * torch.tanh(score * (1 / softcap))
            if self.score_mod is not None:
                logit = _checked("score_mod", self.score_mod(score, b, h, q_idx, kv_idx))
                score = (torch.zeros_like(score) + logit).float()
            if self.mask_mod is not None:
                seen = seen & _checked("mask_mod", self.mask_mod(b, h, q_idx, kv_idx))
            if seeds is not None:
                keep = _dropout_factor(dropout_p, seeds, b, h, q_idx, kv_idx)
            return [score, seen, keep.float()]

        def call(inputs: Any) -> tuple[Tensor, Tensor]:
            # Given stand-ins, the op is called again with their program and the tensors they read.
            given = inputs.unbind()
            if torch.compiler.is_dynamo_compiling():
                results = call_in_mode(IndexWithoutReading(), results_of, *given)
            else:
                results = results_of(*given)
            return jagged_mod_forward(**arguments, mods="", captured=results)

        if not torch.compiler.is_dynamo_compiling():
            return untraced(call, Trace(q.device))
        # Dynamo makes `call` a subgraph, whose other inputs are what the mods close over.
        return _call_subgraph(call, q.new_zeros(len(INPUTS), dtype=torch.int32))


def _checked(name: str, result: Any) -> Any:
    if not isinstance(result, (int, float)) and not hasattr(result, "dtype"):
        fail(TypeError, f"{name} must return a tensor, got {type(result).__name__}")
    kind = type(result).__name__ if isinstance(result, (int, float)) else result.dtype
    is_bool = isinstance(result, bool) or kind == torch.bool
    if name == "mask_mod" and not is_bool:
        fail(TypeError, f"mask_mod must return a bool tensor, got {kind}")
    if name == "score_mod" and is_bool:
        fail(TypeError, "score_mod must return a score, got a bool: hide keys with a mask_mod")
    return result


def _dropout_factor(p: float, seeds: Tensor, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    """Zero with probability `p`, and else `1 / (1 - p)`. It is a hash of the seeds and the pair, so
    the backward finds the same. Most of the work is for the query alone or the key alone."""
    of_head = _mixed(_mixed(b + seeds[0]) + h)
    bits = _multiplied(_mixed(of_head + q_idx) ^ _mixed((of_head ^ seeds[1]) + kv_idx))
    least = min(round(p * 2**32), 2**32 - 1) - 2**31
    return torch.where(bits >= least, 1 / (1 - p) if p < 1 else 0.0, 0.0)


def _mixed(x: Any) -> Any:
    """MurmurHash3's finaliser, on int32."""
    x = _multiplied(x ^ ((x >> 16) & 0xFFFF))
    return x ^ ((x >> 16) & 0xFFFF)


def _multiplied(x: Any) -> Any:
    x = x * (0x85EBCA6B - 2**32)
    return (x ^ ((x >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
