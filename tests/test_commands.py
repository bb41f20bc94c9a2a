"""`python -m c128_inductor` and `examples/train.py`."""

import re

import pytest
import torch
from harness import ROOT, python

TRAIN = ROOT / "examples" / "train.py"


@pytest.mark.slow
def test_the_self_check_names_the_backends_and_passes():
    process = python("-m", "c128_inductor")
    assert process.returncode == 0, process.stderr
    assert re.search(rf"^torch +{re.escape(torch.__version__.split('+')[0])}", process.stdout, re.M)
    assert re.search(r"^attention +\w+ \(.+\)$", process.stdout, re.M)
    assert process.stdout.splitlines()[-1].startswith("ok: ")


def test_the_example_learns_any_bytes_in_one_graph(tmp_path):
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested" / "binary").write_bytes(bytes(range(256)) * 3)
    (tmp_path / "text").write_bytes("déjà vu\r\n".encode("utf-16") * 40)
    (tmp_path / "empty").touch()
    process = python(TRAIN, tmp_path, "--steps", 40)
    assert process.returncode == 0, process.stderr
    before, after = re.search(r"^loss +(\S+) -> (\S+)", process.stdout, re.M).groups()
    assert float(after) < float(before) / 2
    assert "with 2 documents" in process.stdout
    assert re.search(r"^graphs +1$", process.stdout, re.M)


@pytest.mark.parametrize(("name", "message"), [("missing", "cannot read"), (".", "found no file")])
def test_the_example_says_why_it_has_nothing_to_read(tmp_path, name, message):
    process = python(TRAIN, tmp_path / name)
    assert process.returncode == 2
    assert message in process.stderr
