"""Candidates run against the incumbent on the same utterances, in growing samples, until they fall behind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from evomerge.evaluation.evaluator import Proxy
from evomerge.evaluation.paired import Difference
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Request
from evomerge.scoring.subsets import Subset
from evomerge.searching.pareto import Values, clearance


@dataclass(frozen=True)
class Outcome:
    """Where a race ended."""

    utterances: int
    value: float
    """The incumbent's mean on all of dev, plus the paired difference, plus what guards seem to be broken by."""

    lead: float
    """Over the incumbent, in standard errors. Zero or less for one that is behind, or seems to break a guard."""

    finished: bool
    """Whether it ran on the largest sample."""

    values: list[float] = field(default_factory=list)
    """As `value`, for each of several objectives."""

    clearance: float | None = None
    """With those: as `lead`, how far it is from being dominated by a finalist."""

    @property
    def standing(self) -> float:
        """A candidate is of use if it has the lowest mean, or if nothing dominates it."""
        return self.lead if self.clearance is None else max(self.lead, self.clearance)


@dataclass(frozen=True)
class Race:
    """The rules of a race. It has no state: from the results so far, it says what to score next, or how it ended."""

    results: Results
    incumbent: Candidate
    samples: Sequence[Subset]
    proxy: Proxy | None
    slack: float
    """How many standard errors a candidate may be behind, and still go on."""

    rivals: Sequence[Values] = ()
    """The finalists' values, if there are several objectives."""

    def next_request(self, candidate: Candidate) -> Request | None:
        step = self._walk(candidate)
        return step if isinstance(step, Request) else None

    def outcome(self, candidate: Candidate) -> Outcome:
        """Once it needs nothing more."""
        step = self._walk(candidate)
        assert isinstance(step, Outcome)
        return step

    def _walk(self, candidate: Candidate) -> Request | Outcome:
        for sample, following in zip_longest(self.samples, self.samples[1:]):
            if self.results.missing(self.incumbent, sample, self.proxy):
                return Request(self.incumbent, sample, self.proxy)
            if self.results.missing(candidate, sample, self.proxy):
                return Request(candidate, sample, self.proxy, following)
            outcome = self._compare(candidate, sample)
            if outcome.standing < -self.slack:
                break
        return outcome

    def _compare(self, candidate: Candidate, sample: Subset) -> Outcome:
        results, objective = self.results, self.results.objective
        known = results.rates(self.incumbent, results.dev)
        gaps = results.differences(candidate, self.incumbent, sample, self.proxy)
        # On a small sample one word can break a guard that all of dev would hold, so it gets the benefit of the doubt.
        unseen = {name: 1 - len(sample.indices[name]) / len(results.dev.indices[name]) for name in gaps}
        errors = {name: Difference(0, gap.standard_error * math.sqrt(unseen[name])) for name, gap in gaps.items()}
        leeway = {guard: objective.difference(errors, guard).standard_error for guard in objective.guards}
        rates = {name: known[name] + gap.mean for name, gap in gaps.items()}
        excess = sum(objective.broken_guards(rates, results.base_rates, leeway).values())
        overall = objective.difference(gaps)
        behind = overall.mean + excess
        spread = math.hypot(overall.standard_error, excess)
        lead = -behind / spread if spread else 0.0
        outcome = Outcome(
            utterances=len(sample.keys),
            value=objective.value(known) + behind,
            lead=min(lead, 0.0) if excess else lead,
            finished=sample is self.samples[-1],
        )
        if not self.rivals:
            return outcome
        values = [value + excess for value in objective.values(rates)]
        spreads = [math.hypot(objective.difference(gaps, aim).standard_error, excess) for aim in objective.aims]
        clear = clearance(values, spreads, self.rivals)
        return replace(outcome, values=values, clearance=min(clear, 0.0) if excess else clear)
