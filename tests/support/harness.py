"""Makes inputs, runs a function with its backward, and judges the results."""

import contextlib
import copy
import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import c128_inductor as c128
from tests.support import reference
from tests.support.accuracy import assert_accurate

ROOT = Path(__file__).parents[2]

# The smallest sizes that every backend serves.
HEADS, CHANNELS, PAIRS = 8, 128, 32
OPTIONS = {"ratio": 128, "window": 128, "q_norm_eps": 1e-6}
SMALL = {
    "hidden_size": 64,
    "num_attention_heads": HEADS,
    "head_dim": CHANNELS,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "partial_rotary_factor": 2 * PAIRS / CHANNELS,
    "index_n_heads": 16,
    "index_head_dim": 64,
    "index_topk": 8,
}
CONSTANTS = ("cos", "sin")
PER_TOKEN = ("q", "kv", "values", "score", "cos", "sin")


def offsets_of(lengths, device, dtype=torch.int64):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=dtype)


def random_inputs(rows, device, dtype, *, heads=HEADS, channels=CHANNELS, pairs=PAIRS, ratio=128):
    """The inputs of `pipeline`. As in a model, the small ones are never narrower than fp32."""
    wide = torch.promote_types(dtype, torch.float32)
    angles = torch.rand(rows, pairs, device=device, dtype=wide) * 6
    shapes = {
        "q": (heads, channels),
        "kv": (channels,),
        "values": (channels,),
        "score": (channels,),
    }
    return {
        **{name: torch.randn(rows, *s, device=device, dtype=dtype) for name, s in shapes.items()},
        "ape": torch.randn(ratio, channels, device=device, dtype=wide),
        "sink": torch.randn(heads, device=device, dtype=wide),
        "cos": angles.cos(),
        "sin": angles.sin(),
    }


def random_indices(rows, k, device, most=20):
    """In no order, with -1 among them, and with entries that their token cannot see."""
    return (torch.rand(rows, most + 1).argsort()[:, :k] - 1).to(device, torch.int32)


def pick(inputs, *names):
    return {name: inputs[name] for name in names}


def pipeline(q, kv, values, score, ape, sink, cos, sin, offsets=None, **options):
    """Both ops with every option, in any form of a batch."""
    entries = c128.compress(values, score, ape, offsets=offsets)
    options = {"sink": sink, "rope": (cos, sin), "return_lse": True, **OPTIONS, **options}
    return c128.compressed_attention(q, kv, entries, offsets=offsets, **options)


def plain_pipeline(lengths, q, kv, values, score, ape, sink, cos, sin, **options):
    entries = reference.compress(lengths, values, score, ape)
    return reference.attention(lengths, q, kv, entries, sink, cos, sin, **OPTIONS | options)


def gradient_like(x):
    """Random, but the same for every call and exact in every dtype."""
    generator = torch.Generator(x.device).manual_seed(x.dim())
    return torch.randint(-64, 65, x.shape, generator=generator, device=x.device).to(x.dtype) / 32


def run(function, inputs, gradient=gradient_like):
    """The results of `function(**inputs)`, as "out" and "lse", and each input's gradient."""
    leaves = {name: x.detach().requires_grad_(name not in CONSTANTS) for name, x in inputs.items()}
    results = function(**leaves)
    results = results if isinstance(results, tuple) else (results,)
    torch.autograd.backward(results, [gradient(x) for x in results])
    named = {name: x.detach() for name, x in zip(("out", "lse"), results, strict=False)}
    return named | {name: x.grad for name, x in leaves.items() if x.requires_grad}


def small_layer(target, **fields):
    config = c128.nn.AttentionConfig(**SMALL | fields)
    return c128.nn.CompressedAttention(config).to(target.device, target.dtype)


def random_tokens(rows, target):
    return torch.randn(rows, SMALL["hidden_size"], device=target.device, dtype=target.dtype)


def run_layer(layer, function, x, gradient=gradient_like):
    """`run`, with the gradients of the layer's parameters."""
    layer.zero_grad()
    results = run(lambda x: function(x), {"x": x}, gradient)
    gradients = {name: parameter.grad for name, parameter in layer.named_parameters()}
    return results | {name: grad for name, grad in gradients.items() if "indexer" not in name}


def assert_matches(function, plain, inputs):
    """`function` and its gradients are right, for the dtypes of `inputs`."""
    assert_results_match(run(function, inputs), plain, inputs)


def assert_results_match(ours, plain, inputs):
    exact = run(plain, {name: x.double() for name, x in inputs.items()})
    if all(x.dtype == torch.float64 for x in inputs.values()):
        torch.testing.assert_close(ours, exact)
    else:
        assert_accurate(ours, run(plain, inputs), exact)


def assert_layer_matches(ours, layer, lengths, x):
    """`ours` is as good as the layer run in eager mode on the `torch` backend, packed."""
    offsets, double = offsets_of(lengths, x.device), copy.deepcopy(layer).double()
    with c128.use_backend("torch"):
        plain = run_layer(layer, partial(layer, offsets=offsets), x)
        exact = run_layer(double, partial(double, offsets=offsets), x.double())
    assert_accurate(ours, plain, exact)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS wants a setting at start-up
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def spy(module, name):
    """A context in which the calls of a function are counted."""
    return mock.patch.object(module, name, wraps=getattr(module, name))


def checkout_environment():
    """For a new interpreter that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    threads = str(torch.get_num_threads())  # which sets the order of a product's sums
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": threads}


def python(*arguments, **environment):
    environment = checkout_environment() | environment
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
