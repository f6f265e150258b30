"""A report as pictures."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = dict[str, dict[str, Any]]


def _panels(rows: int, columns: int, height: float) -> tuple[Figure, Any]:
    figure = Figure((4.6 * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _bars(axes: Axes, row: dict[str, Any], part: str) -> None:
    """Our op is each row's first contender."""
    times = {name: min(r[part]) for name, r in row["results"].items() if part in r}
    colours = ["C0" if name == next(iter(row["results"])) else "darkgrey" for name in times]
    axes.bar_label(axes.barh(list(times), list(times.values()), color=colours), fmt=" %.2f")
    axes.axvline(row["floor"][part], color="black", linestyle=":")
    axes.margins(x=0.2)
    axes.invert_yaxis()


def times(rows: Rows) -> Figure:
    figure, panels = _panels(len(rows), 2, 1.6)
    for pair, (name, row) in zip(panels, rows.items(), strict=True):
        parts = {"forward_ms": "forward", "training_ms": "with backward"}
        for axes, (part, title) in zip(pair, parts.items(), strict=True):
            _bars(axes, row, part)
            axes.set_title(f"{name}, {title}", loc="left", fontsize="medium")
        pair[1].tick_params(labelleft=False)
    figure.supxlabel("ms; the dotted line is the hardware's floor", fontsize="medium")
    return figure


def lines(rows: Rows, curve: str, across: str, labels: dict[str, str]) -> Figure:
    figure, panels = _panels(len(labels), len(rows), 3.2)
    for line, (quantity, label) in zip(panels, labels.items(), strict=True):
        for axes, (name, row) in zip(line, rows.items(), strict=True):
            for contender, result in row["results"].items():
                found = [x for x in result.get(curve, []) if quantity in x]
                places = [x["at"] if curve == "lengths" else str(x["at"]) for x in found]
                axes.plot(places, [x[quantity] for x in found], "o-", label=contender)
            axes.set(title=name, xlabel=across, ylabel=label, yscale="log")
            if curve == "lengths":
                axes.set_xscale("log")
            axes.legend()
    return figure


def draw(rows: Rows, folder: Path) -> None:
    def having(curve: str) -> Rows:
        return {n: x for n, x in rows.items() if any(curve in r for r in x["results"].values())}

    times(rows).savefig(folder / "times.png")
    if swept := having("lengths"):
        labels = {"training_ms": "ms with backward", "peak_mib": "peak MiB"}
        lines(swept, "lengths", "tokens", labels).savefig(folder / "lengths.png")
    if swept := having("cosines"):
        figure = lines(swept, "cosines", "cosine between keys", {"error": "output error"})
        figure.savefig(folder / "correlated.png")
