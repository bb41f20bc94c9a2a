"""A compiled training step of a Llama with SmolLM2-135M's sizes, on one row of packed documents.

Each side is the same model with another `attn_implementation`. flex_attention's block mask is made
beforehand, and the other sides make their masks within the step.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks.measure import (
    Case,
    Measurement,
    checked,
    is_warming_up,
    measured,
    median_us,
    on_torch_backend,
    peak_gib,
    relative_error,
    step,
)
from benchmarks.peers import block_mask_of
from benchmarks.workloads import DEVICE, ON_GPU, lengths_of, offsets_of, random

_WORKLOAD = "ragged 16k"
_CHECKED = 4  # the document whose logits are checked
_SIZES = {
    "vocab_size": 49152 if ON_GPU else 256,
    "hidden_size": 576 if ON_GPU else 72,
    "intermediate_size": 1536 if ON_GPU else 64,
    "num_hidden_layers": 30 if ON_GPU else 3,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def cases() -> Iterator[Case]:
    others = ["sdpa", "flex_attention"] if ON_GPU else ["sdpa"]  # flex has no backward on the CPU
    for workload in "ragged", _WORKLOAD:
        peers = {f"transformers, {name}": partial(_measure, name, workload) for name in others}
        yield Case("SmolLM2-135M, compiled", workload, partial(_measure, "c128", workload), peers)
    # In a group of its own, this compiles the kernels while the model's process traces a layer.
    work = "SmolLM2-135M, one attention's forward + backward"
    yield Case(work, _WORKLOAD, _measure_attention, group="kernels", section="ours")


def _measure_attention() -> Measurement:
    lengths = lengths_of(_WORKLOAD)
    heads, key_heads = _SIZES["num_attention_heads"], _SIZES["num_key_value_heads"]
    channels = _SIZES["hidden_size"] // heads
    inputs = [random(sum(lengths), count, channels) for count in (heads, key_heads, key_heads)]
    attend = partial(c128.jagged_attention, offsets=offsets_of(lengths), causal=True)
    run = partial(step, attend, inputs, torch.randn_like(inputs[0]))
    return checked(run, partial(on_torch_backend, run))


def _model(implementation: str) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    import c128_inductor.hf  # noqa: F401

    config = LlamaConfig(
        **_SIZES,
        max_position_embeddings=16384,
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation=implementation,
    )
    torch.manual_seed(0)
    with DEVICE:
        return LlamaForCausalLM(config).bfloat16().train()


def _measure(implementation: str, workload: str) -> Measurement:
    model, lengths = _model(implementation), lengths_of(workload)
    if is_warming_up():  # the sides share the card's memory then
        del model.model.layers[2:]
    compiled = partial(torch.compile, fullgraph=implementation == "c128", dynamic=False)
    for layer in model.model.layers:  # they share one graph
        layer.forward = compiled(layer.forward)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)

    ids = torch.randint(_SIZES["vocab_size"], (1, sum(lengths)), device=DEVICE)
    positions = c128.positions(offsets_of(lengths), sum(lengths))[None].long()
    mask = block_mask_of(lengths) if implementation == "flex_attention" else None
    document = slice(sum(lengths[:_CHECKED]), sum(lengths[: _CHECKED + 1]))

    def train() -> Tensor:
        model.zero_grad()
        outputs = model(ids, mask, position_ids=positions, labels=ids)
        outputs.loss.backward()
        return outputs.logits.detach()[:, document]

    @torch.no_grad()
    def error_of(logits: Tensor) -> float:
        """On one document, as a multiple of the error of eager attention on it alone."""
        if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
            return torch.nan
        eager = _model("eager")
        plain, exact = eager(ids[:, document]).logits, eager.float()(ids[:, document]).logits
        return relative_error([logits], [exact]) / relative_error([plain], [exact])

    timed = measured(train, error_of, 2, median_us)
    if is_warming_up():
        return timed
    return replace(timed, peak_gib=peak_gib(train), figures={"tokens": sum(lengths)})
