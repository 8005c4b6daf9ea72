"""Draw the results of `experiments.methods.curves`, a column for each.

python -m experiments.methods.plot PLOT.svg "TITLE=curves.json" ...
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from evomerge.files import read_json
from evomerge.reporting.plots import BLUE, ORANGE, as_svg

_LOOKS = (("o", BLUE), ("s", ORANGE), ("^", "black"))
_CEILING = 100
_PANELS = {
    "share of entries kept, in a merge": lambda curve: curve in ("ties", "dare", "ties_dare"),
    "share of entries that DARE keeps of one expert": lambda curve: curve.startswith("dare of"),
    "lambda, for the sum of the task vectors": lambda curve: curve == "task_arithmetic",
    "lambda, for one task vector": lambda curve: curve.startswith("task vector of"),
    "beta": lambda curve: curve == "boosted_tsv_m",
}


@as_svg
def curves(results: dict[str, list[dict]]) -> Figure:
    figure = Figure((9, 2.4 * len(_PANELS)), layout="constrained")
    grid = figure.subplots(len(_PANELS), len(results), sharey="row", squeeze=False)
    for row, (label, belongs) in zip(grid, _PANELS.items(), strict=True):
        for axes, (title, points) in zip(row, results.items(), strict=True):
            names = dict.fromkeys(point["curve"] for point in points if belongs(point["curve"]))
            for name, (marker, colour) in zip(names, _LOOKS, strict=False):
                xs, rates = zip(*((p["x"], p["rate"][0]) for p in points if p["curve"] == name), strict=True)
                shown = [min(rate, _CEILING) for rate in rates]
                axes.plot(xs, shown, marker=marker, markersize=4, color=colour, label=name.rpartition(" ")[2])
            if label.startswith("share"):
                axes.set_xscale("log")
                axes.set_xticks(ticks := [0.01, 0.03, 0.1, 0.3, 1], map(str, ticks))
                axes.xaxis.set_minor_formatter(NullFormatter())
            axes.set(xlabel=label, title=title if axes in grid[0] else None)
        row[0].set_ylabel("dev WER, %")
        row[-1].legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path)
    parser.add_argument("results", nargs="+")
    args = parser.parse_args()
    results = {title: read_json(Path(file))["points"] for title, file in (one.split("=", 1) for one in args.results)}
    args.plot.write_text(curves(results), encoding="utf-8")


if __name__ == "__main__":
    main()
