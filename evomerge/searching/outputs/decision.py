"""Whether the winner should replace the model that it is judged against."""

import math
from collections.abc import Iterator, Mapping, Sequence

from evomerge.store.summary import Change, Check, Decision, Split, SplitResult, Summary
from evomerge.study.earlier_runs import EARLIER_LIMIT

_WORTHWHILE = 0.02
"""As a share of the other model's errors. A gain that is in doubt, and surely less, is not worth more data."""

_UNSEEN_ERRORS = 3
"""By the rule of three, a set that shows no difference at all may still hide one of so many errors."""

_MOST_TIMES = 100


def decide(summary: Summary, counted: Sequence[str], guards: Mapping[str, float]) -> Decision:
    """`counted` are the domains in the mean, and `guards` the limits. The winner and its rival have been scored.

    An earlier run's domain that has a test set is judged as a guard, though it has steered nothing.
    """
    rival = summary.against_name
    if summary.best.dev and summary.best.dev.utterances == getattr(_rival(summary, "dev"), "utterances", None):
        return Decision(answer="do not ship", reason=f"the winner is the same model as {rival}.", checks=[])
    untested = [name for name in counted if name not in summary.sizes["test"]]
    tested = (name for name in summary.earlier_domains if name in summary.sizes["test"] and name not in counted)
    guards = {**dict.fromkeys(tested, EARLIER_LIMIT), **guards}
    checks = [_gain(summary, untested), *(_guard(summary, part, limit) for part, limit in guards.items())]
    if failed := [check for check in checks if check.verdict == "fails"]:
        return Decision(answer="do not ship", reason=_joined(_failures(failed, rival)), checks=checks)
    if unknown := [check for check in checks if check.verdict == "unknown"]:
        reason = f"{_joined(_doubts(unknown, rival))} {_remedy(summary, unknown, untested)}"
        return Decision(answer="too little data", reason=reason, checks=checks)
    held = ", and holds every guard" * bool(guards)
    unscored = f" It was not scored on the earlier domains ({', '.join(summary.unscored)})." * bool(summary.unscored)
    return Decision(answer="ship", reason=f"the winner is better than {rival} on test{held}.{unscored}", checks=checks)


def _rival(summary: Summary, split: Split) -> SplitResult | None:
    return getattr(summary.baselines[summary.against], split)


def _gain(summary: Summary, untested: Sequence[str]) -> Check:
    """Only test can show it, since dev has chosen the winner."""
    test = _rival(summary, "test")
    if untested or not (test and test.mean is not None and test.contrast and test.contrast.mean):
        return Check(part=None, split=None, change=None, verdict="unknown")
    change = _widened(test.contrast.mean, sum(summary.sizes["test"][name].length for name in _steering(summary)))
    return _judged(None, "test", change, None, passes_below=0.0, fails_above=-_WORTHWHILE * test.mean)


def _steering(summary: Summary) -> list[str]:
    """The domains that have both a dev set and a test set."""
    domains = (name for name in summary.sizes["test"] if summary.metrics[name] != "terms")
    return [name for name in domains if name not in summary.out_of_domain]


def _guard(summary: Summary, part: str, limit: float) -> Check:
    """On test, or for want of that on dev if that has transcripts."""
    members = summary.groups.get(part, [part])
    split: Split = "test" if all(name in summary.sizes["test"] for name in members) else "dev"
    result = _rival(summary, split)
    if not (result and result.contrast) or summary.is_model_labelled(part, split):
        return Check(part=part, limit=limit, split=None, change=None, verdict="unknown")
    change = _widened(result.contrast.parts[part], sum(summary.sizes[split][name].length for name in members))
    return _judged(part, split, change, limit, passes_below=limit, fails_above=limit)


def _widened(change: Change, length: int) -> Change:
    if not change.interval:
        return change
    low, high = change.interval
    least = _UNSEEN_ERRORS / max(length, 1)
    return Change(mean=change.mean, interval=[min(low, change.mean - least), max(high, change.mean + least)])


def _judged(
    part: str | None, split: Split, change: Change, limit: float | None, passes_below: float, fails_above: float
) -> Check:
    check = Check(part=part, limit=limit, split=split, change=change, verdict="unknown")
    if not change.interval:
        return check
    low, high = change.interval
    if high <= passes_below:
        return check.model_copy(update={"verdict": "passes"})
    if low > fails_above:
        return check.model_copy(update={"verdict": "fails"})
    # An interval narrows with the root of the data. Each pair is one of its arms, and the room that there is for it.
    arms = [(high - change.mean, passes_below - change.mean), (change.mean - low, change.mean - fails_above)]
    times = min(((arm / room) ** 2 for arm, room in arms if room > 1e-12), default=math.inf)
    return check.model_copy(update={"times": max(2, math.ceil(times)) if times <= _MOST_TIMES else None})


def _failures(checks: Sequence[Check], rival: str) -> Iterator[str]:
    """A broken guard comes first."""
    for check in sorted(checks, key=lambda check: check.part is None):
        assert check.change
        points = f"{100 * check.change.mean:.1f} points"
        if check.limit is not None:
            yield f"in {check.part} the winner is {points} worse than {rival}, and {100 * check.limit:g} is allowed"
        elif check.change.sign > 0:
            yield f"the winner is {points} worse than {rival} on test"
        else:
            yield f"the winner gains next to nothing over {rival} on test"


def _doubts(checks: Sequence[Check], rival: str) -> Iterator[str]:
    if any(check.part is None for check in checks):
        yield f"the winner may or may not be better than {rival}"
    if guards := [check.part for check in checks if check.part is not None]:
        yield f"the guard of {', '.join(guards)} may or may not hold"


def _remedy(summary: Summary, checks: Sequence[Check], untested: Sequence[str]) -> str:
    lacking = [*untested, *(check.part for check in checks if check.part and not check.split)]
    if lacking:
        return f"Add a test set for {', '.join(dict.fromkeys(lacking))}."
    needs = []
    for check in checks:
        assert check.split
        sizes = summary.sizes[check.split]
        names = _steering(summary) if check.part is None else summary.groups.get(check.part, [check.part])
        count = sum(sizes[name].utterances for name in names)
        where = f"{check.split} utterances {'in all' if check.part is None else f'in {check.part}'}"
        if check.times:
            needs.append(f"about {check.times * count:,} {where} ({check.times} times as many)")
        elif check.change and check.change.interval:
            needs.append(f"over {_MOST_TIMES * count:,} {where}, since the difference is so near to the limit")
        else:
            needs.append(f"some dozens of {where}, at the least")
    return f"It would take {', and '.join(needs)}."


def _joined(clauses: Iterator[str]) -> str:
    return f"{'; '.join(clauses)}."
