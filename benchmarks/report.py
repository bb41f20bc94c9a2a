"""Replaces the published results with those of the files given, and makes the tables and the plot.

python -m benchmarks.report [run.json ...]
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

Json = dict[str, Any]

# Each has a pair of comments in docs/benchmarks.md, between which its table goes.
SECTIONS = ("kernels", "fused", "layer", "model", "serving", "context", "ours", "cpu")

_COLUMNS = ("work", "workload", "ours", "peer", "peer's time", "ratio", "floor", "other peers")
_SLOWER = 1.03


def publish(files: Sequence[Path], root: Path = ROOT) -> None:
    results, page = root / "benchmarks" / "results.json", root / "docs" / "benchmarks.md"
    before = _load([results]) if results.exists() else []
    runs = merge(_load(files) if files else before)
    results.write_text(json.dumps({"runs": runs}, indent=1) + "\n")
    for section in SECTIONS:
        _fill(page, section, _section_table(runs, section))
    _fill(page, "runs", "\n".join(f"{i}. {describe_run(run)}" for i, run in enumerate(runs, 1)))
    _fill(root / "README.md", "results", _headline(runs))
    _plot(runs, root / "docs" / "benchmarks.svg")
    for line in regressions(before, runs):
        print(line)


def merge(runs: list[Json]) -> list[Json]:
    """Keep the latest of each row's most complete results, in the run that made it.

    The two sides of a ratio thus always come from one run on one card.
    """
    runs = sorted(runs, key=lambda run: run["date"])
    best: dict[tuple[str, str], Json] = {}
    for row in _rows(runs):
        if _key(row) not in best or _completeness(row) >= _completeness(best[_key(row)]):
            best[_key(row)] = row
    kept = {id(row) for row in best.values() if row["ours"] is not None}
    runs = [run | {"rows": [row for row in run["rows"] if id(row) in kept]} for run in runs]
    return [run for run in runs if run["rows"]]


def regressions(before: list[Json], after: list[Json]) -> Iterator[str]:
    times = {_key(row): row["ours"]["us"] for row in _rows(before) if is_timed(row["ours"])}
    for row in _rows(after):
        old = times.get(_key(row))
        if old and is_timed(row["ours"]) and (new := row["ours"]["us"]) > _SLOWER * old:
            yield f"slower: {' | '.join(_key(row))}: from {_duration(old)} to {_duration(new)}"


def is_sound(side: Json | None) -> bool:
    """Whether it ran and passed its check."""
    if side is None or "us" not in side or side.get("check_failed"):
        return False
    return side["error"] <= side["tolerance"]


def is_timed(side: Json | None) -> bool:
    return side is not None and is_sound(side) and side["us"] is not None


def fastest_peer(row: Json) -> str | None:
    """Of those whose result is right."""
    timed = {name: side["us"] for name, side in row["peers"].items() if is_timed(side)}
    return min(timed, key=timed.__getitem__, default=None)


def ratio(row: Json) -> float | None:
    peer = fastest_peer(row)
    return row["peers"][peer]["us"] / row["ours"]["us"] if peer and is_timed(row["ours"]) else None


def cells(row: Json) -> list[str]:
    """A row under `_COLUMNS`."""
    peer = fastest_peer(row)
    others = [f"{name}: {_side(side)}" for name, side in row["peers"].items() if name != peer]
    return [
        *_key(row),
        _side(row["ours"]),
        peer or "",
        _side(row["peers"].get(peer)),
        _times(ratio(row)),
        _duration(row["floor_us"]) if row["floor_us"] else "",
        "; ".join(others),
    ]


def outcome(side: Json) -> str:
    """For the log, where an unsound result has its time and its whole message too."""
    if is_sound(side):
        return _side(side)
    if "us" not in side:
        return f"failed: {side['failed']}"
    return f"{_side(side)}, in {_duration(side['us'])} {side['check_failed'] or ''}"


def describe_run(run: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    ceilings = "copy {copy_tb_s:.2f} TB/s, bf16 product {matmul_tflop_s:.0f} TFLOP/s"
    card = run["card"]
    if card != "CPU":  # No CPU row has a floor.
        card += f" ({ceilings.format(**run['ceilings'])})"
    return f"{card}, commit `{run['commit']}`, {run['date'][:10]}; {versions}"


def _load(files: Iterable[Path]) -> list[Json]:
    return [run for file in files for run in json.loads(file.read_text())["runs"]]


def _rows(runs: list[Json]) -> list[Json]:
    return [row for run in runs for row in run["rows"]]


def _key(row: Json) -> tuple[str, str]:
    return row["work"], row["workload"]


def _completeness(row: Json) -> tuple[bool, bool, bool]:
    return row["ours"] is not None, is_sound(row["ours"]), fastest_peer(row) is not None


def _duration(us: float) -> str:
    if us >= 1e6:
        return f"{us / 1e6:.2f} s"
    if us >= 1e4:
        return f"{us / 1e3:.1f} ms"
    return f"{us:.0f} µs" if us >= 100 else f"{us:.1f} µs"


def _times(factor: float | None) -> str:
    return "" if factor is None else f"{factor:.2f}×"


def _side(side: Json | None) -> str:
    if side is None:
        return ""
    if "us" not in side:
        return "skipped" if "skipped" in side else "failed"
    if not is_sound(side):
        return "not checked" if side.get("check_failed") else f"wrong by {side['error']:.1e}"
    time = "" if side["us"] is None else _duration(side["us"])
    if not (gib := side["peak_gib"]):
        return time
    return f"{time} in {gib:.1f} GiB" if gib >= 1 else f"{time} in {gib * 1024:.1f} MiB"


def _table(lines: list[dict[str, str]]) -> str:
    """Of cells by their heading, without the columns that are empty."""
    headings = dict.fromkeys(name for line in lines for name in line)
    header = [name for name in headings if any(line.get(name) for line in lines)]
    body = [[line.get(name, "") for name in header] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body])


def _section_table(runs: list[Json], section: str) -> str:
    works: dict[str, list[dict[str, str]]] = {}
    for number, run in enumerate(runs, 1):
        for row in (row for row in run["rows"] if row["section"] == section):
            line = dict(zip(_COLUMNS, cells(row), strict=True))
            for name, value in row["ours"].get("figures", {}).items():
                line[name] = f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
            line["run"] = str(number) if len(runs) > 1 else ""
            works.setdefault(row["work"], []).append(line)
    lines = [line for work in works.values() for line in work]
    return _table(lines) if lines else "The published runs did not measure this."


def _compared(runs: list[Json], *sections: str) -> dict[str, list[tuple[float, Json]]]:
    """The rows that have a ratio, with it, by their work."""
    works: dict[str, list[tuple[float, Json]]] = {}
    for row in _rows(runs):
        if row["section"] in sections and (factor := ratio(row)):
            works.setdefault(row["work"], []).append((factor, row))
    return works


def _span(rows: list[tuple[float, Json]]) -> str:
    least, most = (_times(pick(factor for factor, _ in rows)) for pick in (min, max))
    return least if least == most else f"{least[:-1]} to {most}"


def _peer_names(rows: list[tuple[float, Json]]) -> str:
    return " or ".join(dict.fromkeys(str(fastest_peer(row)) for _, row in rows))


def _cards(runs: list[Json]) -> str:
    """Those on which kernel was timed against kernel."""
    return " and ".join(sorted({run["card"] for run in runs if _compared([run], "kernels")}))


def _headline(runs: list[Json]) -> str:
    """A line for each work, the latest runs' first, but one for all of the compressor's."""
    works: dict[str, list[tuple[float, Json]]] = {}
    for work, rows in _compared(runs[::-1], "kernels").items():
        name = "the compressor" if work.startswith("compress") else work.replace(", bare", "")
        works.setdefault(name, []).extend(rows)
    if not works:
        return "No kernel has been timed beside a peer."
    lines = [
        {"work": work, "fastest peer": _peer_names(rows), "its time over ours": _span(rows)}
        for work, rows in works.items()
    ]
    least, worst = min((pair for rows in works.values() for pair in rows), key=lambda x: x[0])
    text = [
        f"Kernel against kernel on {_cards(runs)}, over each work's workloads:",
        _table(lines),
        f"Our worst row is {worst['work']} at `{worst['workload']}`: {_times(least)} beside "
        f"{fastest_peer(worst)}.",
    ]
    larger = _compared(runs, "fused", "layer")
    for work, sentence in [
        ("attention forward", "With the query norm and RoPE fused in, the forward is {} as fast "
         "as the separate kernels of {}."),
        ("layer, forward + backward", "A whole layer trains {} as fast as in {}, where attention "
         "is plain PyTorch."),
    ]:  # fmt: skip
        if work in larger:
            text[-1] += "\n" + sentence.format(_span(larger[work]), _peer_names(larger[work]))
    return "\n\n".join(text)


def _fill(page: Path, name: str, text: str) -> None:
    """Replace what lies between the page's two comments of that name."""
    between = re.compile(rf"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    page.write_text(between.sub(lambda _: text + "\n", page.read_text("utf-8")), "utf-8")


def _plot(runs: list[Json], file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    works = _compared(runs, "kernels")
    figure = Figure(figsize=(9, 1 + 0.3 * len(works)), layout="constrained")
    axes = figure.subplots()
    for place, rows in enumerate(works.values()):
        factors = sorted(factor for factor, _ in rows)
        axes.plot(factors, [place] * len(factors), color="lightgrey", zorder=1)
        axes.scatter(factors, [place] * len(factors), c=["C0" if x >= 1 else "C3" for x in factors])
        beside = {"xytext": (8, -3), "textcoords": "offset points", "fontsize": 8}
        axes.annotate(_span(rows), (factors[-1], place), **beside)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(works)), list(works))
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlabel(f"the fastest peer's time over ours for each workload, on {_cards(runs)}")
    axes.spines[["top", "right"]].set_visible(False)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "c128", "svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None})


if __name__ == "__main__":
    publish([Path(name) for name in sys.argv[1:]])
