"""A training step of a transformers model: four layers with Flash's attention and a small MLP.

The patched model takes `ragged`, packed. The unpatched one takes a single sequence, the longest
multiple of 1,024 tokens that fits.
"""

import bisect
from collections.abc import Callable
from typing import Any

import torch

import c128_inductor as c128
from benchmarks.layer import SIZES
from benchmarks.measure import median_us
from benchmarks.workloads import DEVICE, HEAVY, ON_GPU, SPARSE, lengths_of, offsets_of

_VOCABULARY = 1024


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


def _report(name: str, model: Any, lengths: list[int]) -> None:
    step = _step(model, lengths)
    torch.cuda.empty_cache()
    if not step().isfinite():
        raise FloatingPointError("the loss is not finite")
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    time = f"{median_us(step) / 1e3:.0f} ms"
    memory = f" in {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if ON_GPU else ""
    print(f"{name}, {sum(lengths)} tokens in {len(lengths)} sequences: {time}{memory}", flush=True)


def _longest(model: Any) -> int:
    def overflows(length: int) -> bool:
        torch.cuda.empty_cache()
        try:
            _step(model, [length])()
        except torch.OutOfMemoryError:
            return True
        return False

    lengths = range(1024, 2**15, 1024)
    return lengths[bisect.bisect(lengths, False, key=overflows) - 1]


def main() -> None:
    print(f"on {torch.cuda.get_device_name() if ON_GPU else 'the CPU, at tiny sizes'}")
    model = _model()
    _report("patched", c128.hf.patch(model), lengths_of("ragged"))
    model.gradient_checkpointing_enable()
    _report("patched, with gradient checkpointing", model, lengths_of("ragged"))
    model.gradient_checkpointing_disable()
    c128.hf.unpatch(model)
    lengths = [_longest(model) if ON_GPU else 128]
    _report("unpatched", model, lengths)
    _report("patched", c128.hf.patch(model), lengths)


if __name__ == "__main__":
    main()
