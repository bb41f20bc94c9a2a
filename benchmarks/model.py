"""A training step of a transformers model of four layers with Flash's attention.

In `cases` it has a small MLP. The patched model takes packed documents, and the unpatched one a
single sequence, the longest multiple of 1,024 tokens that fits.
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
from benchmarks.measure import (
    Case,
    Measurement,
    is_warming_up,
    measured,
    median_us,
    not_finite,
    peak_gib,
)
from benchmarks.workloads import DEVICE, HEAVY, ON_GPU, SPARSE, lengths_of, offsets_of

_SMALL_MLP = {
    "vocab_size": 1024,
    "moe_intermediate_size": 256,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
}
_LONGEST = "one sequence"
_TINY = _SMALL_MLP | {"hc_sinkhorn_iters": 2}


def cases() -> Iterator[Case]:
    for work, workload, patched, checkpointed in [
        ("patched model", "ragged 16k", True, False),
        ("patched model, with gradient checkpointing", "ragged", True, True),
        ("unpatched model", _LONGEST, False, False),
        ("patched model", _LONGEST, True, False),
    ]:
        measure = partial(_measure, patched, workload, checkpointed)
        yield Case(work, workload, measure, warms_up=False)


def compiled_cases() -> Iterator[Case]:
    ours, eager = (partial(_measure_flash, is_compiled) for is_compiled in (True, False))
    yield Case("four Flash layers, each compiled", "ragged 16k", ours, {"ours, eager": eager})


def flash_model(**fields: Any) -> Any:
    """Four layers of Flash's sizes, heavily compressed and sparse in turn, with 16 experts."""
    from transformers import DeepseekV4Config, DeepseekV4ForCausalLM

    fields = {"n_routed_experts": 16} | SIZES | ({} if ON_GPU else _TINY) | fields
    config = DeepseekV4Config(
        num_hidden_layers=4,
        layer_types=[HEAVY, SPARSE] * 2,
        mlp_layer_types=["moe"] * 4,
        eos_token_id=None,
        **fields,
    )
    torch.manual_seed(0)
    with DEVICE:
        return DeepseekV4ForCausalLM(config).bfloat16()


def _model() -> Any:
    return flash_model(**_SMALL_MLP, use_cache=False).train()


def training_step(model: Any, lengths: list[int]) -> Callable[[], torch.Tensor]:
    ids = torch.randint(model.config.vocab_size, (1, sum(lengths)), device=DEVICE)
    positions = c128.positions(offsets_of(lengths), sum(lengths))[None].long()

    def step() -> torch.Tensor:
        model.zero_grad()
        loss = model(ids, position_ids=positions, labels=ids).loss
        loss.backward()
        return loss.detach()

    return step


def _measure(patched: bool, workload: str, checkpointed: bool) -> Measurement:
    lengths = [_longest() if ON_GPU else 128] if workload == _LONGEST else lengths_of(workload)
    gc.collect()  # the model with which the length was found
    model = c128.hf.patch(_model()) if patched else _model()
    if checkpointed:
        model.gradient_checkpointing_enable()
    step = training_step(model, lengths)
    torch.cuda.empty_cache()
    timed = measured(step, not_finite, 0, median_us)
    return replace(timed, peak_gib=peak_gib(step), figures={"tokens": sum(lengths)})


def _measure_flash(is_compiled: bool) -> Measurement:
    model, lengths = c128.hf.patch(flash_model(use_cache=False)), lengths_of("ragged 16k")
    if is_warming_up():  # the sides share the card's memory then
        del model.model.layers[2:]
    for layer in model.model.layers if is_compiled else []:
        layer.compile(dynamic=False)
    step = training_step(model, lengths)
    timed = measured(step, not_finite, 0, median_us)
    return replace(timed, peak_gib=peak_gib(step), figures={"tokens": sum(lengths)})


@cache
def _longest() -> int:
    model = _model()

    def overflows(length: int) -> bool:
        torch.cuda.empty_cache()
        try:
            training_step(model, [length])()
        except torch.OutOfMemoryError:
            return True
        return False

    lengths = range(1024, 2**15, 1024)
    return lengths[bisect.bisect(lengths, False, key=overflows) - 1]
