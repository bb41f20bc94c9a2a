"""The examples in the reference pages run, and their own assertions hold."""

import re

import pytest
import torch

from tests.support.harness import ROOT


@pytest.mark.parametrize(
    "page",
    [
        *("cache", "sparse"),
        *("backends", "compile", "functions", "jagged", "layer", "paged", "shapes"),
        pytest.param("export", marks=pytest.mark.slow),
    ],
)
def test_the_examples_of_a_page_run(page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert examples
    with torch.compiler.set_stance(force_backend="aot_eager"):
        exec("\n".join(examples), {})
