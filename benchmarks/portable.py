"""The Triton backend, forced, beside what else runs on any GPU."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import attention, compress
from benchmarks.measure import Case, Measurement, compiled, stepped
from benchmarks.workloads import DEVICE, ON_GPU, RATIO, WINDOW

_PROBLEM = attention.Problem("8k", bare=True)

# Each is tried, and the fastest counts. At 512 channels PyTorch's own choice has the best backward,
# and small tiles the best forward.
_FLEX_BACKWARD = {"BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 16}
_FLEX_TILES: list[dict[str, int]] = [{}] + [
    {"BLOCK_M": rows, "BLOCK_N": keys, "num_warps": warps, "num_stages": 1, **_FLEX_BACKWARD}
    for rows, keys, warps in [(64, 64, 8), (64, 32, 8), (32, 32, 4), (16, 32, 4)]
]


def cases() -> Iterator[Case]:
    forward, backward = _PROBLEM.floor_us(False), _PROBLEM.floor_us(True)
    for work, trains, floor, target in [
        ("forward", False, forward, 2.0),
        ("forward + backward", True, forward + backward, 15.0),
    ]:
        yield Case(
            f"Triton attention {work}, bare",
            _PROBLEM.workload,
            partial(_forced, partial(_attention, _ours, trains)),
            "flex_attention" if ON_GPU else None,
            partial(_best_flex, trains) if ON_GPU else None,
            floor_us=floor,
            min_ratio=target,
        )
    for case in compress.cases():
        if (case.work, case.workload) == ("compress forward, bf16", "64k"):
            ours = partial(_forced, case.ours)
            yield replace(case, work=f"Triton {case.work}", ours=ours, min_ratio=0.9)


def _forced(measure: Callable[[], Measurement]) -> Measurement:
    with c128.use_backend("triton" if ON_GPU else "torch"):
        return measure()


def _attention(side: Callable[[Tensor], Callable[..., Tensor]], trains: bool) -> Measurement:
    inputs = _PROBLEM.inputs()
    plain = partial(c128.compressed_attention, offsets=inputs["offsets"], ratio=RATIO)
    q, kv, entries = (inputs[name] for name in ("q", "kv", "entries"))
    if side is not _ours:  # the peer's own layout: each head's tokens together
        q = q.detach().transpose(0, 1).contiguous().transpose(0, 1)
    return stepped(side(inputs["offsets"]), plain, [q, kv, entries], trains)


def _ours(offsets: Tensor) -> Callable[..., Tensor]:
    return partial(compiled(c128.compressed_attention), offsets=offsets, ratio=RATIO)


def _flex(tiles: dict[str, int], offsets: Tensor) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (tokens,) = _PROBLEM.lengths

    def sees(batch: Tensor, head: Tensor, token: Tensor, key: Tensor) -> Tensor:
        in_window = (key <= token) & (token - key < WINDOW)
        return torch.where(key < tokens, in_window, key - tokens < (token + 1) // RATIO)

    mask = create_block_mask(sees, None, None, tokens, tokens + tokens // RATIO, DEVICE)

    options = {"block_mask": mask, "enable_gqa": True, "kernel_options": tiles}
    flex = compiled(lambda q, keys: flex_attention(q, keys, keys, **options))

    def attend(q: Tensor, kv: Tensor, entries: Tensor) -> Tensor:
        keys = torch.cat([kv, entries[: tokens // RATIO]])[None, None]
        return flex(q.transpose(0, 1)[None], keys)[0].transpose(0, 1)

    return attend


def _best_flex(trains: bool) -> Measurement:
    *larger, smallest = (partial(_attention, partial(_flex, x), trains) for x in _FLEX_TILES)
    measurements = [smallest()]
    for measure in larger:
        with contextlib.suppress(RuntimeError):  # Inductor's, for a tile that does not fit
            measurements.append(measure())
    return min(measurements, key=lambda measurement: measurement.us)
