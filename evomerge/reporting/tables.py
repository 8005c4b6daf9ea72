"""A search's results as tables of text."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from evomerge.store.summary import SPLITS, Change, ModelResult, SetSize, Split, SplitRates, SplitResult, Summary

_MOST_COLUMNS = 10
_MEASURES = {"wer": "WER", "cer": "CER", "terms": "term errors"}


class Figure(str):
    """A cell of numbers, and of no user's text."""

    parts: Mapping[str, str]
    """For a spreadsheet, by what each adds to the column's name."""

    def __new__(cls, text: str, parts: Mapping[str, str] | None = None) -> Self:
        figure = super().__new__(cls, text)
        figure.parts = parts or {"": text}
        return figure


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text, ready for a terminal, a page or a file."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str | None = None
    totals: int = 0
    """How many of the last columns sum up the others."""

    @property
    def pieces(self) -> list["TextTable"]:
        """Each narrow enough for a screen or a sheet. If there are several, the totals come first."""
        columns = range(1, len(self.header))
        if len(columns) <= _MOST_COLUMNS + self.totals // 2:
            return [self]
        cut = len(columns) - self.totals
        order = [*columns[cut:], *columns[:cut]]
        count = math.ceil(len(order) / _MOST_COLUMNS)
        pieces = []
        for number in range(1, count + 1):
            kept = [0, *order[len(order) * (number - 1) // count : len(order) * number // count]]
            header, *rows = ([row[column] for column in kept] for row in (self.header, *self.rows))
            note = self.note if number == count else None
            pieces.append(TextTable(f"{self.title} ({number} of {count})", header, rows, note, self.totals))
        return pieces

    @property
    def notes(self) -> list[str]:
        return self.note.split("\n") if self.note else []

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds figures."""
        with_figures = {column for row in self.rows for column, cell in enumerate(row) if isinstance(cell, Figure)}
        return [column in with_figures for column in range(len(self.header))]


def percent(rate: float | None) -> Figure:
    return Figure("-" if rate is None else f"{100 * rate:.1f}")


def points(change: float) -> Figure:
    return Figure(f"{100 * change:+.1f}")


def bounds(change: Change | None) -> Figure:
    if change is None:
        return Figure("-")
    ends = dict(zip(("low", "high"), map(points, change.interval or ()), strict=False))
    return Figure(f"{points(change.mean)} [{', '.join(ends.values()) or 'unknown'}]", {"": points(change.mean), **ends})


def measure_names(metrics: Collection[str], with_disagreement: bool) -> str:
    names = [name for metric, name in _MEASURES.items() if metric in metrics]
    return " and ".join(names + ["disagreement with model labels"] * with_disagreement)


def disagreement_note(domains: Iterable[str]) -> str:
    return (
        f"Dev is model-labelled in {', '.join(domains)}. Figures that rest on it are disagreement with those labels, "
        "not error rates, and they flatter the model that made the labels."
    )


def resampling(sizes: Mapping[str, SetSize]) -> str:
    drawn = ", ".join(
        f"{size.units:,} {size.resampled.removesuffix('s' * (size.units == 1))} of {domain}"
        for domain, size in sizes.items()
    )
    return f"The paired bootstrap resamples {drawn}."


def trial_name(finalist: ModelResult) -> str:
    return f"{finalist.trial}{' (refitted)' * finalist.refitted}"


def result_tables(summary: Summary) -> dict[str, TextTable]:
    """By the name of their files. A split has one once the winner has been scored on it."""
    tables: dict[str, TextTable | None] = {split: _rates(summary, split) for split in SPLITS}
    tables |= {"differences": _contrasts(summary), "pareto": _front(summary)}
    return {name: table for name, table in tables.items() if table}


def _contrasts(summary: Summary) -> TextTable | None:
    contrasts = summary.contrasts
    if not contrasts:
        return None
    sizes = summary.sizes["test"]
    parts = [*sizes, *dict.fromkeys(group for one in contrasts.values() for group in one.groups)]
    return TextTable(
        title="The winner less each baseline on test, in points, with 95% intervals",
        header=["baseline", *(_heading(summary, part, "test") for part in parts), "mean"],
        rows=[[name, *(bounds(one.parts.get(p)) for p in parts), bounds(one.mean)] for name, one in contrasts.items()],
        note=f"Below zero the winner is better. {resampling(sizes)}",
        totals=1,
    )


def _front(summary: Summary) -> TextTable | None:
    if not summary.pareto:
        return None
    notes = ["The fully scored trials that hold the guards, and that no other matches or beats in every objective."]
    if summary.model_labelled:
        notes.append(disagreement_note(summary.model_labelled))
    return TextTable(
        title="The Pareto front on dev, %",
        header=["trial", *summary.objectives, "mean"],
        rows=[
            [trial_name(one), *(percent(one.dev.parts[name]) for name in summary.objectives), percent(one.dev.mean)]
            for one in summary.front
            if one.dev
        ],
        note="\n".join(notes),
        totals=1,
    )


def _heading(summary: Summary, part: str, split: Split, with_metric: bool = False) -> str:
    if part in summary.groups:
        remarks = ["group"]
    elif summary.metrics[part] == "terms":
        remarks = []
    else:
        remarks = [summary.metrics[part].upper()] * with_metric + ["out of domain"] * (part in summary.out_of_domain)
    remarks += ["model-labelled"] * summary.is_model_labelled(part, split)
    return f"{part} ({', '.join(remarks)})" if remarks else part


def _row(result: SplitRates, parts: Iterable[str]) -> list[str]:
    """It ends with the substitutions, deletions and insertions that make up the mean."""
    broken, kinds = (result.broken_guards, result.mean_kinds) if isinstance(result, SplitResult) else ([], None)
    rates = {part: percent(result.parts.get(part)) for part in parts}
    marked = [Figure(f"{rate}*", {"": rate, "guard": "broken"}) if p in broken else rate for p, rate in rates.items()]
    return [*marked, percent(result.mean), *([percent(rate) for _, rate in kinds] if kinds else [Figure("")] * 3)]


def _rates(summary: Summary, split: Split) -> TextTable | None:
    if not (winner := getattr(summary.best, split)):
        return None
    models = {**summary.baselines, "winner": summary.best}
    results: dict[str, SplitResult] = {name: result for name, m in models.items() if (result := getattr(m, split))}
    rows = [[name, *_row(result, winner.parts)] for name, result in results.items()]
    if kept := summary.best_parents.get(split):
        rows.append(["best parent per domain", *_row(kept, winner.parts)])
    metrics = {summary.metrics[domain] for domain in winner.domains}
    notes = ["* exceeds the guard"] * any(result.broken_guards for result in results.values())
    steering = [domain for domain in summary.sizes.get("dev", ()) if summary.metrics[domain] != "terms"]
    if untested := [domain for domain in steering if domain not in winner.domains]:
        notes.append(f"For want of a test set, the mean and the groups leave out {', '.join(untested)}.")
    transcribed = [domain for domain in winner.domains if not summary.is_model_labelled(domain, split)]
    has_labels = len(transcribed) < len(winner.domains)
    measures = measure_names([summary.metrics[domain] for domain in transcribed], has_labels)
    if has_labels:
        notes.append(disagreement_note(summary.model_labelled))
    headings = [_heading(summary, part, split, with_metric=metrics >= {"wer", "cer"}) for part in winner.parts]
    return TextTable(
        title=f"{split.capitalize()} {measures}, %",
        header=["model", *headings, "mean", "sub", "del", "ins"],
        rows=rows,
        note="\n".join(notes) or None,
        totals=4,
    )
