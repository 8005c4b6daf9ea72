"""What a search's results open with: the decision, what the winner is, and the figures that decide."""

from evomerge.printing import printable
from evomerge.reporting.tables import TextTable, bounds, measure_names, percent
from evomerge.store.summary import Check, Split, Summary

_ANSWERS = {"ship": "Ship", "do not ship": "Do not ship", "too little data": "Too little data to tell"}
_OF_MEAN = {"passes": "better", "fails": "not better", "unknown": "too close to tell"}
_OF_GUARD = {"passes": "holds", "fails": "broken", "unknown": "too close to tell"}


def opening(summary: Summary) -> list[str]:
    """The answer, and then the winner."""
    if decision := summary.decision:
        answer = f"{_ANSWERS[decision.answer]}: {decision.reason}"
    elif summary.complete:
        answer = "No decision is stored with this run. To add one, run its search command again."
    else:
        answer = "No decision yet: it comes when final scoring has ended."
    return [printable(line) for line in (answer, summary.description) if line]


def decision_table(summary: Summary) -> TextTable | None:
    """On test, or else on dev. A guard that was judged on dev has that row."""
    rival = summary.baselines.get(summary.against)
    shown = summary.shown_split
    checks = {check.part: check for check in summary.decision.checks} if summary.decision else {}
    parts = getattr(getattr(summary.best, shown), "domains", ())
    rows = []
    for part in dict.fromkeys([None, *parts, *checks]):
        check = checks.get(part)
        split = check.split if check and check.split else shown
        ours, theirs = getattr(summary.best, split), getattr(rival, split, None)
        if not (ours and theirs) or (part is not None and part not in ours.parts):
            continue
        rates = [one.mean if part is None else one.parts.get(part) for one in (theirs, ours)]
        change = theirs.contrast and (theirs.contrast.mean if part is None else theirs.contrast.parts.get(part))
        remarks = [split] * (split != shown) + ["model-labelled"] * _is_labelled(summary, part, split)
        name = f"{'mean' if part is None else part}{''.join(f' ({remark})' for remark in remarks)}"
        difference = bounds(check.change if check and check.change else change)
        rows.append([name, *map(percent, rates), difference, _verdict(check)])
    measures = measure_names(summary.metrics.values(), with_disagreement=False)
    header = ["", summary.against, "winner", "difference [95%]", "verdict"]
    return TextTable(f"{shown.capitalize()} {measures}, %", header, rows) if rows else None


def _is_labelled(summary: Summary, part: str | None, split: Split) -> bool:
    return any(summary.is_model_labelled(name, split) for name in (summary.metrics if part is None else [part]))


def _verdict(check: Check | None) -> str:
    if not check:
        return ""
    verdict = (_OF_MEAN if check.limit is None else _OF_GUARD)[check.verdict] if check.split else "needs a test set"
    return verdict if check.limit is None else f"guard of {100 * check.limit:g}: {verdict}"
