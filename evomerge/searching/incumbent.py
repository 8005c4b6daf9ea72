"""Where a search stands: the best trial that has been decoded, against which the others race."""

from collections.abc import Sequence
from dataclasses import replace

from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.race import Race
from evomerge.study.objective import Rates

_LEAST_PENALTY, _MOST_PENALTY = 2.0, 16.0


class Incumbent:
    """It may break a guard. The longer it does, the more the guards count in the races against it."""

    def __init__(self, workspace: Workspace, proxies: ProxySelector, first: Candidate) -> None:
        """`first` has been scored on all of dev."""
        self._workspace = workspace
        self._results = results = workspace.results
        self._proxies = proxies
        self._first = first
        self.candidate = first
        self.rates = results.rates(first, results.dev)
        """On all of dev, as far as they can be told."""

        self.heeds_guards = True
        self._penalty = _LEAST_PENALTY
        self._margins: dict[str, float] = {}

    @property
    def holds_guards(self) -> bool:
        return not self._results.objective.broken_guards(self.rates, self._results.base_rates)

    def holds_guards_with(self, candidate: Candidate) -> bool:
        rates = self._estimate_on(candidate, self._results.base, self._guarded, None)
        return not self._results.objective.broken_guards(rates, self._results.base_rates)

    def race(self, samples: Sequence[Subset], proxy: Proxy | None, slack: float) -> Race:
        race = Race(self._results, self.candidate, samples, proxy, slack, known=self.rates)
        return replace(race, penalty=self._penalty * self.heeds_guards, margins=self._margins)

    def challenge(self, candidate: Candidate) -> bool:
        """Decode it, and take it if it is the better. Returns whether it was."""
        rates = self.estimate(candidate)
        self._proxies.check_signal(candidate, self.candidate, self._workspace.samples.pool)
        race = self.race((), None, 0)
        if is_better := race.penalised(rates) < race.penalised(self.rates):
            self.take(candidate)
        return is_better

    def take(self, candidate: Candidate) -> None:
        """Whether it is better or not."""
        results, objective = self._results, self._results.objective
        self.rates = self.estimate(candidate)
        self.candidate = candidate
        if self.heeds_guards:
            gaps = results.differences(candidate, results.base, self._guarded)
            # The noise of a small set can exceed the whole allowance, and not even the base would then be safe enough.
            self._margins = {
                guard: min(objective.difference(gaps, guard).standard_error, limit / 2)
                for guard, limit in objective.guards.items()
            }

    def end_round(self) -> None:
        if self.heeds_guards:
            changed = self._penalty / 2 if self.holds_guards else self._penalty * 2
            self._penalty = min(_MOST_PENALTY, max(_LEAST_PENALTY, changed))

    def estimate(self, candidate: Candidate) -> Rates:
        """From its differences on the pool. Guards are decoded in full, since they may turn on a word or two."""
        pool = self._workspace.samples.pool
        exact = self._guarded if self.heeds_guards else pool.only([])
        others = pool.only([name for name in pool.indices if name not in exact.indices])
        return {
            **self._estimate_on(candidate, self._results.base, exact, None),
            **self._estimate_on(candidate, self._first, others, self._proxies.proxy),
        }

    def _estimate_on(self, candidate: Candidate, scored: Candidate, subset: Subset, proxy: Proxy | None) -> Rates:
        """`scored` has results on all of these domains' dev sets."""
        results = self._results
        self._workspace.scorer.complete([scored, candidate], Whole(results, subset, proxy), self.candidate)
        known = results.rates(scored, results.dev.only(list(subset.indices)))
        gaps = results.differences(candidate, scored, subset, proxy)
        return {name: known[name] + gap.mean for name, gap in gaps.items()}

    @property
    def _guarded(self) -> Subset:
        return self._workspace.samples.pool.only(self._results.objective.guarded)
