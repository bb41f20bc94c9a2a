"""SGLang's compressor and ours, on the plans of either planner. It takes Hopper and `sglang`."""

import importlib.util
from functools import partial

import pytest
import torch

from benchmarks import peers
from tests.support.paged import LAUNCHERS, RINGS, assert_follows_the_formats, columns
from tests.support.paged_reference import COMPRESS, DECODE, WRITE, valid

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("sglang") is None, reason="needs sglang"),
    pytest.mark.parametrize("ring", [ring for ring in RINGS if ring.ratio in (4, 128)], ids=str),
    pytest.mark.parametrize("launcher", LAUNCHERS),
]

# SGLang has no padding slot, and no sequence without a new token.
SEQUENCES = [(300, 300, 3), (640, 1, 0), (514, 131, 4), (129, 2, 1), (4, 3, 2)]


def both_plans(launcher, ring, device):
    """Ours, and SGLang's."""
    seq_lens, extend_lens, slots = (x.clone() for x in columns(SEQUENCES, 3, device))
    if launcher == "prefill":
        ours = ring.plan_prefill(SEQUENCES, device)
    else:
        ours, extend_lens = ring.plan_decode([(n, slot) for n, _, slot in SEQUENCES], device), None
    return ours, peers.sglang_plans(seq_lens, extend_lens, slots, ring.ratio, ring.ring_size)


def sglang_kernel(launcher, kv_buffer, kv_input, ape, *plans, overlap):
    out = kv_input.new_zeros(len(plans[0]), 512)
    kernel = peers.sglang_compressor(launcher, len(ape), kv_input.dtype)
    ape = torch.cat(ape.chunk(2, 1)) if overlap else ape
    torch.cuda.synchronize()  # it reads a plan before it awaits the kernel before it
    kernel(kv_buffer, kv_input, out, ape, *plans)
    return out


def test_the_planners_agree(fast_gpu, launcher, ring):
    def meaning(*plans):
        if launcher == "decode":
            return valid(DECODE, *plans)
        groups = [record if record[2] else record[:3] for record in valid(COMPRESS, plans[0])]
        return groups, valid(WRITE, plans[1])

    ours, theirs = both_plans(launcher, ring, fast_gpu)
    assert meaning(*ours) == meaning(*theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_both_kernels_follow_both_planners(fast_gpu, launcher, ring, dtype):
    rows = sum(new if launcher == "prefill" else 1 for _, new, _ in SEQUENCES)
    kv_buffer, kv_input, ape = ring.random_state(rows, fast_gpu, dtype, channels=512)
    for plans in both_plans(launcher, ring, fast_gpu):
        for kernel in LAUNCHERS[launcher], partial(sglang_kernel, launcher):
            state = kv_buffer.clone(), kv_input, ape.to(dtype)
            assert_follows_the_formats(launcher, state, plans, ring.overlap, kernel)
