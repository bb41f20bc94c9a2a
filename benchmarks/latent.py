"""Latent sparse attention, as in DeepSeek-V3.2 and GLM-5: the op, and a model of one layer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import (
    Case,
    Cost,
    Measurement,
    checked,
    compiled,
    measured,
    median_us,
    not_finite,
    peak_gib,
    steady_us,
)
from benchmarks.model import training_step
from benchmarks.workloads import (
    CHANNELS,
    DEVICE,
    ON_GPU,
    ROTARY_CHANNELS,
    TOP,
    lengths_of,
    offsets_of,
    random,
    random_selection,
)

_HEADS, _KEY_CHANNELS, _TOP = 64, CHANNELS + ROTARY_CHANNELS, 4 * TOP

# Where the model differs from GLM-5's.
_SIZES = {"vocab_size": 1024, "num_hidden_layers": 1, "use_cache": False}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "q_lora_rank": 8, "kv_lora_rank": 8}

Run = Callable[[], list[Tensor]]
Side = Callable[[list[Tensor], Tensor | None], Run]


def cases() -> Iterator[Case]:
    for direction, backward in ("forward", False), ("backward", True):
        work = f"latent attention {direction}"
        for workload in "8k", "32k":
            ours, peer = (partial(_measure, x, workload, backward) for x in (_ours, _cudnn))
            costs = [_cost(workload, backward)]
            yield Case(work, workload, ours, {"cuDNN": peer}, costs)
            shuffled = partial(ours, is_shuffled=True)
            sides = shuffled, {"ours, sorted": ours}
            yield Case(f"{work}, lists shuffled", workload, *sides, costs, section="ours")


def model_cases() -> Iterator[Case]:
    for workload in "8k", "16k", "64k":
        ours, plain = (partial(_measure_model, workload, x) for x in (True, False))
        others = {} if workload == "64k" else {"transformers": plain}
        yield Case("a GLM-5 layer", workload, ours, others, warms_up=False)


def _cost(workload: str, backward: bool) -> Cost:
    (rows,) = lengths_of(workload)
    pairs = int(torch.arange(1, rows + 1).clamp(max=_TOP).sum())
    of_keys, of_values = (3, 2) if backward else (1, 1)
    return Cost(0, 2 * pairs * _HEADS * (of_keys * _KEY_CHANNELS + of_values * CHANNELS))


def _ours(inputs: list[Tensor], grad: Tensor | None, is_compiled: bool = True) -> Run:
    """The forward, or with `grad` the backward alone."""
    q, kv, indices, sink = inputs
    leaves = [x.detach().requires_grad_(grad is not None) for x in (q, kv)]
    function = compiled(c128.sparse_attention) if is_compiled else c128.sparse_attention
    options = {"offsets": offsets_of([len(q)]), "value_dim": CHANNELS, "sink": sink}
    attend = partial(function, *leaves, indices, **options)
    if grad is None:
        return lambda: [attend()]
    out = attend()
    return lambda: list(torch.autograd.grad(out, leaves, grad, retain_graph=True))


def _cudnn(inputs: list[Tensor], grad: Tensor | None) -> Run:
    q, kv, indices, sink = inputs
    arguments = q, kv, indices, (indices >= 0).sum(1).int(), sink
    if grad is None:
        return partial(peers.cudnn_forward, *arguments)
    return peers.cudnn_backward(*arguments, grad, deterministic=False)


def _measure(side: Side, workload: str, backward: bool, is_shuffled: bool = False) -> Measurement:
    (rows,) = lengths = lengths_of(workload)
    q, kv = random(rows, _HEADS, _KEY_CHANNELS), random(rows, _KEY_CHANNELS)
    indices, sink = random_selection(lengths, 1, _TOP), random(_HEADS, dtype=torch.float32)
    if is_shuffled:  # with the -1s still last, as a top-k leaves them
        order = torch.rand(indices.shape, device=DEVICE).masked_fill_(indices < 0, 1).argsort()
        indices = indices.gather(1, order)
    inputs = [q, kv, indices, sink]
    grad = random(rows, _HEADS, CHANNELS) if backward else None

    def reference() -> list[Tensor]:
        with c128.use_backend("triton" if ON_GPU else "torch"):
            return _ours(inputs, grad, is_compiled=False)()

    return checked(side(inputs, grad), reference, steady_us)


def _measure_model(workload: str, is_patched: bool) -> Measurement:
    from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

    sizes: dict[str, Any] = _SIZES | ({} if ON_GPU else _TINY)
    with DEVICE:
        model = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**sizes)).bfloat16().train()
    step = training_step(c128.hf.patch(model) if is_patched else model, lengths_of(workload))
    return replace(measured(step, not_finite, 0, median_us), peak_gib=peak_gib(step))
