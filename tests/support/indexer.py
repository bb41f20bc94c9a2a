"""Inputs for the indexer, and its loss beside the formula."""

import torch

import c128_inductor as c128
from tests.support import reference
from tests.support.harness import random_inputs

RATIO = 4


def indexer_inputs(rows, device, dtype, heads=8, channels=64, draw=torch.randn):
    shapes = {
        "index_q": (rows, heads, channels),
        "index_keys": (rows // RATIO + 2, channels),
        "weights": (rows, heads),
    }
    return {name: draw(shape).to(device, dtype) for name, shape in shapes.items()}


def small_integers(shape):
    """Scores made of these are exact in any order of the sums, and often tie."""
    return torch.randint(-1, 2, shape)


def attention_results(lengths, rows, indices, dtype, **sizes):
    """The constant arguments of the loss."""
    inputs = random_inputs(rows, indices.device, dtype, **sizes)
    q, kv, entries, sink, cos, sin = (
        inputs[n] for n in ("q", "kv", "values", "sink", "cos", "sin")
    )
    options = {"ratio": RATIO, "window": 8, "q_norm_eps": 1e-6}
    wide = (x.to(cos.dtype) for x in (q, kv, entries))
    lse = reference.attention(lengths, *wide, sink, cos, sin, indices, **options)[1]
    return {"indices": indices, "q": q, "entries": entries, "lse": lse, "cos": cos, "sin": sin}


def loss(offsets, index_q, index_keys, weights, *, cos, sin, **constants):
    options = {"ratio": RATIO, "offsets": offsets, "q_norm_eps": 1e-6, "rope": (cos, sin)}
    return c128.indexer_loss(index_q, index_keys, weights, **constants, **options)


def plain_loss(lengths, constants, **inputs):
    dtype = inputs["index_q"].dtype
    cast = {name: constants[name].to(dtype) for name in ("q", "entries")}
    return reference.indexer_loss(
        lengths, **inputs, **constants | cast, ratio=RATIO, q_norm_eps=1e-6
    )
