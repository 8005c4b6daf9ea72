"""The finalists, and which of them wins."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.searching.pareto import Values, fronts
from evomerge.study.objective import EVIDENCE, GuardVerdict

REFIT_BENEFIT = 1.0
"""In standard errors, how far a refit may be behind its trial and still win."""


@dataclass(frozen=True)
class Finalist:
    """A model that has been scored on all of dev at full fidelity."""

    trial: int | None
    """None for the study's fallback, which is the base unless it adds to an earlier winner."""

    refitted: bool
    candidate: Candidate
    mean: float
    holds_guards: bool
    values: Values
    """One for each of the objective's aims."""

    is_in_doubt: bool = False
    """It exceeds a guard, but by no more than chance might."""

    @property
    def refitted_trial(self) -> int | None:
        return self.trial if self.refitted else None


def _by_mean(finalists: Iterable[Finalist]) -> list[Finalist]:
    """Those that hold the guards, by their mean. On a draw the base leads, then the earlier and plainer trial."""
    return sorted(finalists, key=lambda f: (not f.holds_guards, f.mean, f.trial is not None, f.trial, f.refitted))


def pareto_front(finalists: Iterable[Finalist]) -> list[Finalist]:
    """Of the trials that hold the guards, by their mean. The base may dominate them, and one stands for its ties."""
    held = [f for f in _by_mean(finalists) if f.holds_guards]
    held = [f for index, f in enumerate(held) if all(f.values != other.values for other in held[:index])]
    return [held[index] for index in next(fronts([f.values for f in held]), []) if held[index].trial is not None]


class Leaderboard:
    """Ranks the finalists.

    It takes clear evidence for a trial to displace the best starting point, and for one whose guards are in doubt to
    displace those that hold them. A refit is mostly better than its trial, so it has the benefit of the doubt.
    """

    def __init__(self, results: Results, starts: int, favours_refits: bool = True) -> None:
        """Trials numbered below `starts` are starting points, and so are their refits."""
        self._favours_refits = favours_refits and not results.objective.is_multiple
        self._results = results
        self._objective = results.objective
        self._starts = starts
        self._finalists: dict[tuple[int | None, bool], Finalist] = {}
        self.ranking: list[Finalist] = []
        """The winner, then the others, best first. Empty until a starting point or the base holds the guards."""

    def best_to_refit(self, trials: int) -> int:
        """Which of the first `trials` would win if there were no refits. If none holds the guards, the best of them."""
        plain = [f for f in self._finalists.values() if not f.refitted and (f.trial or 0) < trials]
        return next((f.trial for f in self._ranked(plain) if f.trial is not None), 0)

    def admit(self, trial: int | None, candidate: Candidate, refitted: bool = False) -> Finalist:
        """A candidate that has results on all of dev. The rival must have them on the guards' domains.

        The base is what a search falls back on, so no guard rules it out.
        """
        results, objective = self._results, self._objective
        rates = results.rates(candidate, results.dev)
        guards = GuardVerdict([], []) if trial is None else results.guards(candidate, results.dev)
        is_in_doubt = guards.may_hold and not guards.holds and not objective.is_multiple
        finalist = Finalist(
            trial, refitted, candidate, objective.value(rates), guards.holds, objective.values(rates), is_in_doubt
        )
        self._finalists[trial, refitted] = finalist
        self.ranking = self._ranked(self._finalists.values())
        return finalist

    @property
    def has_only_breakers(self) -> bool:
        """Whether there are finalists, and all of them clearly break a guard."""
        return bool(self._finalists) and not any(f.holds_guards or f.is_in_doubt for f in self._finalists.values())

    def best_first(self, finalists: Iterable[Finalist]) -> list[Finalist]:
        ranked = _by_mean(finalists)
        return sorted(ranked, key=lambda finalist: not self._is_far_ahead(finalist, ranked[0]))

    def _ranked(self, finalists: Collection[Finalist]) -> list[Finalist]:
        ranked = self.best_first(finalists)
        contenders = [f for f in ranked if f.holds_guards or self._is_far_ahead(f, _by_mean(finalists)[0])]
        start = next((f for f in contenders if f.trial is None or f.trial < self._starts), None)
        if start is None:
            return []
        winner = next(f for f in contenders if f is start or self._displaces(f, start))
        winner = next((f for f in contenders if self._stands_in_for(f, winner)), winner)
        return [winner, *(f for f in ranked if f is not winner)]

    def _is_far_ahead(self, finalist: Finalist, safest: Finalist) -> bool:
        """Whether one in doubt goes before the best of those that hold the guards."""
        return finalist.is_in_doubt and safest.holds_guards and self._displaces(finalist, safest)

    def _stands_in_for(self, refit: Finalist, plain: Finalist) -> bool:
        is_its_refit = refit.refitted and not plain.refitted and refit.trial == plain.trial
        is_as_safe = refit.holds_guards >= plain.holds_guards
        return self._favours_refits and is_its_refit and is_as_safe and not self._leads(plain, refit, REFIT_BENEFIT)

    def _displaces(self, finalist: Finalist, start: Finalist) -> bool:
        """With several objectives, the winner is a point of the front."""
        return self._objective.is_multiple or self._leads(finalist, start, EVIDENCE)

    def _leads(self, first: Finalist, second: Finalist, standard_errors: float) -> bool:
        gaps = self._results.differences(first.candidate, second.candidate, self._results.dev)
        return self._objective.difference(gaps).is_below(standard_errors)
