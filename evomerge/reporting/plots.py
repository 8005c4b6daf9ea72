"""The report's figures, as SVG. Shapes and labels carry the meaning; the colours, Okabe and Ito's, only repeat it."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import combinations
from typing import Any, ParamSpec

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from evomerge.printing import printable
from evomerge.reporting.tables import trial_name
from evomerge.searching.trials import Trial
from evomerge.store.summary import SplitRates, Summary

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
_WIDTH = 8.6
_MOST_OBJECTIVES = 4
_LONGEST_LABEL = 24
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_WINNER: dict[str, Any] = {"s": 170, "facecolor": "none", "edgecolor": "black", "linewidth": 1.3, "zorder": 5}

_Point = tuple[float, float]
_Arguments = ParamSpec("_Arguments")


def as_svg(draw: Callable[_Arguments, Figure | None]) -> Callable[_Arguments, str | None]:
    """In a style that owes nothing to the user's own settings, and leaves them alone."""

    @wraps(draw)
    def drawn(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> str | None:
        with style.context(["default", _STYLE, {"svg.hashsalt": draw.__name__}]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The browser sets the text, and has more fonts.
            figure = draw(*arguments, **named)
            if not figure:
                return None
            text = io.StringIO()
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        # Groups are numbered alike in every figure, and a page's ids must differ.
        return re.sub(r'<g id="[^"]*"', "<g", text.getvalue()[text.getvalue().index("<svg") :])

    return drawn


def _label(name: str) -> str:
    return name if len(name := printable(name)) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"


@as_svg
def progress(summary: Summary, trials: Sequence[Trial]) -> Figure | None:
    finalists: list[_Point] = []
    breakers: list[_Point] = []
    for one in summary.finalists:
        if one.seconds and one.dev and one.dev.mean is not None:
            is_out = one.dev.broken_guards and one.dev.utterances != (summary.best.dev and summary.best.dev.utterances)
            (breakers if is_out else finalists).append((one.seconds / 60, 100 * one.dev.mean))
    finalists.sort()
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
        axes.scatter(summary.best.seconds / 60, 100 * summary.best.dev.mean, label="winner", **_WINNER)
    if base and base.mean is not None:
        axes.axhline(100 * base.mean, color="black", linestyle="--", linewidth=1, label="base")
    measure = "disagreement" if summary.model_labelled else "error rate"
    axes.set(xlabel="minutes", ylabel=f"mean {measure} on dev, %", xlim=(0, None))
    figure.legend(loc="outside right upper")
    return figure


@as_svg
def changes(summary: Summary) -> Figure | None:
    """Against the base, and against the best other baseline on dev."""
    contrasts = summary.contrasts
    if "base" not in contrasts or not summary.best.test:
        return None
    on_dev = {name: one.dev.mean for name, one in summary.baselines.items() if one.dev and one.dev.mean is not None}
    whole = [name for name, one in contrasts.items() if one.parts.keys() == contrasts["base"].parts.keys()]
    others = [name for name in whole if name != "base" and not summary.is_winner(name)]
    shown = ["base", *sorted(others, key=lambda name: on_dev.get(name, float("inf")))[:1]]
    parts = list(contrasts["base"].parts)
    names = [_label(part) + " (out of domain)" * (part in summary.out_of_domain) for part in parts] + ["mean"]
    figure = Figure((_WIDTH, 1.1 + 0.3 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), sharey=True, squeeze=False)[0], shown, strict=True):
        contrast = contrasts[name]
        for row, change in enumerate([*(contrast.parts[part] for part in parts), contrast.mean]):
            if change:
                marker, colour = {-1: ("<", BLUE), 0: ("o", GREY), 1: (">", ORANGE)}[change.sign]
                ends = [100 * end for end in change.interval or ()]
                axes.plot(ends, [row] * len(ends), color=colour)
                fill = colour if change.sign else "white"
                axes.plot(100 * change.mean, row, marker, color=colour, markerfacecolor=fill)
        axes.axvline(0, color="black", linewidth=1)
        axes.set(title=f"Against {_label(name)}", xlabel="change on test, points", ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names)
    return figure


@as_svg
def trade_off(summary: Summary) -> Figure | None:
    """A panel for each pair of objectives. Of more than four, each goes against the mean."""
    objectives = summary.objectives
    pairs: list[tuple[str | None, str]] = list(combinations(objectives, 2))
    if len(objectives) > _MOST_OBJECTIVES:
        pairs = [(None, objective) for objective in objectives]
    if not pairs:
        return None
    columns = min(3, len(pairs)) if len(pairs) < 13 else 4
    rows = -(-len(pairs) // columns)
    figure = Figure((_WIDTH, 4.2 if len(pairs) == 1 else 0.5 + 2.6 * rows), layout="constrained")
    front = [one.dev for one in summary.front if one.dev]
    rest = [one.dev for one in summary.finalists if one.dev and one.dev not in front]
    baselines = {name: model.dev for name, model in summary.baselines.items() if model.dev}
    baselines = {
        name: one for name, one in baselines.items() if one.mean is not None and one.parts.keys() >= set(objectives)
    }
    series: dict[str, tuple[Sequence[SplitRates], dict[str, Any]]] = {
        "baseline": (list(baselines.values()), {"marker": "s", "facecolor": "white", "edgecolor": "black", "s": 22}),
        "breaks a guard": ([one for one in rest if one.broken_guards], {"marker": "x", "color": ORANGE}),
        "dominated": ([one for one in rest if not one.broken_guards], {"marker": "o", "color": GREY, "s": 16}),
        "Pareto front": (front, {"marker": "D", "color": BLUE, "s": 22}),
        "winner": ([summary.best.dev] if summary.best.dev else [], _WINNER),
    }
    for index, pair in enumerate(pairs, 1):
        axes = figure.add_subplot(rows, columns, index)
        for label, (results, look) in series.items():
            _scatter(axes, [_place(one, pair) for one in results], label, **look)
        named = {f"trial {trial_name(one)}": one.dev for one in summary.front if one.dev and len(pairs) == 1}
        axes.set(xlabel=f"{_label(pair[0] or 'mean')}, %", ylabel=f"{_label(pair[1])}, %")
        axes.margins(0.2, 0.12)
        _annotate(axes, {_label(name): _place(one, pair) for name, one in (baselines | named).items()})
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def _place(rates: SplitRates, pair: tuple[str | None, str]) -> _Point:
    x, y = (100 * (rates.parts[part] if part else rates.mean or 0) for part in pair)
    return x, y


def _annotate(axes: Axes, places: Mapping[str, _Point]) -> None:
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


def _scatter(axes: Axes, points: Sequence[_Point], label: str, **look: Any) -> None:
    if points:
        axes.scatter([x for x, _ in points], [y for _, y in points], label=label, **look)
