"""Candidates run against the incumbent on the same utterances, in growing samples, until they fall behind."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.evaluator import Shortcut
from evomerge.evaluation.paired import Difference
from evomerge.searching.objective import Objective, Rates
from evomerge.searching.pareto import Values, clearance
from evomerge.searching.problem import Candidate
from evomerge.searching.results import Results
from evomerge.searching.samples import Selection

_MOST_NOISE = 0.5
"""What a shortcut may add to two models' differences, as a share of their sum of squares."""

_LEAST_KEPT = 0.5
"""The share of those differences that must survive it, as the slope of the screened ones on the exact ones."""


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
    results: Results
    objective: Objective
    base: Rates
    incumbent: Candidate
    samples: Sequence[Selection]
    shortcut: Shortcut | None
    slack: float
    """How many standard errors a candidate may be behind, and still go on."""

    rivals: Sequence[Values] = ()
    """The finalists' values, if there are several objectives."""

    def selections(self, candidate: Candidate) -> Iterator[Selection]:
        """Each must be scored before the next is drawn."""
        for sample in self.samples:
            yield sample
            if self._compare(candidate, sample).standing < -self.slack:
                return

    def outcome(self, candidate: Candidate) -> Outcome:
        *_, last = self.selections(candidate)
        return self._compare(candidate, last)

    def _compare(self, candidate: Candidate, sample: Selection) -> Outcome:
        results, objective = self.results, self.objective
        known = results.rates(self.incumbent, results.dev)
        gaps = results.differences(candidate, self.incumbent, sample, self.shortcut)
        # On a small sample one word can break a guard that all of dev would hold, so it gets the benefit of the doubt.
        unseen = {name: 1 - len(sample.indices[name]) / len(results.dev.indices[name]) for name in gaps}
        doubts = {name: Difference(0, gap.standard_error * math.sqrt(unseen[name])) for name, gap in gaps.items()}
        leeway = {guard: objective.difference(doubts, guard).standard_error for guard in objective.guards}
        rates = {name: known[name] + gap.mean for name, gap in gaps.items()}
        excess = sum(objective.broken_guards(rates, self.base, leeway).values())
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


def is_faithful(
    results: Results,
    first: Candidate,
    second: Candidate,
    sample: Selection,
    shortcut: Shortcut,
    yardstick: Shortcut | None = None,
) -> bool:
    """Whether a shortcut tells two models apart, utterance by utterance, as the yardstick or else full decoding does.

    One that erases their differences fails, and so does one whose own noise would drown them. Races are run between
    models like the first, so noise that is the second's alone is forgiven: an untuned base wavers far more.
    """
    (ours, theirs), (ours_screened, theirs_screened) = (
        [_capped(results.edits(candidate, sample, way)) for candidate in (first, second)]
        for way in (yardstick, shortcut)
    )
    exact, screened = ours - theirs, ours_screened - theirs_screened
    signal, noise = exact @ exact, np.square(exact - screened).sum()
    if exact @ screened >= _LEAST_KEPT * signal:
        noise = min(noise, 2 * np.square(ours - ours_screened).sum())
    return bool(noise <= _MOST_NOISE * signal)


def _capped(edits: Mapping[str, Sequence[Edits]]) -> NDArray[np.int64]:
    """So that one runaway transcript does not decide the matter."""
    return np.array([min(one.errors, one.length) for domain in edits.values() for one in domain])
