"""What pip may install beside this package."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.harness import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED = {x.name: x.specifier for x in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(("name", "pin"), [("apache-tvm-ffi", "0.1.11"), ("tilelang", "0.1.12")])
def test_a_plain_install_allows_the_pins_of_sglang_and_vllm(name, pin):
    assert pin in REQUIRED[name]


def test_the_triton_that_came_with_pytorch_is_left_alone():
    """On ROCm it has another name, and `triton` would overwrite its files."""
    assert not any("triton" in name for name in REQUIRED)
