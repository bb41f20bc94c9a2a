"""What only the Hopper attention kernels do: tiles, runs and passes."""

import contextlib
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from c128_inductor.kernels.attention.compressed import cuda as hopper
from tests.support.harness import (
    ROOT,
    assert_matches,
    assert_same_bits,
    checkout_environment,
    deterministic,
    offsets_of,
    pipeline,
    plain_pipeline,
    random_indices,
    random_inputs,
    run,
)


def check(lengths, device, **sizes):
    inputs = random_inputs(sum(lengths), device, torch.bfloat16, **sizes)
    ours = partial(pipeline, offsets=offsets_of(lengths, device))
    assert_matches(ours, partial(plain_pipeline, lengths), inputs)
    assert_same_bits(run(ours, inputs), run(ours, inputs))


@pytest.mark.parametrize("scratch_bytes", [1, 1 << 22])
def test_the_backward_may_take_many_passes(fast_gpu, monkeypatch, scratch_bytes):
    monkeypatch.setattr(hopper, "_SCRATCH_BYTES", scratch_bytes)
    check([700, 3, 0, 1500], fast_gpu)


def test_a_run_may_hold_many_sequences(fast_gpu):
    check([1, 16, 7, 0] * 30 + [300], fast_gpu)


def test_an_entry_may_be_summed_over_more_runs_than_a_warp_has_threads(fast_gpu):
    check([5000], fast_gpu)


@pytest.mark.parametrize("heads", [1, 3, 24, 96])
def test_a_tile_may_end_inside_a_token(fast_gpu, heads):
    check([130, 1, 400], fast_gpu, heads=heads)


def test_listed_entries_may_take_many_passes(fast_gpu, monkeypatch):
    monkeypatch.setattr(hopper, "_SCRATCH_BYTES", 1)
    lengths, indices = [700, 3, 400], random_indices(1103, 4, fast_gpu, most=6)
    ours = partial(pipeline, offsets=offsets_of(lengths, fast_gpu), indices=indices)
    inputs = random_inputs(1103, fast_gpu, torch.bfloat16)
    for mode in contextlib.nullcontext, deterministic:
        with mode():
            assert_matches(ours, partial(plain_pipeline, lengths, indices=indices), inputs)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_memory_outside_the_tensors_is_touched(fast_gpu):
    # Without the cache each tensor is an allocation of its own, whose ends the tool can see.
    command = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "env"]
    command += [
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1",
        sys.executable,
        "-m",
        "tests.support.small_calls",
    ]
    options = {"cwd": ROOT, "env": checkout_environment(), "timeout": 1200}
    process = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "ERROR SUMMARY: 0 errors" in process.stdout
