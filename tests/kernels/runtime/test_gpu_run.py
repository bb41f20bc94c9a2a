"""`make test-gpu` cannot pass by skipping."""

from types import SimpleNamespace

import pytest

from tests.support.harness import ROOT, python
from tests.support.targets import GPUS, pretending_to_be, skip_backend


@pytest.mark.parametrize(
    ("required", "architecture", "backend", "outcome"),
    [
        (True, "sm_90", "cuda", pytest.fail),
        (True, "sm_90", "tilelang", pytest.fail),
        (True, "sm_80", "triton", pytest.fail),
        (True, "sm_80", "cuda", pytest.skip),
        (False, "sm_90", "cuda", pytest.skip),
    ],
)
def test_a_missing_backend_fails_where_it_is_expected(required, architecture, backend, outcome):
    config = SimpleNamespace(getoption={"--require-gpu": required}.get)
    outcomes = pytest.fail.Exception, pytest.skip.Exception
    with pretending_to_be(GPUS[architecture]), pytest.raises(outcomes, match="no nvcc") as raised:
        skip_backend(config, backend, "there is no nvcc")
    assert raised.type is outcome.Exception


def test_a_machine_without_a_gpu_fails():
    process = python("-m", "pytest", "--require-gpu", ROOT / "tests", CUDA_VISIBLE_DEVICES="")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "PyTorch finds no GPU" in process.stderr
