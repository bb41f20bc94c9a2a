"""Merges runs into `benchmarks/results.json`, and makes the docs' tables and plot from that file.

python -m benchmarks.report [run.json ...]
"""

import itertools
import json
import operator
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

Json = dict[str, Any]

_COLUMNS = ("work", "workload", "ours", "peer", "peer's time", "ratio", "floor", "target")
_HEADLINES = (
    "attention forward",
    "attention backward",
    "compress forward, bf16",
    "layer, forward + backward",
)
_WORKLOADS = ("8k", "ragged", "64k")


def publish(files: Iterable[Path], root: Path = ROOT) -> None:
    results = root / "benchmarks" / "results.json"
    sources = [results, *files] if results.exists() else files
    runs = merge([run for file in sources for run in json.loads(file.read_text())["runs"]])
    results.write_text(json.dumps({"runs": runs}, indent=1) + "\n")
    _fill(root / "docs" / "benchmarks.md", _full_table(runs))
    _fill(root / "README.md", _headline_table(runs))
    _plot(runs, root / "docs" / "benchmarks.svg")


def merge(runs: list[Json]) -> list[Json]:
    """Keep the latest of each row's most complete results, in the run that made it.

    The two sides of a ratio thus always come from one run on one card.
    """
    runs = sorted(runs, key=lambda run: run["date"])
    best: dict[tuple[str, str], Json] = {}
    for row in (row for run in runs for row in run["rows"]):
        key = row["work"], row["workload"]
        if key not in best or _completeness(row) >= _completeness(best[key]):
            best[key] = row
    kept = {id(row) for row in best.values()}
    runs = [run | {"rows": [row for row in run["rows"] if id(row) in kept]} for run in runs]
    return [run for run in runs if run["rows"]]


def is_timed(side: Json | None) -> bool:
    """A wrong result has no time."""
    return side is not None and "us" in side and side["error"] <= side["tolerance"]


def is_broken(side: Json | None) -> bool:
    return side is not None and "skipped" not in side and not is_timed(side)


def ratio(row: Json) -> float | None:
    return row["peer"]["us"] / row["ours"]["us"] if all(_completeness(row)) else None


def cells(row: Json) -> list[str]:
    """A row under `_COLUMNS`."""
    return [
        row["work"],
        row["workload"],
        _side(row["ours"]),
        row["peer_name"] or "",
        _side(row["peer"]),
        _times(ratio(row)),
        _duration(row["floor_us"]) if row["floor_us"] else "",
        _targets(row),
    ]


def describe_run(run: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    ceilings = "copy {copy_tb_s:.2f} TB/s, bf16 product {matmul_tflop_s:.0f} TFLOP/s"
    card = f"{run['card']} ({ceilings.format(**run['ceilings'])})"
    return f"{card}, commit `{run['commit']}`, {run['date'][:10]}; {versions}"


def _completeness(row: Json) -> tuple[bool, bool]:
    return is_timed(row["ours"]), is_timed(row["peer"])


def _duration(us: float) -> str:
    if us >= 1e6:
        return f"{us / 1e6:.2f} s"
    if us >= 1e4:
        return f"{us / 1e3:.1f} ms"
    return f"{us:.0f} µs" if us >= 100 else f"{us:.1f} µs"


def _size(gib: float, style: str) -> str:
    return f"{gib:{style}} GiB" if gib >= 1 else f"{gib * 1024:{style}} MiB"


def _times(factor: float | None) -> str:
    return "" if factor is None else f"{factor:.2f}×"


def _side(side: Json | None) -> str:
    if side is None:
        return ""
    if "us" not in side:
        return ", ".join(f"{outcome}: {reason}" for outcome, reason in side.items())
    if not is_timed(side):
        return f"wrong: error {side['error']:.1e}"
    memory = f" in {_size(side['peak_gib'], '.1f')}" if side["peak_gib"] else ""
    return _duration(side["us"]) + memory


def _targets(row: Json) -> str:
    ours = row["ours"] if is_timed(row["ours"]) else {}
    targets = []
    for limit, value, holds, show in [
        (row["min_ratio"], ratio(row), operator.ge, "≥ {:g}×".format),
        (row["max_gib"], ours.get("peak_gib"), operator.le, lambda gib: f"≤ {_size(gib, 'g')}"),
        (row["max_us"], ours.get("us"), operator.le, lambda us: f"≤ {us / 1e6:g} s"),
    ]:
        if limit is not None:
            verdict = "" if value is None else " met" if holds(value, limit) else " **missed**"
            targets.append(show(limit) + verdict)
    return ", ".join(targets)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])


def _full_table(runs: list[Json]) -> str:
    lines = [[*cells(row), str(i)] for i, run in enumerate(runs, 1) for row in run["rows"]]
    order = [*_WORKLOADS, *(line[1] for line in lines)]
    lines.sort(key=lambda line: (line[0], order.index(line[1])))
    legend = "\n".join(f"{i}. {describe_run(run)}" for i, run in enumerate(runs, 1))
    plot = "![The peer's time over ours](benchmarks.svg)"
    return f"{plot}\n\n{_table([*_COLUMNS, 'run'], lines)}\n\nThe runs:\n\n{legend}"


def _headlines(runs: list[Json]) -> dict[tuple[str, str], dict[str, float]]:
    """The ratios of each headline work and its peer, by workload."""
    found: dict[tuple[str, str], dict[str, float]] = {}
    for work, run in itertools.product(_HEADLINES, runs):
        for row in run["rows"]:
            if row["work"] == work and row["workload"] in _WORKLOADS and (factor := ratio(row)):
                found.setdefault((work, row["peer_name"]), {})[row["workload"]] = factor
    return found


def _cards(runs: list[Json]) -> str:
    return " and ".join(sorted({run["card"] for run in runs}))


def _headline_table(runs: list[Json]) -> str:
    lines = [
        [*names, *(_times(ratios.get(workload)) for workload in _WORKLOADS)]
        for names, ratios in _headlines(runs).items()
    ]
    table = _table(["work", "peer", *_WORKLOADS], lines)
    caption = f"The peer's time over ours, on {_cards(runs)}:"
    return f"{caption}\n\n{table}\n\n![The same ratios as bars](docs/benchmarks.svg)"


def _fill(page: Path, text: str) -> None:
    """Replace what lies between the page's two `results` comments."""
    between = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text + "\n", page.read_text("utf-8")), "utf-8")


def _plot(runs: list[Json], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    headlines = _headlines(runs)
    figure = Figure(figsize=(8, 1.2 + 0.7 * len(headlines)), layout="constrained")
    axes = figure.subplots()
    for i, workload in enumerate(_WORKLOADS):
        bars = {
            place + 0.28 * (list(ratios).index(workload) - (len(ratios) - 1) / 2): ratios[workload]
            for place, ratios in enumerate(headlines.values())
            if workload in ratios
        }
        drawn = axes.barh(list(bars), list(bars.values()), 0.26, color=f"C{i}", label=workload)
        axes.bar_label(drawn, fmt=_times, padding=3, fontsize=8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_yticks(range(len(headlines)), [f"{work}\nvs {peer}" for work, peer in headlines])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel(f"the peer's time over ours, on {_cards(runs)}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "c128", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    publish([Path(name) for name in sys.argv[1:]])
