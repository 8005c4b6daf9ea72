"""The report's figures, as SVG. Shapes and labels carry the meaning; the colours, Okabe and Ito's, only repeat it."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import combinations
from typing import Any, ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from evomerge.printing import printable
from evomerge.reporting.tables import trial_name
from evomerge.searching.trials import Trial
from evomerge.store.summary import SplitRates, Summary

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
_WIDTH = 8.6
_MOST_AIMS = 4
_LONGEST_LABEL = 24
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

_Arguments = ParamSpec("_Arguments")


def as_svg(draw: Callable[_Arguments, Figure | None]) -> Callable[_Arguments, str | None]:
    """In a style that owes nothing to the user's own settings, and leaves them alone."""

    @wraps(draw)
    def drawn(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> str | None:
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            matplotlib.rcParams.update(_STYLE | {"svg.hashsalt": draw.__name__})
            warnings.filterwarnings("ignore", "Glyph")  # The browser sets the text, and has more fonts.
            if not (figure := draw(*arguments, **named)):
                return None
            figure.savefig(
                text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
            )
        # Groups are numbered alike in every figure, and a page's ids must differ.
        return re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :])

    return drawn


def _label(name: str) -> str:
    return name if len(name := printable(name)) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"


@as_svg
def progress(summary: Summary, trials: Sequence[Trial]) -> Figure | None:
    finalists = sorted(
        (f.seconds / 60, 100 * f.dev.mean)
        for f in summary.finalists
        if f.seconds and f.dev and f.dev.mean is not None and not f.dev.broken_guards
    )
    breakers = [
        (f.seconds / 60, 100 * f.dev.mean)
        for f in summary.finalists
        if f.seconds and f.dev and f.dev.mean is not None and f.dev.broken_guards
    ]
    raced = [(t.seconds / 60, 100 * t.value) for t in trials if t.seconds and t.value is not None]
    if not (finalists or breakers or raced):
        return None
    figure = Figure((_WIDTH, 3.3), layout="constrained")
    axes = figure.subplots()
    base = summary.baselines["base"].dev
    sure = [rate for _, rate in finalists + breakers] + ([100 * base.mean] if base and base.mean is not None else [])
    ceiling = 1.3 * max(sure) + 1 if sure else max(rate for _, rate in raced)
    _scatter(axes, [p for p in raced if p[1] <= ceiling], "trial, as its race estimates it", marker=".", color=GREY)
    _scatter(axes, [(x, ceiling) for x, y in raced if y > ceiling], "off the scale", marker="^", color=GREY, s=14)
    _scatter(axes, breakers, "finalist that breaks a guard", marker="x", color=ORANGE)
    _scatter(axes, finalists, "finalist, on all of dev", marker="D", color=BLUE, s=26)
    if finalists:
        times = [*(time for time, _ in finalists), max(summary.seconds / 60, *(time for time, _ in finalists + raced))]
        lowest = [min(rate for _, rate in finalists[: count + 1]) for count in range(len(times))]
        axes.step(times, lowest, where="post", color=BLUE)
    if summary.best.seconds and summary.best.dev and summary.best.dev.mean is not None:
        _mark_winner(axes, summary.best.seconds / 60, 100 * summary.best.dev.mean)
    if base and base.mean is not None:
        axes.axhline(100 * base.mean, color="black", linestyle="--", linewidth=1, label="base")
    axes.set(xlabel="minutes", ylabel="mean error rate on dev, %", xlim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


@as_svg
def changes(summary: Summary) -> Figure | None:
    """Against the base, and against the best other baseline on dev."""
    contrasts = {name: m.test.contrast for name, m in summary.baselines.items() if m.test and m.test.contrast}
    if "base" not in contrasts or not summary.best.test:
        return None
    others = {
        name: m.dev.mean or 0
        for name, m in summary.baselines.items()
        if name != "base"
        and name in contrasts
        and m.dev
        and m.test
        and m.test.utterances != summary.best.test.utterances
    }
    shown = ["base", *sorted(others, key=others.__getitem__)[:1]]
    parts = [*contrasts["base"].domains, *contrasts["base"].groups]
    names = [_label(part) + " (out of domain)" * (part in summary.out_of_domain) for part in parts] + ["mean"]
    figure = Figure((_WIDTH, 1.1 + 0.3 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True):
        contrast = contrasts[name]
        for row, change in enumerate([*((contrast.domains | contrast.groups)[part] for part in parts), contrast.mean]):
            if change:
                marker, colour = {-1: ("<", BLUE), 0: ("o", GREY), 1: (">", ORANGE)}[change.sign]
                ends = [100 * end for end in change.interval or ()]
                axes.plot(ends, [row] * len(ends), color=colour)
                axes.plot(
                    100 * change.mean, row, marker, color=colour, markerfacecolor=colour if change.sign else "white"
                )
        axes.axvline(0, color="black", linewidth=1)
        axes.set(title=f"Against {_label(name)}", xlabel="change on test, points", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
    return figure


@as_svg
def trade_off(summary: Summary) -> Figure | None:
    """A panel for each pair of objectives. Of more than four, each goes against the mean."""
    aims = summary.objectives
    pairs: list[tuple[str | None, str]] = (
        list(combinations(aims, 2)) if len(aims) <= _MOST_AIMS else [(None, aim) for aim in aims]
    )
    if not pairs:
        return None
    columns = min(3, len(pairs)) if len(pairs) < 13 else 4
    rows = -(-len(pairs) // columns)
    figure = Figure((_WIDTH, 4.2 if len(pairs) == 1 else 0.5 + 2.6 * rows), layout="constrained")
    front = [one.dev for one in summary.front if one.dev]
    rest = [one.dev for one in summary.finalists if one.dev and one.dev not in front]
    baselines = {name: model.dev for name, model in summary.baselines.items() if model.dev}
    for index, pair in enumerate(pairs, 1):
        axes = figure.add_subplot(rows, columns, index)
        _scatter(
            axes,
            [_place(one, pair) for one in baselines.values()],
            "baseline",
            marker="s",
            facecolor="white",
            edgecolor="black",
            s=22,
        )
        _scatter(
            axes, [_place(one, pair) for one in rest if one.broken_guards], "breaks a guard", marker="x", color=ORANGE
        )
        _scatter(
            axes,
            [_place(one, pair) for one in rest if not one.broken_guards],
            "dominated",
            marker="o",
            color=GREY,
            s=16,
        )
        _scatter(axes, [_place(one, pair) for one in front], "Pareto front", marker="D", color=BLUE, s=22)
        if summary.best.dev:
            _mark_winner(axes, *_place(summary.best.dev, pair))
        named = {f"trial {trial_name(one)}": one.dev for one in summary.front if one.dev and len(pairs) == 1}
        axes.set(xlabel=f"{_label(pair[0] or 'mean')}, %", ylabel=f"{_label(pair[1])}, %")
        axes.margins(0.2, 0.12)
        _annotate(axes, {_label(name): _place(one, pair) for name, one in (baselines | named).items()})
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _place(rates: SplitRates, pair: tuple[str | None, str]) -> tuple[float, float]:
    x, y = (100 * (rates.parts[part] if part else rates.mean or 0) for part in pair)
    return x, y


def _annotate(axes: Axes, places: Mapping[str, tuple[float, float]]) -> None:
    """Each name takes the first corner of its point that no earlier name has."""
    axes.autoscale_view()
    taken: list[Bbox] = []
    for name, place in places.items():
        for dx, dy in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
            sides: dict[str, Any] = {"ha": "left" if dx > 0 else "right", "va": "bottom" if dy > 0 else "top"}
            text = axes.annotate(
                name, place, (3 * dx, 2 * dy), textcoords="offset points", fontsize=8, in_layout=False, **sides
            )
            if not (box := text.get_window_extent()).count_overlaps(taken):
                taken.append(box)
                break
            text.remove()


def _scatter(axes: Axes, points: Sequence[tuple[float, float]], label: str, **style: Any) -> None:
    if points:
        axes.scatter([x for x, _ in points], [y for _, y in points], label=label, **style)


def _mark_winner(axes: Axes, x: float, y: float) -> None:
    axes.scatter(x, y, s=170, facecolor="none", edgecolor="black", linewidth=1.3, label="winner", zorder=5)
