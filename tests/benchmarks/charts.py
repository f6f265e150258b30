"""Draw a report's times, and its curves if it has any. This needs no GPU."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = dict[str, dict[str, Any]]


def _panels(heights: list[float], columns: int, width: float = 4.6) -> tuple[Figure, Any]:
    figure = Figure((width * columns, sum(heights)), layout="constrained")
    return figure, figure.subplots(len(heights), columns, squeeze=False, height_ratios=heights)


def _timed(row: dict[str, Any]) -> Rows:
    return {name: result for name, result in row["results"].items() if "forward_ms" in result}


def _is_finite(result: dict[str, Any], part: str) -> bool:
    errors = result.get("errors", {})
    made = [name for name in errors if part == "training_ms" or name.startswith("out")]
    return all(math.isfinite(errors[name]) for name in made)


def _bars(axes: Axes, row: dict[str, Any], part: str) -> None:
    """Our op is each row's first contender."""
    results = _timed(row)
    for place, (name, result) in enumerate(results.items()):
        if part not in result:
            axes.text(row["floor"][part], place, " forward only", va="center", color="dimgrey")
            continue
        ms, colour = min(result[part]), "C0" if name == next(iter(row["results"])) else "darkgrey"
        finite = _is_finite(result, part)
        bar = axes.barh(place, ms, color=colour if finite else "white", edgecolor=colour)
        axes.bar_label(bar, [f" {ms:.2f}" if finite else f" {ms:.2f}, gives NaN"])
    axes.axvline(row["floor"][part], color="black", linestyle=":")
    axes.margins(x=0.2)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_ylim(len(results) - 0.4, -0.6)


def times(rows: Rows) -> Figure:
    rows = {name: row for name, row in rows.items() if _timed(row)}
    heights = [0.25 * len(_timed(row)) + 0.7 for row in rows.values()]
    figure, panels = _panels(heights, 2, 5.4)
    for pair, (name, row) in zip(panels, rows.items(), strict=True):
        parts = {"forward_ms": "forward", "training_ms": "with backward"}
        for axes, (part, title) in zip(pair, parts.items(), strict=True):
            _bars(axes, row, part)
            axes.set_title(f"{name}, {title}", loc="left", fontsize="medium")
        pair[1].tick_params(labelleft=False)
    figure.supxlabel("ms; the dotted line is the hardware's floor", fontsize="medium")
    return figure


def lines(rows: Rows, curve: str, across: str, labels: dict[str, str]) -> Figure:
    figure, panels = _panels([3.2] * len(labels), len(rows))
    for line, (quantity, label) in zip(panels, labels.items(), strict=True):
        for axes, (name, row) in zip(line, rows.items(), strict=True):
            for contender, result in row["results"].items():
                found = [x for x in result.get(curve, []) if quantity in x]
                places = [x["at"] if curve == "lengths" else str(x["at"]) for x in found]
                if found:
                    axes.plot(places, [x[quantity] for x in found], "o-", label=contender)
            axes.set(title=name, xlabel=across, ylabel=label, yscale="log")
            if curve == "lengths":
                axes.set_xscale("log")
            axes.legend()
    return figure


def draw(rows: Rows, folder: Path) -> None:
    def having(curve: str) -> Rows:
        return {n: x for n, x in rows.items() if any(curve in r for r in x["results"].values())}

    if any(map(_timed, rows.values())):
        times(rows).savefig(folder / "times.png")
    if swept := having("lengths"):
        labels = {"training_ms": "ms with backward", "peak_mib": "peak MiB"}
        lines(swept, "lengths", "tokens", labels).savefig(folder / "lengths.png")
    if swept := having("cosines"):
        figure = lines(swept, "cosines", "cosine between keys", {"error": "output error"})
        figure.savefig(folder / "correlated.png")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tests.benchmarks.charts", description=__doc__)
    parser.add_argument("json", type=Path, help="what `python -m tests.benchmarks` wrote")
    parser.add_argument("folder", type=Path, help="where to draw")
    args = parser.parse_args()
    if not args.folder.is_dir():
        parser.error(f"folder must be an existing folder, got {args.folder}")
    try:
        rows = json.loads(args.json.read_text())["rows"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"json must be a report of the benchmark, got {args.json}: {error!r}")
    if not any(map(_timed, rows.values())):
        parser.error(f"json must hold a time, got none in {args.json}")
    draw(rows, args.folder)


if __name__ == "__main__":
    main()
