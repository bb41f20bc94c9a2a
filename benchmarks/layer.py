"""A training step of DeepSeek-V4-Flash's attention layer: its time and its peak memory."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

import c128_inductor as c128
from benchmarks import peers
from benchmarks.attention import Problem
from benchmarks.measure import (
    Case,
    Cost,
    Measurement,
    compiled,
    measured,
    median_us,
    on_torch_backend,
    peak_gib,
    relative_error,
)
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
_PEER = "transformers, compiled"

Forward = Callable[[Tensor], Tensor]


def cases() -> Iterator[Case]:
    work, peer = "layer, forward + backward", partial(_step, "8k", _transformers)
    yield Case(work, "8k", partial(_step, "8k", _ours), {_PEER: peer}, _costs("8k"))
    yield Case(work, "128k", partial(_step, "128k", _ours), {}, _costs("128k"), group="128k")


def sparse_cases() -> Iterator[Case]:
    ours, peer = (partial(_step, "8k", side, SPARSE) for side in (_ours, _transformers))
    yield Case("sparse layer, forward + backward, beside compiled", "8k", ours, {_PEER: peer})


def flash_layer(layer_type: str = HEAVY, **sizes: int) -> c128.nn.CompressedAttention:
    config = c128.nn.AttentionConfig(layer_type=layer_type, **SIZES | sizes)
    with DEVICE:
        layer = c128.nn.CompressedAttention(config)
    for parameter in layer.parameters():
        if not parameter.any():
            nn.init.normal_(parameter)
    return layer.bfloat16()


def _costs(workload: str) -> list[Cost]:
    with torch.device("meta"):
        layer = c128.nn.CompressedAttention(c128.nn.AttentionConfig(**SIZES))
    weights = sum(parameter.numel() for parameter in layer.parameters())
    projections = Cost(0, flops=6 * weights * sum(lengths_of(workload)))
    return [projections, *(Problem(workload).cost(backward) for backward in (False, True))]


def _ours(layer: nn.Module, lengths: list[int]) -> tuple[nn.Module, Forward]:
    return layer, partial(compiled(layer), offsets=offsets_of(lengths))


def _transformers(layer: nn.Module, lengths: list[int]) -> tuple[nn.Module, Forward]:
    (length,) = lengths
    return peers.transformers_layer(layer, SIZES, length)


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

    def step(forward: Forward, module: nn.Module, grad: Tensor) -> list[Tensor]:
        y = forward(x)
        weights = [w for name, w in module.named_parameters() if "indexer" not in name]
        return [y.detach(), torch.autograd.grad(y, [x, *weights], grad)[0]]

    # Rounding changes which of two close entries is selected, so a sparse layer is checked on the
    # tokens that select all theirs. The rows of its ops check the rest.
    checked = TOP * SPARSE_RATIO if layer_type == SPARSE else len(x)

    def error_of(_: object) -> float:
        masked = torch.cat([grad[:checked], torch.zeros_like(grad[checked:])])
        plain = partial(layer, offsets=offsets_of(lengths))
        results = step(forward, module, masked)
        references = on_torch_backend(step, plain, layer, masked)
        return relative_error(*([x[:checked] for x in side] for side in (results, references)))

    run = partial(step, forward, module, grad)
    return replace(measured(run, error_of, _TOLERANCE, median_us), peak_gib=peak_gib(run))
