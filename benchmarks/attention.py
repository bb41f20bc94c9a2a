"""Compressed and sparse attention, forward and backward."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import Case, Cost, Measurement, checked, compiled, on_torch_backend
from benchmarks.workloads import (
    CHANNELS,
    DEVICE,
    RATIO,
    ROTARY_CHANNELS,
    SPARSE_RATIO,
    STANDARD,
    WINDOW,
    lengths_of,
    offsets_of,
    query_key_pairs,
    random,
    random_selection,
)

_EPS = 1e-6
_LEAVES = "q", "kv", "entries", "sink"


@dataclass(frozen=True)
class Problem:
    workload: str
    heads: int = 64
    ratio: int = RATIO  # below 128, each token lists its entries
    bare: bool = True  # without the query norm and the two rotations

    @property
    def lengths(self) -> list[int]:
        return lengths_of(self.workload)

    def inputs(self) -> dict[str, Any]:
        """The arguments of `compressed_attention`."""
        rows, ratio = sum(self.lengths), self.ratio
        inputs = {
            "q": random(rows, self.heads, CHANNELS),
            "kv": random(rows, CHANNELS),
            "entries": random(rows // ratio + 2, CHANNELS),
            "sink": random(self.heads, dtype=torch.float32),
            "offsets": offsets_of(self.lengths),
            "ratio": ratio,
            "window": WINDOW,
        }
        if ratio != RATIO:
            inputs["indices"] = random_selection(self.lengths, ratio)
        if self.bare:
            return inputs
        angles = torch.rand(rows, ROTARY_CHANNELS // 2, device=DEVICE) * 2 * torch.pi
        return inputs | {"q_norm_eps": _EPS, "rope": (angles.cos(), angles.sin())}

    def cost(self, backward: bool) -> Cost:
        """Forward: 2 products, reading q and writing out. Backward: 5, and their gradients too."""
        products, tensors = (5, 4) if backward else (2, 2)
        width = self.heads * CHANNELS
        flops = products * 2 * width * query_key_pairs(self.lengths, self.ratio)
        return Cost(tensors * sum(self.lengths) * width * torch.bfloat16.itemsize, flops)


def cases() -> Iterator[Case]:
    yield from _bare("attention", [Problem(workload) for workload in STANDARD])


def sparse_cases() -> Iterator[Case]:
    problems = [Problem(workload, ratio=SPARSE_RATIO) for workload in STANDARD]
    yield from _bare("sparse attention", problems)
    yield from _bare("ratio 1 attention", [Problem(name, ratio=1) for name in ("8k", "32k")])
    first = problems[0]
    yield Case(
        "sparse attention backward, bare, deterministic",
        first.workload,
        partial(_our_deterministic_backward, first),
        {"cuDNN, deterministic": partial(_cudnn_backward, first, deterministic=True)},
        [first.cost(backward=True)],
    )


def fused_cases() -> Iterator[Case]:
    """With the query norm and both rotations, for which no peer has a backward."""
    for name, suffix, heads, ratio, workloads, trains in [
        ("attention", "", 64, RATIO, (*STANDARD, "2048x16"), True),
        ("attention", ", H=128", 128, RATIO, STANDARD, False),
        ("attention", ", H=16", 16, RATIO, ("ragged",), True),
        ("sparse attention", "", 64, SPARSE_RATIO, ("8k", "ragged"), True),
    ]:
        for workload in workloads:
            problem = Problem(workload, heads, ratio, bare=False)
            # FlashMLA takes heads in multiples of 64.
            pipeline = {"SGLang + FlashMLA": partial(_flashmla, problem)} if heads >= 64 else {}
            yield _case(f"{name} forward{suffix}", problem, False, pipeline)
            if trains:
                yield _case(f"{name} backward{suffix}", problem, True, {})


def _bare(name: str, problems: list[Problem]) -> Iterator[Case]:
    for problem in problems:
        sides = {"cuDNN": partial(_cudnn, problem), "FlashMLA": partial(_flashmla, problem)}
        yield _case(f"{name} forward, bare", problem, False, sides)
    for problem in problems:
        sides = {"cuDNN": partial(_cudnn_backward, problem)}
        yield _case(f"{name} backward, bare", problem, True, sides)


def _case(
    work: str, problem: Problem, backward: bool, sides: dict[str, Callable[[], Measurement]]
) -> Case:
    ours = partial(_our_backward if backward else _our_forward, problem)
    group = "" if problem.bare else "backward" if backward else "forward"
    return Case(work, problem.workload, ours, sides, [problem.cost(backward)], group)


def _forward(inputs: dict[str, Any]) -> list[Tensor]:
    return [c128.compressed_attention(**inputs)]


def _backward(
    inputs: dict[str, Any], grad: Tensor, attend: Callable[..., Tensor] = c128.compressed_attention
) -> Callable[[], tuple[Tensor, ...]]:
    """Runs the forward, and returns its backward."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in _LEAVES}
    out = attend(**inputs | leaves)
    return partial(torch.autograd.grad, out, list(leaves.values()), grad, retain_graph=True)


def _reference_gradients(inputs: dict[str, Any], grad: Tensor) -> tuple[Tensor, ...]:
    with c128.use_backend("torch"):
        return _backward(inputs, grad)()


def _our_forward(problem: Problem) -> Measurement:
    inputs, attend = problem.inputs(), compiled(c128.compressed_attention)
    return checked(lambda: [attend(**inputs)], partial(on_torch_backend, _forward, inputs))


def _our_backward(problem: Problem) -> Measurement:
    inputs = problem.inputs()
    grad = torch.randn_like(inputs["q"])
    run = _backward(inputs, grad, compiled(c128.compressed_attention))
    return checked(run, partial(_reference_gradients, inputs, grad))


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Without PyTorch's filling of new tensors with NaN, which the peer does not pay for."""
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _our_deterministic_backward(problem: Problem) -> Measurement:
    inputs = problem.inputs()
    grad = torch.randn_like(inputs["q"])
    with _deterministic():
        backward = _backward(inputs, grad)
    return checked(_deterministic()(backward), partial(_reference_gradients, inputs, grad))


def _keys(problem: Problem, inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a peer: all the keys, each token's list of them and its length, and the sinks."""
    lists = peers.key_lists(problem.lengths, problem.ratio, inputs.get("indices"))
    return torch.cat([inputs["kv"], inputs["entries"]]), *lists, inputs["sink"]


def _flashmla(problem: Problem) -> Measurement:
    inputs = problem.inputs()
    attend = peers.flashmla(*_keys(problem, inputs))
    if not problem.bare:
        attend = peers.within_sglang_norm_and_rope(attend, _EPS, *inputs["rope"])
    return checked(lambda: [attend(inputs["q"])], partial(_forward, inputs))


def _cudnn(problem: Problem) -> Measurement:
    inputs = problem.inputs()
    run = partial(peers.cudnn_forward, inputs["q"], *_keys(problem, inputs))
    return checked(run, partial(_forward, inputs))


def _cudnn_backward(problem: Problem, deterministic: bool = False) -> Measurement:
    inputs = problem.inputs()
    grad = torch.randn_like(inputs["q"])

    def reference() -> list[Tensor]:
        dq, dkv, dentries, _ = _backward(inputs, grad)()
        return [dq, torch.cat([dkv, dentries])]

    run = peers.cudnn_backward(inputs["q"], *_keys(problem, inputs), grad, deterministic)
    return checked(run, reference)
