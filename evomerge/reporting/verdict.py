"""What a search's results amount to, in words."""

from collections.abc import Iterator

from evomerge.printing import printable
from evomerge.reporting.caveats import caveats, forgetting
from evomerge.reporting.tables import bounds, disagreement_note, percent, points, trial_name
from evomerge.store.summary import SPLITS, Split, Summary


def verdict(summary: Summary, is_interim: bool = False) -> list[str]:
    """All that the report says below the decision."""
    if is_interim:
        leader = summary.fallback_name if summary.best.trial is None else f"trial {trial_name(summary.best)}"
        sentences = [f"The winner so far is {leader}, with {summary.trials} trials scored."]
    else:
        sentences = list(_no_merge(summary))
        sentences = sentences or [f"The winner is trial {trial_name(summary.best)}, of {summary.trials} scored."]
    sentences += _doubts(summary, "dev")
    sentences += _added(summary)
    sentences += _forgone(summary)
    sentences += _passed_over(summary)
    for split in SPLITS:
        sentences += _compare(summary, split)
    sentences += _against_parents(summary)
    sentences += caveats(summary)
    if not summary.decision:
        sentences += _guards_on_test(summary)
    return list(map(printable, [*sentences, *_warnings(summary)]))


def brief_verdict(summary: Summary) -> list[str]:
    """What a terminal says below the decision: whether a baseline would do as well, and what needs attention."""
    split: Split = "test" if summary.best.test else "dev"
    sentences = [*_no_merge(summary), *_forgone(summary), *_compare(summary, split), *forgetting(summary)]
    return list(map(printable, [*sentences, *_warnings(summary)]))


def _no_merge(summary: Summary) -> Iterator[str]:
    fallback = summary.fallback_name
    if not summary.finalists:
        yield f"No merge has been scored on all of dev yet: best/ is {fallback}."
    elif summary.best.trial is None:
        yield f"No merge was clearly better than {fallback} on dev while holding the guards: best/ is {fallback}."


def _guards_on_test(summary: Summary) -> Iterator[str]:
    test = summary.best.test
    if broken := [guard for guard in test.broken_guards if guard not in test.guards_in_doubt] if test else ():
        yield f"On test the winner breaks the guard of {', '.join(broken)}."
    yield from _doubts(summary, "test")


def _warnings(summary: Summary) -> Iterator[str]:
    if summary.failures:
        last = summary.failures[-1]
        yield f"Failed trials: {len(summary.failures)}. Trial {last.trial}: {last.reason}"
    if summary.complete and summary.best.test is None:
        yield "There is no test set. Dev figures flatter the winner, since it was chosen on them."
    yield from summary.notes


def _doubts(summary: Summary, split: Split) -> Iterator[str]:
    result = getattr(summary.best, split)
    for guard in result.guards_in_doubt if result else ():
        remedy = " Give it more clips, or reject such merges with `search.strict_guards: true`." * (split == "dev")
        yield (
            f"The guard of {guard} is in doubt: on {split} the winner exceeds it ({percent(result.parts[guard])}%), "
            f"but the set is too small to tell that loss from chance.{remedy}"
        )


def _added(summary: Summary) -> Iterator[str]:
    """What the search has made of its first trial, and of the refit if that is a finalist."""
    best = summary.best
    fixed = [f for f in summary.finalists if f.trial == 0 or f.refitted]
    for start in sorted(fixed, key=lambda f: f.refitted) if best.trial is not None and best.dev else ():
        what = f"the refit of trial {start.trial}" if start.refitted else "its first trial"
        if (start.trial, start.refitted) == (best.trial, best.refitted):
            yield f"The search added nothing to {what}."
        elif start.dev and (gap := start.dev.winner_gap):
            guard = ", which breaks a guard" if start.dev.broken_guards else ""
            yield (
                f"From {what} ({percent(start.dev.mean)}% on dev{guard}) the search has moved by {points(gap.mean)} "
                f"points, with a standard error of {percent(gap.standard_error)}."
            )


