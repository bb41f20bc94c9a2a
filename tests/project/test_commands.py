"""`python -m c128_inductor` and the examples."""

import re

import pytest
import torch

from c128_inductor._ops.registry import KERNEL_OPS
from tests.support.harness import ROOT, python

TRAIN, GENERATE = (ROOT / "examples" / name for name in ("train.py", "generate.py"))


@pytest.mark.slow
def test_the_self_check_names_the_backends_and_passes():
    process = python("-m", "c128_inductor")
    assert process.returncode == 0, process.stderr
    assert re.search(rf"^torch +{re.escape(torch.__version__.split('+')[0])}", process.stdout, re.M)
    # Ops that share a folder of backends share a line.
    for op in {op.kernel.package: op.kernel.name for op in reversed(KERNEL_OPS)}.values():
        assert re.search(rf"^{op} +\w+( \(.+\))?$", process.stdout, re.M), op
    assert process.stdout.splitlines()[-1].startswith("ok: ")


def test_the_example_learns_any_bytes_in_one_graph_and_then_generates_them(tmp_path):
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested" / "binary").write_bytes(bytes(range(256)) * 3)
    (tmp_path / "text").write_bytes("déjà vu\r\n".encode("utf-16") * 40)
    (tmp_path / "empty").touch()
    process = python(TRAIN, tmp_path, "--steps", 40, "--save", tmp_path / "model")
    assert process.returncode == 0, process.stderr
    before, after = re.search(r"^loss +(\S+) -> (\S+)", process.stdout, re.M).groups()
    assert float(after) < float(before) / 2
    assert "with 2 documents" in process.stdout
    assert re.search(r"^graphs +1$", process.stdout, re.M)

    process = python(GENERATE, tmp_path / "model", "ABC", "0123", "--bytes=4", "--temperature=0")
    assert process.returncode == 0, process.stderr
    assert "ABCDEFG\n--- 1\n01234567\n" in process.stdout
    process = python(GENERATE, tmp_path / "model", "--bytes=2000000000")
    assert (process.returncode, "is more than a cache can hold" in process.stderr) == (2, True)
    process = python(GENERATE, tmp_path / "text")
    assert (process.returncode, "is not a model" in process.stderr) == (2, True)


@pytest.mark.slow
def test_the_example_trains_alike_with_its_heads_or_its_rows_split():
    def losses(*launcher, flags=()):
        process = python(*launcher, TRAIN, "--steps=10", "--device=cpu", *flags)
        assert process.returncode == 0, process.stderr
        return [*map(float, re.search(r"^loss +(\S+) -> (\S+)", process.stdout, re.M).groups())]

    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    before, after = losses()
    for flag in "--heads=2", "--context=2":
        assert losses(*torchrun, flags=[flag]) == pytest.approx([before, after], abs=2e-3)
    assert losses(*torchrun)[1] < before - 0.5


@pytest.mark.slow
def test_the_transformers_example_learns_and_saves(tmp_path):
    pytest.importorskip("accelerate")
    process = python(ROOT / "examples" / "finetune_hf.py", "--steps=10", "--save", tmp_path)
    assert process.returncode == 0, process.stderr
    before, after = re.search(r"^loss +(\S+) -> (\S+)", process.stdout, re.M).groups()
    assert float(after) < float(before) - 1
    assert (tmp_path / "model.safetensors").exists()


def test_the_transformers_example_refuses_to_save_to_a_file_before_it_trains(tmp_path):
    pytest.importorskip("transformers")
    (file := tmp_path / "model").write_text("kept")
    process = python(ROOT / "examples" / "finetune_hf.py", "--save", file)
    assert (process.returncode, process.stdout, file.read_text()) == (2, "", "kept")
    assert f"--save cannot use {file} as a folder" in process.stderr


@pytest.mark.parametrize(("name", "message"), [("missing", "cannot read"), (".", "found no file")])
def test_the_example_says_why_it_has_nothing_to_read(tmp_path, name, message):
    process = python(TRAIN, tmp_path / name)
    assert process.returncode == 2
    assert message in process.stderr
