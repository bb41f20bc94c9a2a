"""Prints the versions and the backends, and checks a compiled jagged batch on this machine."""

import copy
import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

import c128_inductor as c128
from c128_inductor._config import SPARSE
from c128_inductor._explain import Call
from c128_inductor._ops.registry import Arguments, KernelOp, listeners
from c128_inductor.kernels.runtime import toolkit

# DeepSeek-V4-Flash's head sizes, with narrow projections to keep the check quick.
CONFIG = c128.nn.AttentionConfig(hidden_size=64, q_lora_rank=32, o_lora_rank=16)
OFFSETS = (0, 3, 133, 133, 400)


def check() -> bool:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    dtype = torch.bfloat16 if on_gpu else torch.float32

    print(f"{'c128_inductor':<16}{c128.__version__}")
    print(f"{'python':<16}{platform.python_version()}")
    for package in "torch", "triton", "tilelang", "apache-tvm-ffi", "transformers":
        print(f"{package:<16}{_version(package)}")
    print(f"{'nvcc':<16}{toolkit.why_missing() or toolkit.dotted(toolkit.version())}")
    print(f"{'device':<16}{torch.cuda.get_device_name() if on_gpu else 'cpu'}, {dtype}\n")
    torch.manual_seed(0)
    layer = c128.nn.CompressedAttention(CONFIG).to(device, dtype)
    x = torch.randn(OFFSETS[-1], CONFIG.hidden_size, device=device, dtype=dtype)
    offsets = torch.tensor(OFFSETS, device=device)
    print(f"A heavily compressed layer:\n{c128.explain(layer, x, offsets)}")
    print("\nA sparse layer, its cache, and the other ops:", *_other_calls(x, offsets), sep="\n")

    print("\nCompiling a layer for a jagged batch, forward and backward...", flush=True)
    error, allowed = _errors(layer, x)
    verdict = "ok" if error <= allowed else "FAILED"
    print(f"{verdict}: relative error {error:.1e} against fp64, with {allowed:.1e} allowed")
    return verdict == "ok"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _other_calls(x: Tensor, offsets: Tensor) -> list[Call]:
    """The backend that each remaining op would get.

    The ops run on the `torch` backend here, since their own kernels would take minutes to compile.
    """
    calls: dict[str, Call] = {}

    def note(op: KernelOp, arguments: Arguments) -> None:
        name, choice = op.kernel.name, op.kernel.choose(arguments.inputs)
        calls.setdefault(name, Call(name, choice.backend, choice.declined))

    layer = c128.nn.CompressedAttention(replace(CONFIG, layer_type=SPARSE)).to(x.device, x.dtype)
    cache, heads = c128.Cache(layer, 1, 1), x.unsqueeze(1)
    listeners.append(note)
    with c128.use_backend("torch"):
        layer(x[None, :8], return_indexer_loss=True)
        layer(x[:1], cache.extend([0], [1]), cache=cache)
        c128.jagged_attention(heads, heads, heads, offsets=offsets)
        c128.sparse_attention(heads, x, offsets.new_zeros(len(x), 1), offsets=offsets)
        c128.indexer_loss(heads, x, x[:, :1], None, heads, x, x[:, :1], ratio=1, offsets=offsets)
        c128.prepare_lens(offsets)
    listeners.remove(note)
    return list(calls.values())


def _errors(layer: torch.nn.Module, x: Tensor) -> tuple[float, float]:
    """The compiled layer's error, and twice that of the `torch` backend in eager mode."""
    double = copy.deepcopy(layer).double()
    ours = _results(torch.compile(_jagged, fullgraph=True), layer, x)
    with c128.use_backend("torch"):
        plain, exact = _results(_jagged, layer, x), _results(_jagged, double, x.double())
    error, plain_error = (float((y - exact).norm() / exact.norm()) for y in (ours, plain))
    return error, 2 * plain_error


def _jagged(layer: torch.nn.Module, x: Tensor, offsets: Tensor) -> Tensor:
    return layer(torch.nested.nested_tensor_from_jagged(x, offsets)).values()


def _results(forward: Callable[..., Tensor], layer: torch.nn.Module, x: Tensor) -> Tensor:
    """The output and the input's gradient, which together depend on every kernel."""
    x = x.detach().requires_grad_()
    y = forward(layer, x, torch.tensor(OFFSETS, device=x.device))
    return torch.cat([y, *torch.autograd.grad(y, x, x.detach())]).detach()
