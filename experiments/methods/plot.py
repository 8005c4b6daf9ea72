"""Draw the result of `experiments.methods.curves`.

python -m experiments.methods.plot RESULT.json PLOT.svg
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from evomerge.files import read_json
from evomerge.reporting.plots import BLUE, ORANGE, as_svg

_LOOKS = (("o", BLUE), ("s", ORANGE), ("^", "black"))
_CEILING = 80
_PANELS = {
    "share of entries kept, in a merge": lambda curve: curve in ("ties", "dare", "ties_dare"),
    "share kept by DARE, of one expert": lambda curve: curve.startswith("dare of"),
    "lambda, for the sum of the task vectors": lambda curve: curve == "task_arithmetic",
    "lambda, for one task vector": lambda curve: curve.startswith("task vector of"),
    "beta": lambda curve: curve == "boosted_tsv_m",
}


@as_svg
def curves(points: list[dict]) -> Figure:
    figure = Figure((10, 6), layout="constrained")
    for index, (label, belongs) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(2, 3, index, xlabel=label, ylabel="dev WER, %")
        names = dict.fromkeys(point["curve"] for point in points if belongs(point["curve"]))
        for name, (marker, colour) in zip(names, _LOOKS, strict=False):
            xs, rates = zip(*((p["x"], p["rate"][0]) for p in points if p["curve"] == name), strict=True)
            axes.plot(xs, rates, marker=marker, markersize=4, color=colour, label=name.rpartition(" ")[2])
        if label.startswith("share"):
            axes.set_xscale("log")
            axes.set_xticks(ticks := [0.01, 0.03, 0.1, 0.3, 1], map(str, ticks))
            axes.xaxis.set_minor_formatter(NullFormatter())
        if axes.dataLim.y1 > _CEILING:
            axes.set_ylim(axes.dataLim.y0 - 5, _CEILING)
        axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("plot", type=Path)
    args = parser.parse_args()
    args.plot.write_text(curves(read_json(args.result)["points"]), encoding="utf-8")


if __name__ == "__main__":
    main()
