"""A search's results as tables of text."""

from dataclasses import dataclass

from evomerge.store.summary import SPLITS, Split, SplitResult, Summary


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str | None = None


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{100 * rate:.1f}"


def result_tables(summary: Summary) -> list[TextTable]:
    """One for each split on which the winner has been scored."""
    return [_table(summary, split) for split in SPLITS if getattr(summary.best, split)]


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
    header = [d if len(metrics) == 1 else f"{d} ({summary.metrics[d].upper()})" for d in domains]
    return TextTable(
        title=f"{split.capitalize()} {' and '.join(sorted(metrics, reverse=True))}, %",
        header=["model", *header, "mean", "sub", "del", "ins"],
        rows=rows,
        note="* breaks the domain's guard" if any(result.broken_guards for result in results.values()) else None,
    )