def _forgone(summary: Summary) -> Iterator[str]:
    """If the base has won, the better merge that comes nearest to holding the guards."""
    rival = summary.baselines[summary.against].dev if summary.against in summary.baselines else None
    if summary.best.trial is not None or not rival:
        return
    better = [(f, f.dev) for f in summary.finalists if f.dev and f.dev.broken_guards and not f.refitted]
    better = [(finalist, dev) for finalist, dev in better if dev.winner_gap and dev.winner_gap.mean > 0]
    if better:
        finalist, dev = min(
            better, key=lambda pair: sum(pair[1].parts[g] - rival.parts[g] for g in pair[1].broken_guards)
        )
        losses = ", ".join(f"{points(dev.parts[guard] - rival.parts[guard])} in {guard}" for guard in dev.broken_guards)
        yield (
            f"Trial {finalist.trial} has {percent(dev.mean)}% on dev, but differs from {summary.against_name} "
            f"by {losses}. To have it anyway, use `evomerge export --trial {finalist.trial}`."
        )


def _passed_over(summary: Summary) -> Iterator[str]:
    others = [
        (trial_name(f), f.dev.mean, f.dev.winner_gap) for f in summary.finalists if f.dev and not f.dev.broken_guards
    ]
    for trial, mean, gap in others:
        if gap and gap.mean > 1e-12:
            yield f"Trial {trial} is lower on dev ({percent(mean)}%), but by too little to tell from chance."
            return


def _against_parents(summary: Summary) -> Iterator[str]:
    """Where they have no mean of their own, for having been scored on their own domains alone."""
    winner, kept = summary.best.test, summary.best_parents.get("test")
    is_partial = any(one.test and one.test.mean is None for one in summary.baselines.values())
    if is_partial and winner and kept and kept.domains.keys() == winner.domains.keys() and kept.mean is not None:
        yield (
            f"Keeping every parent for its own domains would give {percent(kept.mean)}% on test. "
            f"To score them on all domains, add `baselines: [{', '.join(summary.baselines)}]` to the study."
        )


def _compare(summary: Summary, split: Split) -> Iterator[str]:
    winner = getattr(summary.best, split)
    if winner is None or winner.mean is None:
        return
    results = {name: result for name, model in summary.baselines.items() if (result := getattr(model, split))}
    twins = [name for name, result in results.items() if result.utterances == winner.utterances]
    if twins and split == "dev" and summary.best.trial is not None:
        yield f"It is the same model as the baseline {twins[0]}: the search found no better one."
    if split == "dev" and summary.model_labelled:
        yield disagreement_note(summary.model_labelled)
        yield "So dev does not tell whether the winner is more accurate than a baseline. Only a test set can."
        return
    results = {name: result for name, result in results.items() if name not in twins and result.mean is not None}
    if not results:
        return

    def described(name: str) -> str:
        guard = ", but breaks a guard" if results[name].broken_guards else ""
        return f"{name} ({percent(results[name].mean)}%{guard})"

    ranked = sorted(results, key=lambda name: results[name].mean)
    opening = f"On {split} the winner ({percent(winner.mean)}%)"
    if unbeaten := [name for name in ranked if results[name].mean <= winner.mean]:
        yield f"{opening} is no better than {', '.join(map(described, unbeaten))}."
    else:
        which = f"every {'other ' * bool(twins)}baseline" if summary.complete else "the baselines scored so far"
        if summary.complete and len(results) + len(twins) < len(summary.baselines):
            which += " that was scored on every domain"
        nearest, margin = results[ranked[0]], ""
        if split == "test" and nearest.contrast:
            margin = f", from which it differs by {bounds(nearest.contrast.mean)} points"
        elif gap := nearest.winner_gap:
            margin = f", behind by {percent(-gap.mean)} points with a standard error of {percent(gap.standard_error)}"
        yield f"{opening} beats {which}; the nearest is {described(ranked[0])}{margin}."
