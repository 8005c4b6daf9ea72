"""Candidates run against the incumbent on the same utterances, in growing samples, until they fall behind."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Request
from evomerge.scoring.subsets import Subset
from evomerge.searching.pareto import Values, clearance
from evomerge.study.objective import Rates

_AHEAD = 0.3
"""The lead, in standard errors, with which a race more likely than not survives its next sample."""


@dataclass(frozen=True)
class Outcome:
    """Where a race ended."""

    utterances: int
    value: float
    """The incumbent's mean on all of dev, plus the paired difference, plus the penalty for guards."""

    lead: float
    """Over the incumbent, in standard errors. Zero or less for one that is behind, or is worse for the guards."""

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

    known: Rates | None = None
    """The incumbent's rates on all of dev, if those are only estimates."""

    penalty: float = 1.0
    """What a point beyond a guard counts, in points of the mean."""

    margins: Mapping[str, float] = field(default_factory=dict)
    """By how much each guard is to be undercut."""

    def next_request(self, candidate: Candidate) -> Request | None:
        step = self._walk(candidate)
        return step if isinstance(step, Request) else None

    def outcome(self, candidate: Candidate) -> Outcome:
        """Once it needs nothing more."""
        step = self._walk(candidate)
        assert isinstance(step, Outcome)
        return step

    def penalised(self, rates: Rates) -> float:
        return self.results.objective.value(rates) + self.penalty * sum(self._excess(rates).values())

    def _excess(self, rates: Rates) -> dict[str, float]:
        return self.results.objective.broken_guards(rates, self.results.rival_rates, self.margins)

    def _walk(self, candidate: Candidate) -> Request | Outcome:
        is_ahead = False
        for sample, following in zip_longest(self.samples, self.samples[1:]):
            if self.results.missing(self.incumbent, sample, self.proxy):
                return Request(self.incumbent, sample, self.proxy)
            if self.results.missing(candidate, sample, self.proxy):
                return Request(candidate, sample, self.proxy, following, is_ahead)
            outcome = self._compare(candidate, sample)
            if outcome.standing < -self.slack:
                break
            is_ahead = outcome.standing > _AHEAD
        return outcome

    def _compare(self, candidate: Candidate, sample: Subset) -> Outcome:
        results, objective = self.results, self.results.objective
        known = self.known or results.rates(self.incumbent, results.dev)
        gaps = results.differences(candidate, self.incumbent, sample, self.proxy)
        rates = {name: known[name] + gap.mean for name, gap in gaps.items()}
        own, theirs = self._excess(rates), self._excess(known)
        excess = self.penalty * sum(own.values())
        is_more_forgetful = excess > self.penalty * sum(theirs.values())
        # On a small sample one word can break a guard that all of dev would hold, so its noise counts too.
        doubt = self.penalty * math.hypot(*(objective.difference(gaps, guard).standard_error for guard in own | theirs))
        spread = math.hypot(objective.difference(gaps).standard_error, doubt)
        value = self.penalised(rates)
        lead = (self.penalised(known) - value) / spread if spread else 0.0
        outcome = Outcome(
            utterances=len(sample.keys),
            value=value,
            lead=min(lead, 0.0) if is_more_forgetful else lead,
            finished=sample is self.samples[-1],
        )
        if not self.rivals:
            return outcome
        values = [value + excess for value in objective.values(rates)]
        spreads = [math.hypot(objective.difference(gaps, aim).standard_error, doubt) for aim in objective.aims]
        clear = clearance(values, spreads, self.rivals)
        return replace(outcome, values=values, clearance=min(clear, 0.0) if is_more_forgetful else clear)
