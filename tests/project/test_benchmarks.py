"""The benchmark runs, checks what it times, and reports only sound pairs of times."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import c128_inductor as c128
from benchmarks import indexer, peers, report, workloads
from benchmarks.measure import checked, covered, relative_error

SKIPPED = {"skipped": "sglang is not installed"}


def timed(us, error=0.0):
    return {"us": us, "error": error, "tolerance": 1e-2, "peak_gib": None}


def row(ours, work="attention forward, bare", **others):
    names = {"section": "kernels", "work": work, "workload": "8k"}
    return names | {"floor_us": 5.0, "ours": ours, "peers": others}


def run(day, *rows):
    machine = {"card": "Card", "commit": "abc", "versions": {"torch": "2"}}
    machine["ceilings"] = {"copy_tb_s": 4.0, "matmul_tflop_s": 700.0}
    return machine | {"date": f"2000-01-0{day}", "rows": list(rows)}


def test_a_later_run_replaces_a_row_unless_it_is_less_complete():
    first, second = run(1, row(timed(10), A=timed(30))), run(2, row(timed(9), A=timed(30)))
    alone, wrong = run(3, row(timed(8), A=SKIPPED)), run(4, row(timed(1, torch.nan), A=timed(30)))
    other, cut_off = run(5, row(timed(7), "other")), run(6, row(None), row(None, "never reached"))
    assert report.merge([other, wrong, second, cut_off, alone, first]) == [second, other]


def test_a_row_shows_the_fastest_peer_that_is_right():
    unchecked = timed(2) | {"check_failed": "KeyError"}
    others = {"A": timed(40), "B": timed(30), "C": timed(1, 0.5), "D": {"failed": "Error"}}
    assert report.cells(row(timed(10), **others, E=unchecked))[2:] == [
        "10.0 µs", "B", "30.0 µs", "3.00×", "5.0 µs",
        "A: 40.0 µs; C: wrong by 5.0e-01; D: failed; E: not checked",
    ]  # fmt: skip


def test_our_wrong_result_has_no_time_and_no_ratio():
    shown = report.cells(row(timed(1, 0.5), A=timed(30)))
    assert shown[2:6] == ["wrong by 5.0e-01", "A", "30.0 µs", ""]


def test_a_check_that_raises_keeps_the_time_but_is_not_sound():
    result = checked(lambda: [torch.ones(1)], lambda: [{}["missing"]], timer=lambda run: 7.0)
    assert (result.us, result.check_failed) == (7.0, "KeyError: 'missing'")
    assert not report.is_sound(vars(result))


def test_kernels_that_overlap_count_once_and_gaps_do_not_count():
    assert covered([(10, 12), (0, 4), (1, 2), (3, 5)]) == 7


def test_a_selection_is_checked_in_any_order_and_a_worse_one_fails():
    lengths = [130, 3, 300]
    q, keys, weights = indexer._inputs(sum(lengths), 4)
    offsets = workloads.offsets_of(lengths)
    best = c128.index_topk(q, keys, weights, workloads.TOP, ratio=4, offsets=offsets)
    assert indexer.selection_error(q, keys, weights, lengths, best.flip(1)) < 1e-3
    best[-1, 0] = -1
    assert indexer.selection_error(q, keys, weights, lengths, best) > 1e-3


def test_one_nan_anywhere_fails_the_check():
    right = torch.ones(100, 2)
    wrong = right.clone()
    wrong[-1, -1] = torch.nan
    assert relative_error([right * 1.5], [right]) == pytest.approx(0.5)
    assert not relative_error([right, wrong], [right, right]) <= 1


def test_publishing_replaces_the_results_and_names_the_worst_row(tmp_path, capsys):
    for folder in "docs", "benchmarks":
        (tmp_path / folder).mkdir()
    pages = [
        shutil.copy(report.ROOT / n, tmp_path / n) for n in ("README.md", "docs/benchmarks.md")
    ]
    old = run(1, row(timed(5), A=timed(777)), row(timed(1), "retired work", A=timed(2)))
    new = run(2, row(timed(10), A=timed(123)), row(timed(10), "slow work", B=timed(8)))
    for published in old, new:
        (tmp_path / "run.json").write_text(json.dumps({"runs": [published]}))
        report.publish([tmp_path / "run.json"], tmp_path)
    for page in [*pages, tmp_path / "docs" / "benchmarks.svg"]:
        text = page.read_text("utf-8")
        assert "12.30×" in text
        assert "155.40×" not in text
        assert "retired work" not in text
    assert "worst row is slow work at `8k`: 0.80× beside B" in pages[0].read_text("utf-8")
    assert "from 5.0 µs to 10.0 µs" in capsys.readouterr().out


def test_the_peers_lists_name_the_keys_that_attention_sees():
    lengths, kv, entries = [3, 300, 130], torch.randn(433, 8), torch.randn(3, 8)
    indices, counts = (x.cpu() for x in peers.key_lists(lengths))
    offsets = workloads.offsets_of(lengths).cpu()
    mean = (torch.cat([kv, entries])[indices] * (indices >= 0)[..., None]).sum(1) / counts[:, None]
    uniform = c128.compressed_attention(0 * kv[:, None], kv, entries, offsets=offsets, ratio=128)
    torch.testing.assert_close(mean, uniform[:, 0])
    assert counts.sum() == workloads.query_key_pairs(lengths)


def benchmark(tmp_path, *arguments, **environment):
    out = tmp_path / "run.json"
    command = [sys.executable, "-m", "benchmarks", "--commit=abc", f"--out={out}", *arguments]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment
    subprocess.run(command, cwd=report.ROOT, env=no_gpu, check=True)
    (result,) = json.loads(out.read_text())["runs"]
    assert result["commit"] == "abc"
    return result["rows"]


def test_a_peer_that_crashes_costs_no_other_result(tmp_path):
    (tmp_path / "sgl_kernel.py").write_text("import os; os._exit(1)")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    arguments = "attention", "--jobs=2", "--match=forward, bare 8k"
    (result,) = benchmark(tmp_path, *arguments, PYTHONPATH=path)
    assert report.is_timed(result["ours"])
    assert result["peers"]["FlashMLA"] == {"failed": "its process crashed or timed out"}


@pytest.mark.slow
def test_every_row_runs_without_a_gpu(tmp_path):
    rows = benchmark(tmp_path, "--ours-only")
    assert {row["section"] for row in rows} == set(report.SECTIONS)
    assert all(report.is_sound(row["ours"]) for row in rows)
