"""The paged compressor. Each side is given `out`, and plans that its own planner has made."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.compress import LAYERS, MOST_TOKENS, NAMES
from benchmarks.measure import Case, Cost, Measurement, checked, compiled, replayed_us
from benchmarks.workloads import CHANNELS, DEVICE, RATIO, lengths_of, random

Layer = tuple[Tensor, Tensor, Tensor, Tensor]  # kv_buffer, kv_input, ape, out

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "prefill": c128.compress_prefill,
    "decode": c128.compress_decode,
}


class Call(NamedTuple):
    """A prefill of whole sequences, or a decode of their last tokens."""

    launcher: str
    lengths: list[int]
    dtype: torch.dtype

    @property
    def tokens(self) -> int:
        return sum(self.lengths) if self.launcher == "prefill" else len(self.lengths)

    def moved_bytes(self) -> int:
        if self.launcher == "prefill":
            entries = sum(length // RATIO for length in self.lengths)
            stored = self.tokens - entries * RATIO
        else:
            entries, stored = sum(length % RATIO == 0 for length in self.lengths), self.tokens
        return (entries * (2 * RATIO + 1) + 4 * stored) * CHANNELS * self.dtype.itemsize

    def sequences(self) -> tuple[Tensor, Tensor]:
        """`seq_lens` and `slots`."""
        seq_lens = torch.tensor(self.lengths, device=DEVICE)
        return seq_lens, torch.arange(len(seq_lens), device=DEVICE)

    def layers(self, plans: list[Tensor]) -> list[Layer]:
        new = partial(random, dtype=self.dtype)
        return [
            (
                new(len(self.lengths), RATIO, 2 * CHANNELS),
                new(self.tokens, 2 * CHANNELS),
                new(RATIO, CHANNELS),
                new(len(plans[0]), CHANNELS).zero_(),
            )
            for _ in range(LAYERS)
        ]


def cases() -> Iterator[Case]:
    for dtype, name in NAMES.items():
        for workload in "ragged", "64k":
            lengths = [min(length, MOST_TOKENS) for length in lengths_of(workload)]
            call = Call("prefill", lengths, dtype)
            yield _case(f"compress_prefill, {name}", workload, call)
    states = {"no group closes": RATIO + 1, "every group closes": 2 * RATIO}
    for state, batch in itertools.product(states, (1, 64, 256)):
        call = Call("decode", [states[state]] * batch, torch.bfloat16)
        yield _case(f"compress_decode, {state}", f"batch {batch}", call)


def _case(work: str, workload: str, call: Call) -> Case:
    sides = partial(_ours, call), {"SGLang": partial(_sglang, call)}
    return Case(work, workload, *sides, [Cost(call.moved_bytes())], group=call.launcher)


def _run_layers(launcher: str, layers: list[Layer], plans: list[Tensor]) -> None:
    for *state, out in layers:
        _FUNCTIONS[launcher](*state, *plans, out=out)


def _measure(
    call: Call, plans: list[Tensor], run_layers: Callable[[list[Layer], list[Tensor]], None]
) -> Measurement:
    """Checks the first layer's entries and buffer. A call that is repeated changes neither."""
    layers = call.layers(plans)
    kv_buffer, kv_input, ape, out = (x.clone() for x in layers[0])
    with c128.use_backend("torch"):
        _run_layers(call.launcher, [(kv_buffer, kv_input, ape, out)], plans)

    def run() -> list[Tensor]:
        run_layers(layers, plans)
        return [layers[0][-1], layers[0][0]]

    return checked(run, lambda: [out, kv_buffer], replayed_us, LAYERS, call.dtype)


def _ours(call: Call) -> Measurement:
    seq_lens, slots = call.sequences()
    if call.launcher == "prefill":
        plans = [*c128.plan_prefill(seq_lens, seq_lens, slots, num_tokens=call.tokens)]
    else:
        plans = [c128.plan_decode(seq_lens, slots)]
    return _measure(call, plans, partial(compiled(_run_layers), call.launcher))


def _sglang(call: Call) -> Measurement:
    seq_lens, slots = call.sequences()
    extend_lens = seq_lens if call.launcher == "prefill" else None
    kernel = peers.sglang_compressor(call.launcher, RATIO, call.dtype)

    def run_layers(layers: list[Layer], plans: list[Tensor]) -> None:
        for kv_buffer, kv_input, ape, out in layers:
            kernel(kv_buffer, kv_input, out, ape, *plans)

    return _measure(
        call, peers.sglang_plans(seq_lens, extend_lens, slots, RATIO, RATIO), run_layers
    )
