"""The benchmark runs, checks what it times, and reports only sound pairs of times."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import c128_inductor as c128
from benchmarks import peers, report, workloads
from benchmarks.measure import relative_error

SKIPPED = {"skipped": "sglang is not installed"}


def timed(us, error=0.0):
    return {"us": us, "error": error, "tolerance": 1e-2, "peak_gib": None}


def run(day, ours, peer, work="attention forward"):
    row = {"work": work, "workload": "8k", "ours": ours, "peer_name": "Peer", "peer": peer}
    row |= {"floor_us": 5.0, "min_ratio": 2.0, "max_gib": None, "max_us": None}
    machine = {"card": "Card", "commit": "abc", "versions": {"torch": "2"}}
    machine["ceilings"] = {"copy_tb_s": 4.0, "matmul_tflop_s": 700.0}
    return machine | {"date": f"2000-01-0{day}", "rows": [row]}


def test_a_later_run_replaces_a_row_unless_it_is_less_complete():
    first, second = run(1, timed(10), timed(30)), run(2, timed(9), timed(30))
    alone, wrong = run(3, timed(8), SKIPPED), run(4, timed(1, error=float("nan")), timed(30))
    other = run(5, timed(7), SKIPPED, work="attention backward")
    assert report.merge([other, wrong, second, alone, first]) == [second, other]


@pytest.mark.parametrize(
    ("ours", "peer", "shown"),
    [
        (timed(10), timed(30), ["10.0 µs", "Peer", "30.0 µs", "3.00×", "5.0 µs", "≥ 2× met"]),
        (
            timed(20),
            timed(10),
            ["20.0 µs", "Peer", "10.0 µs", "0.50×", "5.0 µs", "≥ 2× **missed**"],
        ),
        (
            timed(1, 0.5),
            timed(30),
            ["wrong: error 5.0e-01", "Peer", "30.0 µs", "", "5.0 µs", "≥ 2×"],
        ),
    ],
)
def test_a_row_shows_its_verdict_and_a_wrong_result_has_no_time(ours, peer, shown):
    assert report.cells(run(1, ours, peer)["rows"][0])[2:] == shown


def test_one_nan_anywhere_fails_the_check():
    right = torch.ones(100, 2)
    wrong = right.clone()
    wrong[-1, -1] = torch.nan
    assert relative_error([right * 1.5], [right]) == pytest.approx(0.5)
    assert not relative_error([right, wrong], [right, right]) <= 1


def test_publishing_fills_the_pages_and_draws_the_plot(tmp_path):
    for folder in "docs", "benchmarks":
        (tmp_path / folder).mkdir()
    pages = [
        shutil.copy(report.ROOT / n, tmp_path / n) for n in ("README.md", "docs/benchmarks.md")
    ]
    for day, peer_us in (1, 777), (2, 123):
        (tmp_path / "run.json").write_text(
            json.dumps({"runs": [run(day, timed(10), timed(peer_us))]})
        )
        report.publish([tmp_path / "run.json"], tmp_path)
    for page in [*pages, tmp_path / "docs" / "benchmarks.svg"]:
        assert "12.30×" in page.read_text("utf-8")
        assert "77.70×" not in page.read_text("utf-8")


def test_the_peers_lists_name_the_keys_that_attention_sees():
    lengths, kv, entries = [3, 300, 130], torch.randn(433, 8), torch.randn(3, 8)
    indices, counts = (x.cpu() for x in peers.key_lists(lengths))
    offsets = workloads.offsets_of(lengths).cpu()
    mean = (torch.cat([kv, entries])[indices] * (indices >= 0)[..., None]).sum(1) / counts[:, None]
    uniform = c128.compressed_attention(0 * kv[:, None], kv, entries, offsets=offsets, ratio=128)
    torch.testing.assert_close(mean, uniform[:, 0])
    assert counts.sum() == workloads.query_key_pairs(lengths)


@pytest.mark.parametrize(
    ("selection", "rows"),
    [
        (["compress", "attention", "--match", "backward(, bf16 64k| 8k)"], 2),
        pytest.param([], 61, marks=pytest.mark.slow),
    ],
)
def test_the_command_runs_without_a_gpu(selection, rows, tmp_path):
    out = tmp_path / "run.json"
    command = [sys.executable, "-m", "benchmarks", "--ours-only", "--commit=abc", f"--out={out}"]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, *selection], cwd=report.ROOT, env=no_gpu, check=True)
    (result,) = json.loads(out.read_text())["runs"]
    assert result["commit"] == "abc"
    assert [report.is_timed(row["ours"]) for row in result["rows"]] == [True] * rows
