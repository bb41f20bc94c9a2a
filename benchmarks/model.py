"""A training step of a transformers model: four layers with Flash's attention and a small MLP.

The patched model takes `ragged`, packed. The unpatched one takes a single sequence, the longest
multiple of 1,024 tokens that fits.
"""

import bisect
import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

import c128_inductor as c128
from benchmarks.layer import SIZES
from benchmarks.measure import Case, Measurement, measured, median_us, not_finite, peak_gib
from benchmarks.workloads import DEVICE, HEAVY, ON_GPU, SPARSE, lengths_of, offsets_of

_VOCABULARY = 1024


def cases() -> Iterator[Case]:
    for work, workload, patched, checkpointed in [
        ("patched model", "ragged", True, False),
        ("patched model, with gradient checkpointing", "ragged", True, True),
        ("unpatched model", "one sequence", False, False),
        ("patched model", "one sequence", True, False),
    ]:
        measure = partial(_measure, patched, workload == "ragged", checkpointed)
        yield Case(work, workload, measure, warms_up=False)


def _model() -> Any:
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    config = DeepseekV4Config(
        vocab_size=_VOCABULARY,
        num_hidden_layers=4,
        layer_types=[HEAVY, SPARSE] * 2,
        mlp_layer_types=["moe"] * 4,
        moe_intermediate_size=256,
        n_routed_experts=2,
        num_experts_per_tok=1,
        use_cache=False,
        **SIZES,
    )
    torch.manual_seed(0)
    with DEVICE:
        return DeepseekV4ForCausalLM(config).bfloat16().train()


def _step(model: Any, lengths: list[int]) -> Callable[[], torch.Tensor]:
    ids = torch.randint(_VOCABULARY, (1, sum(lengths)), device=DEVICE)
    positions = c128.positions(offsets_of(lengths), sum(lengths))[None].long()

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = model(ids, position_ids=positions, labels=ids).loss
        loss.backward()
        return loss.detach()

    return step


def _measure(patched: bool, packed: bool, checkpointed: bool) -> Measurement:
    lengths = lengths_of("ragged") if packed else [_longest() if ON_GPU else 128]
    gc.collect()  # the model with which the length was found
    model = c128.hf.patch(_model()) if patched else _model()
    if checkpointed:
        model.gradient_checkpointing_enable()
    step = _step(model, lengths)
    torch.cuda.empty_cache()
    timed = measured(step, not_finite, 0, median_us)
    return replace(timed, peak_gib=peak_gib(step), figures={"tokens": sum(lengths)})


@cache
def _longest() -> int:
    model = _model()

    def overflows(length: int) -> bool:
        torch.cuda.empty_cache()
        try:
            _step(model, [length])()
        except torch.OutOfMemoryError:
            return True
        return False

    lengths = range(1024, 2**15, 1024)
    return lengths[bisect.bisect(lengths, False, key=overflows) - 1]
