"""Calls the Hopper kernels on small ragged batches, for compute-sanitizer to watch."""

from functools import partial

import torch

import c128_inductor as c128
from c128_inductor.kernels.common import pages
from tests.support import jagged, sparse
from tests.support.decode import Step
from tests.support.harness import SMALL, offsets_of, pipeline, random_indices, random_inputs, run
from tests.support.serving import SPARSE

LENGTHS, ROWS, BF16 = [37, 0, 129, 300], 470, torch.bfloat16


def results():
    offsets = offsets_of(LENGTHS, "cuda")
    for heads, channels in (12, 128), (64, 512):
        sizes = {"heads": heads, "channels": channels, "pairs": 32}
        inputs = random_inputs(ROWS, "cuda", BF16, **sizes)
        for indices in None, random_indices(ROWS, 3, "cuda", most=4):
            yield from run(partial(pipeline, offsets=offsets, indices=indices), inputs).values()
        step = Step([(1500, 1), (0, 0), (62, 3)], pages.FP8, "cuda", listed=heads == 12, **sizes)
        yield from step.decode("cuda").values()

    inputs = sparse.inputs_for(ROWS, ROWS, "cuda", BF16, heads=12, channels=576)
    indices = random_indices(ROWS, 70, "cuda", most=310)
    yield from run(
        partial(sparse.packed, LENGTHS, LENGTHS, indices, value_dim=512), inputs
    ).values()

    inputs = jagged.inputs_for(ROWS, ROWS, "cuda", BF16, channels=128)
    yield from run(partial(jagged.packed, LENGTHS, LENGTHS, causal=True), inputs).values()

    config = c128.nn.AttentionConfig(**SMALL, layer_type=SPARSE, train_indexer=True)
    layer = c128.nn.CompressedAttention(config).to("cuda", BF16)
    x = torch.randn(ROWS, config.hidden_size, device="cuda", dtype=BF16)
    yield from run(partial(layer, offsets=offsets, return_indexer_loss=True), {"x": x}).values()
    cache = c128.Cache(layer, max_sequences=2, max_tokens=ROWS)
    for counts in [300, 37], [1, 3]:
        yield layer(x[: sum(counts)], cache.extend([0, 1], counts), cache=cache)


with c128.use_backend("cuda"):
    assert all(result.isfinite().all() for result in results())
