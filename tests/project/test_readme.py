"""The README's example runs as it is printed."""

import re
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"


def test_the_readmes_example_trains_on_a_jagged_batch():
    example = re.search(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[1]
    names = {}
    exec(example, names)
    assert [len(document) for document in names["y"].unbind()] == [37, 300, 1000]
    for name, parameter in names["layer"].named_parameters():
        assert parameter.grad.isfinite().all() and parameter.grad.any(), name
