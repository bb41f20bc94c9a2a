"""The benchmark's parts, in the order in which they are timed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import (
    attention,
    compress,
    context,
    cpu,
    decode,
    indexer,
    jagged,
    latent,
    layer,
    llama,
    model,
    package,
    paged,
    portable,
    serving,
    startup,
    variants,
)
from benchmarks.measure import Case


class Part(NamedTuple):
    cases: Callable[[], Iterator[Case]]
    section: str  # of `report.SECTIONS`


PARTS = {
    "attention": Part(attention.cases, "kernels"),
    "sparse": Part(attention.sparse_cases, "kernels"),
    "latent": Part(latent.cases, "kernels"),
    "indexer": Part(indexer.cases, "kernels"),
    "loss": Part(indexer.loss_cases, "kernels"),
    "jagged": Part(jagged.cases, "kernels"),
    "variants": Part(variants.cases, "kernels"),
    "decode": Part(decode.cases, "kernels"),
    "compress": Part(compress.cases, "kernels"),
    "paged": Part(paged.cases, "kernels"),
    "fused": Part(attention.fused_cases, "fused"),
    "cache": Part(decode.cache_cases, "fused"),
    "layer": Part(layer.cases, "layer"),
    "sparse-layer": Part(layer.sparse_cases, "layer"),
    "ratio-1": Part(indexer.ratio_1_cases, "ours"),
    "package": Part(package.cases, "ours"),
    "portable": Part(portable.cases, "ours"),
    "context": Part(context.cases, "context"),
    "cpu": Part(cpu.cases, "cpu"),
    "model": Part(model.cases, "model"),
    "glm": Part(latent.model_cases, "model"),
    "llama": Part(llama.cases, "model"),
    "host": Part(serving.host_cases, "serving"),
    "steps": Part(serving.step_cases, "serving"),
    "generate": Part(serving.generate_cases, "serving"),
    "training": Part(model.compiled_cases, "model"),
    "startup": Part(startup.cases, "ours"),
}
