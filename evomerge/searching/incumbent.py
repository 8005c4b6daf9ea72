"""Where a search stands: the best trial that has been decoded, against which the others race."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from evomerge.evaluation.evaluator import Proxy
from evomerge.evaluation.paired import Difference
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.race import Race
from evomerge.study.objective import EVIDENCE, GuardVerdict, Rates

_LEAST_PENALTY, _MOST_PENALTY = 2.0, 16.0


class Undecodable(Exception):
    """A candidate could not be decoded, by a fault of its own."""


class _Estimate(NamedTuple):
    """Rates on all of dev, as far as some of it tells, and the paired differences that they come from."""

    rates: Rates
    gaps: Mapping[str, Difference]
    subset: Subset


class Incumbent:
    """It may break a guard. The longer it clearly does, the more the guards count in the races against it."""

    def __init__(self, workspace: Workspace, proxies: ProxySelector, first: Candidate) -> None:
        """`first` has been scored on all of dev."""
        self._workspace = workspace
        self._results = results = workspace.results
        self._objective = results.objective
        self._proxies = proxies
        self._first = first
        self.candidate = first
        self.rates = results.rates(first, results.dev)
        self.guards = results.guards(first, results.dev)
        self.heeds_guards = True
        self._penalty = _LEAST_PENALTY
        self._margins: Mapping[str, float] = {}
        self.decoded: dict[str, float] = {}
        """By fingerprint, each challenger's value with the guards at their least penalty."""

    def guards_with(self, candidate: Candidate) -> GuardVerdict:
        return self._results.guards(candidate, self._on_guards(candidate).subset)

    def holds_guards_by_a_margin(self, candidate: Candidate) -> bool:
        rates, gaps, _ = self._on_guards(candidate)
        return not self._objective.broken_guards(rates, self._results.rival_rates, self._margins_for(gaps))

    def may_hold_guards_with(self, candidate: Candidate) -> bool:
        """A quick test, by the proxy."""
        guarded = self._workspace.samples.pool.only(self._objective.guarded)
        return not self._breaks_clearly(self._estimate(candidate, self._results.rival, guarded, self._proxies.proxy), 1)

    def is_far_ahead_of(self, candidate: Candidate) -> bool:
        """In the mean alone, by decoding."""
        pool, proxy = self._workspace.samples.pool, self._proxies.proxy
        for one in (candidate, self.candidate):
            self._estimate(one, self._first, pool, proxy)
        gaps = self._results.differences(self.candidate, candidate, pool, proxy)
        return self._objective.difference(gaps).is_below(EVIDENCE)

    def race(self, samples: Sequence[Subset], proxy: Proxy | None, slack: float) -> Race:
        race = Race(self._results, self.candidate, samples, proxy, slack, known=self.rates)
        return replace(race, penalty=self._penalty * self.heeds_guards, margins=self._margins)

    def challenge(self, candidate: Candidate) -> bool:
        """Decode it, and take it if it is the better. Returns whether it was."""
        rates = self._rates_of(candidate)
        self._proxies.check_signal(candidate, self.candidate, self._workspace.samples.pool)
        race = self.race((), None, 0)
        if self.heeds_guards:
            self.decoded[candidate.fingerprint] = replace(race, penalty=_LEAST_PENALTY).penalised(rates)
        if is_better := race.penalised(rates) < race.penalised(self.rates):
            self.take(candidate)
        return is_better

    def take(self, candidate: Candidate) -> None:
        """Whether it is better or not."""
        self.rates = self._rates_of(candidate)
        if self.heeds_guards:
            self.guards = self.guards_with(candidate)
            self._margins = self._margins_for(self._on_guards(candidate).gaps)
        self.candidate = candidate

    def end_round(self) -> None:
        changed = self._penalty / 2 if self.guards.may_hold else self._penalty * 2
        self._penalty = min(_MOST_PENALTY, max(_LEAST_PENALTY, changed))

    def _rates_of(self, candidate: Candidate) -> Rates:
        rates = self._estimate(candidate, self._first, self._workspace.samples.pool, self._proxies.proxy).rates
        return {**rates, **self._on_guards(candidate).rates} if self.heeds_guards else rates

    def _on_guards(self, candidate: Candidate) -> _Estimate:
        """By full decoding, since a guard may turn on a word or two. One that is clearly broken needs no more clips."""
        for sample in self._workspace.samples.for_finalists:
            estimate = self._estimate(candidate, self._results.rival, sample.only(self._objective.guarded), None)
            if self._breaks_clearly(estimate, EVIDENCE):
                break
        return estimate

    def _estimate(self, candidate: Candidate, scored: Candidate, subset: Subset, proxy: Proxy | None) -> _Estimate:
        """`scored` has results on all of these domains' dev sets."""
        results, scorer, plan = self._results, self._workspace.scorer, Whole(self._results, subset, proxy)
        scorer.complete([scored], plan, self.candidate)
        [(_, failure)] = scorer.run([(candidate, plan)], self.candidate)
        if failure:
            raise Undecodable(str(failure))
        known = results.rates(scored, results.dev.only(list(subset.indices)))
        gaps = results.differences(candidate, scored, subset, proxy)
        return _Estimate({name: known[name] + gap.mean for name, gap in gaps.items()}, gaps, subset)

    def _breaks_clearly(self, estimate: _Estimate, standard_errors: float) -> bool:
        doubts = {guard: -standard_errors * noise for guard, noise in self._noise(estimate.gaps).items()}
        return bool(self._objective.broken_guards(estimate.rates, self._results.rival_rates, doubts))

    def _margins_for(self, gaps: Mapping[str, Difference]) -> dict[str, float]:
        """The noise of a small set can exceed the whole allowance, and no merge at all would then be safe enough."""
        return {guard: min(noise, self._objective.guards[guard] / 2) for guard, noise in self._noise(gaps).items()}

    def _noise(self, gaps: Mapping[str, Difference]) -> dict[str, float]:
        return {guard: self._objective.difference(gaps, guard).standard_error for guard in self._objective.guards}
