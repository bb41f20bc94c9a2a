"""The inputs of the paged compressor. The plans' formats are in `records`."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """`kv_buffer` and `out` are updated in place, and have any strides. W is D, or 2D with
    `overlap`."""

    kv_buffer: Tensor  # [pages, R, 2W]; a row is kv and then score
    kv_input: Tensor  # [N, 2W]
    ape: Tensor  # [R, W] in the input's dtype or fp32
    out: Tensor  # [C, D], a row for each compress or decode record
    overlap: bool
    zero_rest: bool  # whether to zero the rows of `out` that no record fills, or to leave them


@dataclass(frozen=True, kw_only=True)
class PrefillInputs(Inputs):
    plan_c: Tensor  # [C, 16] uint8, the compress records
    plan_w: Tensor  # [*, 8] uint8, the write records


@dataclass(frozen=True, kw_only=True)
class DecodeInputs(Inputs):
    plan_d: Tensor  # [N, 16] uint8, the decode records
