"""The finalists, and which of them wins."""

from collections.abc import Iterable
from dataclasses import dataclass

from evomerge.searching.objective import Objective
from evomerge.searching.problem import Candidate
from evomerge.searching.results import Results

_EVIDENCE = 2.0
"""The standard errors by which a trial must beat the best starting point on dev to displace it."""


@dataclass(frozen=True)
class Finalist:
    trial: int | None
    """None for the base."""

    candidate: Candidate
    mean: float
    holds_guards: bool


def best_first(finalists: Iterable[Finalist]) -> list[Finalist]:
    """Those that hold the guards, by their mean. On a draw the base leads, then the earlier trial."""
    return sorted(finalists, key=lambda f: (not f.holds_guards, f.mean, f.trial is not None, f.trial))


class Standings:
    def __init__(self, results: Results, objective: Objective, base: Candidate, starts: int) -> None:
        """Trials numbered below `starts` are starting points."""
        self._results, self._objective, self._base, self._starts = results, objective, base, starts
        self._finalists: dict[int | None, Finalist] = {}
        self.ranking: list[Finalist] = []
        """The winner, then the others, best first. Until the base is scored, only those that hold the guards."""

    @property
    def base(self) -> Finalist | None:
        return self._finalists.get(None)

    def admit(self, trial: int | None, candidate: Candidate) -> Finalist:
        """A candidate that has results on all of dev. The base must have them on the guards' domains."""
        results, objective = self._results, self._objective
        rates = results.rates(candidate, results.dev)
        broken = objective.broken_guards(rates, results.rates(self._base, results.dev.only(list(objective.guards))))
        self._finalists[trial] = finalist = Finalist(trial, candidate, objective.value(rates), not broken)
        ranked = best_first(f for f in self._finalists.values() if self.base or f.holds_guards)
        if start := next((f for f in ranked if f.trial is None or f.trial < self._starts), None):
            winner = next(f for f in ranked if f is start or self._displaces(f, start))
            self.ranking = [winner, *(f for f in ranked if f is not winner)]
        return finalist

    def _displaces(self, finalist: Finalist, start: Finalist) -> bool:
        gaps = self._results.differences(finalist.candidate, start.candidate, self._results.dev)
        return self._objective.difference(gaps).is_below(_EVIDENCE)
