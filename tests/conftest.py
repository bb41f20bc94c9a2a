"""Runs each test that takes `target` on every device and backend that this machine has, and marks
the tests that need a GPU."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import c128_inductor as c128
from c128_inductor._cache.progress import Origin
from c128_inductor._ops.attention import attention_forward
from c128_inductor.kernels.runtime.device import why_not_hopper
from tests.support.targets import DEVICES, forced, targets_of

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
if _workers > 1:  # each would start a pool of compilers as large as the machine
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu",
        action="store_true",
        help="fail without a GPU, or if a backend that the GPU should have is unavailable",
    )


def pytest_configure(config):
    if config.getoption("--require-gpu") and "cuda" not in DEVICES:
        raise pytest.UsageError("--require-gpu was given, and PyTorch finds no GPU")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        devices = [parameters.get("device"), getattr(parameters.get("target"), "device", None)]
        if "gpu" in item.fixturenames or "cuda" in devices:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(params=targets_of(attention_forward), ids=str)
def target(request):
    """Forces the backend, so that no test passes by falling to another."""
    q = torch.empty(1, 8, 128, device=request.param.device, dtype=request.param.dtype)
    unused = dict.fromkeys(["entries", "table", "sink", "cos", "sin", "q_norm_eps", "indices"])
    inputs = attention_forward.record(q=q, kv=q[:, 0], ratio=1, window=128, scale=1.0, **unused)
    with forced(request.config, request.param, attention_forward, inputs) as target:
        yield target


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


@pytest.fixture(autouse=True)
def _forget_old_programs(monkeypatch):
    """Loading a decode step of release 0.1.0 changes the whole process."""
    monkeypatch.setattr(Origin, "has_uncounted", False)
