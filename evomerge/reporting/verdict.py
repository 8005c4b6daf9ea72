"""What a search's results amount to, in words."""

from collections.abc import Iterator

from evomerge.reporting.tables import percent
from evomerge.store.summary import SPLITS, Split, Summary


def verdict(summary: Summary) -> list[str]:
    if not summary.finalists:
        sentences = ["No merge has been scored on all of dev yet: best/ is the base."]
    elif summary.best.trial is None:
        sentences = ["No merge was better than the base model on dev while holding the guards: best/ is the base."]
    else:
        sentences = [f"The winner is trial {summary.best.trial}, of {summary.trials} scored."]
    for split in SPLITS:
        sentences += _compare(summary, split)
    if summary.best.test and summary.best.test.broken_guards:
        sentences.append(f"On test the winner BREAKS the guard of {', '.join(summary.best.test.broken_guards)}.")
    if summary.failures:
        last = summary.failures[-1]
        sentences.append(f"Failed trials: {len(summary.failures)}. Trial {last.trial}: {last.reason}")
    if summary.complete and summary.best.test is None:
        sentences.append("There is no test set. Dev figures flatter the winner, since it was chosen on them.")
    return sentences


def _compare(summary: Summary, split: Split) -> Iterator[str]:
    winner = getattr(summary.best, split)
    if winner is None or winner.mean is None:
        return
    results = {name: result for name, model in summary.baselines.items() if (result := getattr(model, split))}
    if summary.best.trial is None:
        del results["base"]
    if not results:
        return

    def described(name: str) -> str:
        guard = ", but breaks a guard" if results[name].broken_guards else ""
        return f"{name} ({percent(results[name].mean)}%{guard})"

    ranked = sorted(results, key=lambda name: results[name].mean)
    opening = f"On {split} the winner ({percent(winner.mean)}%)"
    if unbeaten := [name for name in ranked if results[name].mean <= winner.mean]:
        yield f"{opening} is NO BETTER than {', '.join(map(described, unbeaten))}."
    else:
        which = "every baseline" if summary.complete else "the baselines scored so far"
        yield f"{opening} beats {which}; the nearest is {described(ranked[0])}."
