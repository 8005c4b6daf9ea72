"""Plot the best dev error rate against time, for timed searches and the baseline loop.

python -m experiments.speed.plot PLOT.svg --loop replay.json price.json "evomerge=search.json" ...
"""

import argparse
from itertools import accumulate, takewhile
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import ScalarFormatter

from evomerge.files import read_json

Curve = list[tuple[float, float]]
"""Seconds, and the best mean dev rate by then among models that hold the guards."""


def of_search(result: Path) -> Curve:
    """A provisional `best/` that was not withdrawn counts from when it was written, at the rate that it later got."""
    course = read_json(result)["course"]
    curve = [(step["seconds"], step["best"]) for step in course if step["best"] is not None]
    kept = list(takewhile(lambda step: step["has_model"], reversed(course)))
    return [(kept[-1]["seconds"], curve[0][1]), *curve]


def of_loop(replay: Path, price: Path) -> Curve:
    record, seconds = read_json(replay), read_json(price)["seconds_per_trial"]
    rates = (trial["mean"] if trial["guards_hold"] else record["base"]["mean"] for trial in record["trials"])
    return [(seconds * count, rate) for count, rate in enumerate(accumulate(rates, min), 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plot", type=Path)
    parser.add_argument("searches", nargs="+", metavar="LABEL=RESULT")
    parser.add_argument("--loop", type=Path, nargs=2, required=True, metavar=("REPLAY", "PRICE"))
    args = parser.parse_args()
    if "best" not in read_json(args.loop[0]):
        parser.error(f"{args.loop[0]} is not finished")
    curves = {label: of_search(Path(file)) for label, _, file in (given.rpartition("=") for given in args.searches)}
    loop = of_loop(*args.loop)
    total, goal = loop[-1]
    found = next(seconds for seconds, rate in loop if rate == goal)
    print(f"The loop takes {total:.0f} s for {len(loop)} trials. Its best is {goal:.2%}, found after {found:.0f} s.")
    for label, curve in curves.items():
        seconds = next((seconds for seconds, rate in curve if rate <= goal), None)
        print(f"{label}:", f"after {seconds:.0f} s, {total / seconds:.1f} times sooner" if seconds else "never")

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": ""}
    figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
    for label, curve in {**curves, "Optuna, mergekit, generate": loop}.items():
        minutes, rates = [seconds / 60 for seconds, _ in curve], [100 * rate for _, rate in curve]
        axes.step(minutes, rates, where="post", label=label, marker="o", markevery=[-1])
    axes.set(xscale="log", xlabel="Minutes from the start", ylabel="Best mean dev WER, %")
    axes.set_xticks([2, 5, 10, 20, 50, 100])
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.3, which="both")
    axes.legend(loc="lower right")
    figure.savefig(args.plot, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
