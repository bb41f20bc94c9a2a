"""Runs each test that takes `target` on every device and backend that this machine has."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import c128_inductor as c128
from c128_inductor._ops.attention import attention_forward
from c128_inductor.kernels.runtime.device import why_not_hopper
from tests.support.targets import DEVICES, skipped_if_declined, targets_of

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

_workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
torch.set_num_threads(max(1, torch.get_num_threads() // _workers))


@pytest.fixture(params=targets_of(attention_forward), ids=str)
def target(request):
    """Forces the backend, so that no test passes by falling to another."""
    with c128.use_backend(request.param.backend):
        q = torch.zeros(1, 1, 8, 128, device=request.param.device, dtype=request.param.dtype)
        with skipped_if_declined():
            c128.compressed_attention(q, q[:, :, 0])
        yield request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def gpu():
    if "cuda" not in DEVICES:
        pytest.skip("needs a GPU")
    yield "cuda"
    torch.cuda.empty_cache()


@pytest.fixture
def fast_gpu(gpu):
    """A GPU on which the hand-written kernels serve every op."""
    if reason := why_not_hopper(torch.device(gpu)):
        pytest.skip(reason)
    with c128.use_backend("cuda"):
        yield gpu


@pytest.fixture
def interpreter():
    """The CPU, on which Triton's interpreter runs the kernels of the `triton` backend."""
    from tests.support.triton_harness import interpreted

    with interpreted():
        yield "cpu"


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
