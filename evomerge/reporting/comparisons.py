"""A comparison of methods as tables of text."""

from evomerge.reporting.tables import Figure, TextTable, disagreement_note, measure_names, percent, resampling
from evomerge.store.comparison import Comparison, Entrant, Estimate


def comparison_tables(comparison: Comparison) -> dict[str, TextTable]:
    """By the name of their files."""
    entrants = comparison.entrants
    untested = [domain for domain, split in comparison.splits.items() if split == "dev"]
    labelled = [domain for domain in untested if domain in comparison.model_labelled]
    metrics = [metric for domain, metric in comparison.metrics.items() if domain not in labelled]
    unit = f"{measure_names(metrics, bool(labelled))}, %"
    trials = comparison.trials
    methods = {entrant.name for entrant in entrants if entrant.kind != "baseline"}

    def name(entrant: Entrant) -> str:
        is_namesake = entrant.kind == "baseline" and entrant.name in methods
        return entrant.name + ", tuned" * (entrant.kind == "tuned") + ", the baseline" * is_namesake

    notes = [
        " ".join(f"{column.capitalize()}: {', '.join(domains)}." for column, domains in comparison.columns.items()),
        f"† is the column's lowest, or within noise of it when paired. {resampling(comparison.sizes)}",
        *[f"Each method was tuned on dev with {trials} trial{'s' * (trials > 1)}."] * bool(trials),
        *["* The model breaks a guard on dev."] * any(entrant.broken_guards for entrant in entrants),
        *[f"For want of a test set, {', '.join(untested)} is measured on dev, which flatters tuning."] * bool(untested),
        *[disagreement_note(labelled)] * bool(labelled),
    ]
    return {
        "comparison": TextTable(
            title=f"{'Dev' if len(untested) == len(comparison.splits) else 'Test'} {unit}, with 95% intervals",
            header=["model", *comparison.columns],
            rows=[[name(entrant), *_estimates(entrant)] for entrant in entrants],
            note="\n".join(notes),
        ),
        "domains": TextTable(
            title=f"{unit}, by domain",
            header=["model", *comparison.splits, "dev mean", "settings"],
            rows=[[name(e), *map(percent, e.domains.values()), percent(e.dev), _settings(e)] for e in entrants],
            note=disagreement_note(comparison.model_labelled) if comparison.model_labelled else None,
        ),
    }


def remarks(comparison: Comparison) -> list[str]:
    return [*(f"{method} could not be scored: {why}" for method, why in comparison.failures.items()), *comparison.notes]


def _estimates(entrant: Entrant) -> list[Figure]:
    *others, last = map(_estimate, entrant.columns.values())
    return [*others, Figure(f"{last}*", {**last.parts, "guard on dev": "broken"}) if entrant.broken_guards else last]


def _estimate(estimate: Estimate) -> Figure:
    low, high = map(percent, estimate.interval or (None, None))
    is_level = not (estimate.behind.sign > 0 or (estimate.behind.mean > 0 and not estimate.behind.interval))
    parts = {"": percent(estimate.mean), "low": low, "high": high, "within noise of the lowest": "yes" * is_level}
    return Figure(f"{'† ' * is_level}{parts['']} [{low}, {high}]", parts)


def _settings(entrant: Entrant) -> str:
    return ", ".join(f"{name} {'/'.join(f'{v:.3g}' for v in values)}" for name, values in entrant.settings.items())
