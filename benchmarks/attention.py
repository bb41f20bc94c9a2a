"""Attention, forward and backward."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import c128_inductor as c128
from benchmarks import peers
from benchmarks.measure import Case, Measurement, checked, compiled, floor_us, median_us
from benchmarks.workloads import (
    CHANNELS,
    DEVICE,
    RATIO,
    ROTARY_CHANNELS,
    SPARSE_RATIO,
    STANDARD,
    TOP,
    WINDOW,
    lengths_of,
    offsets_of,
    query_key_pairs,
    random,
)

_EPS = 1e-6


@dataclass(frozen=True)
class Problem:
    workload: str
    heads: int = 64
    bare: bool = False  # without the query norm and the two rotations
    sparse: bool = False

    @property
    def lengths(self) -> list[int]:
        return lengths_of(self.workload)

    def inputs(self) -> dict[str, Any]:
        """The arguments of `compressed_attention`."""
        rows, ratio = sum(self.lengths), SPARSE_RATIO if self.sparse else RATIO
        inputs = {
            "q": random(rows, self.heads, CHANNELS),
            "kv": random(rows, CHANNELS),
            "entries": random(rows // ratio + 2, CHANNELS),
            "sink": random(self.heads, dtype=torch.float32),
            "offsets": offsets_of(self.lengths),
            "ratio": ratio,
            "window": WINDOW,
        }
        if self.sparse:
            indexer = random(rows, 8, 64), random(rows // ratio + 2, 64), random(rows, 8)
            inputs["indices"] = c128.index_topk(
                *indexer, TOP, ratio=ratio, offsets=inputs["offsets"]
            )
        if self.bare:
            return inputs
        angles = torch.rand(rows, ROTARY_CHANNELS // 2, device=DEVICE) * 2 * torch.pi
        return inputs | {"q_norm_eps": _EPS, "rope": (angles.cos(), angles.sin())}

    def floor_us(self, backward: bool) -> float:
        """Forward: 2 products, reading q and writing out. Backward: 5, and their gradients too."""
        products, tensors = (5, 4) if backward else (2, 2)
        width = self.heads * CHANNELS
        flops = products * 2 * width * query_key_pairs(self.lengths, self.sparse)
        return floor_us(tensors * sum(self.lengths) * width * torch.bfloat16.itemsize, flops)


def cases() -> Iterator[Case]:
    for work, heads, peer, targets in [
        ("forward", 64, "SGLang + FlashMLA", (2.0, 2.0, 1.5)),
        ("forward, H=128", 128, "SGLang + FlashMLA", (2.0, 2.0, 1.5)),
        ("forward, bare", 64, "FlashMLA", (1.3, 1.3, 1.05)),
        ("backward", 64, "cuDNN, bare", (2.0, 2.0, 1.8)),
    ]:
        for workload, target in zip(STANDARD, targets, strict=True):
            problem = Problem(workload, heads, bare=peer == "FlashMLA")
            yield beside(peer, f"attention {work}", problem, target)

    for work, backward in ("attention forward", False), ("attention backward", True):
        ragged = partial(ours, Problem("ragged"), backward)
        yield _case(f"{work}, H=16", Problem("ragged", 16), backward, "ours, H=64", ragged, 2.5)
        yield _case(work, Problem("2048x16"), backward, "ours, ragged", ragged, 1.0)


def beside(peer_name: str, work: str, problem: Problem, min_ratio: float) -> Case:
    backward, peer, needs = {
        "SGLang + FlashMLA": (False, _flashmla, ("sgl_kernel", "sglang")),
        "FlashMLA": (False, _flashmla, ("sgl_kernel",)),
        "cuDNN, bare": (True, _cudnn, ("cudnn", "cutlass")),
    }[peer_name]
    return _case(work, problem, backward, peer_name, partial(peer, problem), min_ratio, needs)


def _case(
    work: str,
    problem: Problem,
    backward: bool,
    peer_name: str,
    peer: Callable[[], Measurement],
    min_ratio: float,
    needs: tuple[str, ...] = (),
) -> Case:
    measure, floor = partial(ours, problem, backward), problem.floor_us(backward)
    return Case(work, problem.workload, measure, peer_name, peer, needs, floor, min_ratio)


def _reference(inputs: dict[str, Any]) -> Tensor:
    with c128.use_backend("torch"):
        return c128.compressed_attention(**inputs)


@cache
def ours(problem: Problem, backward: bool) -> Measurement:
    inputs, attend = problem.inputs(), compiled(c128.compressed_attention)
    if not backward:
        return checked(lambda: [attend(**inputs)], [_reference(inputs)])
    leaves = [inputs[name].requires_grad_() for name in ("q", "kv", "entries", "sink")]
    grad = torch.randn_like(inputs["q"])
    references = torch.autograd.grad(_reference(inputs), leaves, grad)
    run = partial(torch.autograd.grad, attend(**inputs), leaves, grad, retain_graph=True)
    return checked(run, references)


def _keys(problem: Problem, inputs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For a peer: all the keys, each token's list of them and its length, and the sinks."""
    lists = peers.key_lists(problem.lengths, inputs["ratio"], inputs.get("indices"))
    return torch.cat([inputs["kv"], inputs["entries"]]), *lists, inputs["sink"]


def _flashmla(problem: Problem) -> Measurement:
    inputs = problem.inputs()
    attend = peers.flashmla(*_keys(problem, inputs))
    if not problem.bare:
        attend = peers.within_sglang_norm_and_rope(attend, _EPS, *inputs["rope"])
    return checked(lambda: [attend(inputs["q"])], [_reference(inputs)], median_us)


def _cudnn(problem: Problem) -> Measurement:
    inputs = replace(problem, bare=True).inputs()
    q, grad = inputs["q"], torch.randn_like(inputs["q"])
    # It takes the log-sum-exp of the keys alone, and adds the sink itself.
    _, lse = c128.compressed_attention(**inputs | {"sink": None}, return_lse=True)
    leaf = q.detach().requires_grad_()
    out = _reference(inputs | {"q": leaf})
    references = torch.autograd.grad(out, leaf, grad)
    backward = peers.cudnn_backward(*_keys(problem, inputs))
    return checked(partial(backward, q, out.detach(), lse, grad), references, median_us)
