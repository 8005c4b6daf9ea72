"""A search's results as tables of text."""

from collections.abc import Iterator
from dataclasses import dataclass

from evomerge.store.summary import SPLITS, Change, Split, SplitResult, Summary


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str | None = None


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{100 * rate:.1f}"


def points(change: float) -> str:
    return f"{100 * change:+.1f}"


def bounds(change: Change | None) -> str:
    if change is None:
        return "-"
    return f"{points(change.mean)} [{', '.join(map(points, change.interval)) if change.interval else 'unknown'}]"


def result_tables(summary: Summary) -> list[TextTable]:
    """One for each split on which the winner has been scored, and its differences from the baselines on test."""
    return [*(_table(summary, split) for split in SPLITS if getattr(summary.best, split)), *_contrasts(summary)]


def _contrasts(summary: Summary) -> Iterator[TextTable]:
    contrasts = {name: m.test.contrast for name, m in summary.baselines.items() if m.test and m.test.contrast}
    if not contrasts:
        return
    sizes = summary.sizes["test"]
    drawn = ", ".join(f"{size.units:,} {size.resampled} of {domain}" for domain, size in sizes.items())
    yield TextTable(
        title="The winner less each baseline on test, in points, with 95% intervals",
        header=["baseline", *(_heading(summary, domain, False) for domain in sizes), "mean"],
        rows=[[name, *(bounds(c.domains[d]) for d in sizes), bounds(c.mean)] for name, c in contrasts.items()],
        note=f"Below zero the winner is better. The paired bootstrap resamples {drawn}.",
    )


def _heading(summary: Summary, domain: str, with_metric: bool) -> str:
    remarks = [summary.metrics[domain].upper()] * with_metric + ["out of domain"] * (domain in summary.out_of_domain)
    return f"{domain} ({', '.join(remarks)})" if remarks else domain


def _mean(result: SplitResult) -> list[str]:
    """With the substitutions, deletions and insertions that make it up."""
    return [percent(result.mean), *(percent(rate) for _, rate in result.mean_kinds or ())]


def _table(summary: Summary, split: Split) -> TextTable:
    models = {**summary.baselines, "winner": summary.best}
    results: dict[str, SplitResult] = {name: result for name, m in models.items() if (result := getattr(m, split))}
    domains = list(results["winner"].domains)
    rows = [
        [name, *(percent(r.domains[d]) + "*" * (d in r.broken_guards) for d in domains), *_mean(r)]
        for name, r in results.items()
    ]
    if kept := summary.best_parents.get(split):
        rows.append(["best parent per domain", *(percent(kept.domains.get(d)) for d in domains), percent(kept.mean)])
    metrics = {summary.metrics[domain].upper() for domain in domains}
    header = [_heading(summary, domain, len(metrics) > 1) for domain in domains]
    return TextTable(
        title=f"{split.capitalize()} {' and '.join(sorted(metrics, reverse=True))}, %",
        header=["model", *header, "mean", "sub", "del", "ins"],
        rows=rows,
        note="* breaks the domain's guard" if any(result.broken_guards for result in results.values()) else None,
    )
