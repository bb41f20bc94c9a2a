"""A training step of DeepSeek-V4-Flash's attention layer: its time and its peak memory."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

import c128_inductor as c128
from benchmarks import peers
from benchmarks.attention import Problem
from benchmarks.measure import Case, Measurement, compiled, floor_us, median_us, relative_error
from benchmarks.workloads import (
    CHANNELS,
    DEVICE,
    HEAVY,
    ON_GPU,
    SPARSE,
    SPARSE_RATIO,
    TOP,
    lengths_of,
    offsets_of,
    random,
)

# Where the layer differs from Flash's.
SIZES = (
    {} if ON_GPU else {"hidden_size": 64, "head_dim": CHANNELS, "q_lora_rank": 8, "o_lora_rank": 8}
)

# A result passes through a dozen roundings to bf16, and its gradient through as many again.
_TOLERANCE = 3e-2

Forward = Callable[[Tensor], Tensor]


def cases() -> Iterator[Case]:
    work = "layer, forward + backward"
    yield Case(
        work,
        "8k",
        partial(_step, "8k", _ours),
        "transformers, compiled",
        partial(_step, "8k", _transformers),
        needs=("transformers",),
        floor_us=_floor_us("8k"),
        min_ratio=10,
        max_gib=4.5,
    )
    yield Case(work, "128k", partial(_step, "128k", _ours), floor_us=_floor_us("128k"), max_gib=64)

    ours = partial(_step, "8k", _ours, SPARSE)
    for mode in "compiled", "eager":  # the faster of those that fit counts
        peer = partial(_step, "8k", partial(_transformers, compiled=mode == "compiled"), SPARSE)
        names = f"sparse {work}, beside {mode}", "8k"
        yield Case(*names, ours, f"transformers, {mode}", peer, ("transformers",), None, 5, 6)


def flash_layer(layer_type: str = HEAVY) -> c128.nn.CompressedAttention:
    with DEVICE:
        layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(layer_type=layer_type, **SIZES))
    for parameter in layer.parameters():
        if not parameter.any():
            nn.init.normal_(parameter)
    return layer.bfloat16()


def _floor_us(workload: str) -> float:
    with torch.device("meta"):
        layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**SIZES))
    weights = sum(parameter.numel() for parameter in layer.parameters())
    projections = floor_us(0, flops=6 * weights * sum(lengths_of(workload)))
    return projections + sum(Problem(workload).floor_us(backward) for backward in (False, True))


def _ours(layer: nn.Module, lengths: list[int]) -> tuple[nn.Module, Forward]:
    return layer, partial(compiled(layer), offsets=offsets_of(lengths))


def _transformers(
    layer: nn.Module, lengths: list[int], compiled: bool = True
) -> tuple[nn.Module, Forward]:
    (length,) = lengths
    return peers.transformers_layer(layer, SIZES, length, compiled)


def _step(
    workload: str,
    prepare: Callable[[nn.Module, list[int]], tuple[nn.Module, Forward]],
    layer_type: str = HEAVY,
) -> Measurement:
    """The peak counts all that is allocated: weights, input, output and their gradients too."""
    lengths, layer = lengths_of(workload), flash_layer(layer_type)
    module, forward = prepare(layer, lengths)
    x = random(sum(lengths), layer.config.hidden_size).requires_grad_()
    grad = torch.randn_like(x)

    def step(forward: Forward, module: nn.Module) -> list[Tensor]:
        y = forward(x)
        weights = [w for name, w in module.named_parameters() if "indexer" not in name]
        return [y.detach(), torch.autograd.grad(y, [x, *weights], grad)[0]]

    step(forward, module)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    us = median_us(partial(step, forward, module))
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None

    # Rounding changes which of two close entries is selected, so a sparse layer is checked on the
    # tokens that select all theirs. The rows of its ops check the rest.
    checked = TOP * SPARSE_RATIO if layer_type == SPARSE else len(x)
    grad[checked:] = 0
    results = [result[:checked] for result in step(forward, module)]
    with c128.use_backend("torch"):
        references = step(partial(layer, offsets=offsets_of(lengths)), layer)
    error = relative_error(results, [reference[:checked] for reference in references])
    return Measurement(us, error, _TOLERANCE, peak_gib)
