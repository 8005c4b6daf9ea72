"""The schedule of a search: propose, race, record, promote.

Everything in a round depends on the seed and on earlier rounds alone. So a resumed search walks the same schedule from
the top, finds the early answers stored, and goes on where it stopped.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from evomerge.errors import Discarded, RunError
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.race import Race
from evomerge.searching.samplers.probes import combinations, gains_over
from evomerge.searching.samplers.sampler import POPULATION, Opening, checked
from evomerge.searching.trials import Trial, TrialLog, best_trial
from evomerge.study.space import Start

_START_SLACK, _PROBE_SLACK, _SAMPLER_SLACK = 2.0, 1.0, 0.25
"""In standard errors. All else builds on the best starting point. A probe is tried only once, and one that is let go by
bad luck may leave a harmful parent in. But a loser still informs the sampler, so its trials are let go quickly."""

_PROMISING = 1.0
"""The lead, in standard errors, for which a trial is made a finalist while the search goes on."""


class _LimitReached(Exception):
    """A round was cut short, since no trial is left or there is no time for one."""


class Schedule:
    """Decides which points become trials, and which trials may become finalists."""

    def __init__(self, workspace: Workspace, log: TrialLog, budget: Budget, finalists: FinalistSelector) -> None:
        self._workspace = workspace
        self._study = workspace.study
        self._log = log
        self._budget = budget
        self._finalists = finalists
        self._proxies = ProxySelector(workspace)
        self._round = 0
        self._next_trial = 1

    def run(self) -> None:
        self._finalists.open(self._study.starts[0])
        with suppress(OutOfTime), self._workspace.monitor.calling(self._budget.check_spent):
            with suppress(_LimitReached):
                self._search()
            self._promote_last()
        self._finalists.refit()

    def _search(self) -> None:
        space, options = self._study.space, self._study.options
        kind = options.sampler_class
        starts = [self._log.trials[0], *self._play(self._study.starts[1:], _START_SLACK, lead=0)]
        origin = best_trial(starts)
        gains = []
        if kind.probes_first:
            gains = gains_over(origin, self._play(space.probes(origin.point), _PROBE_SLACK))
        if len(gains) > 1:
            gains += self._play(combinations(origin, gains), _PROBE_SLACK)
        opening = Opening(starts, self._log.trials[: self._next_trial], best_trial([origin, *gains]).point)
        sampler = kind(space.dimensions, opening, options.seed)
        while points := checked(sampler, sampler.ask(), space.dimensions):
            sampler.tell(self._play(points, _SAMPLER_SLACK))

    def _play(self, points: Sequence[Start], slack: float, lead: float = _PROMISING) -> list[Trial]:
        """One round: race the points against the incumbent, record them as trials, and promote the best."""
        first, end = self._next_trial, self._next_trial + len(points)
        # Those that are neither stored already nor past the limit of trials.
        due = points[len(self._log.trials) - first : max(0, (self._budget.trials or end) - first)]
        if points and (first < len(self._log.trials) or (due and self._has_time())):
            self._check_proxy()
            self._race(due, slack)
        trials = self._log.trials[first:end]
        if len(trials) < len(points):
            raise _LimitReached
        self._finalists.promote_best(trials, lead, self._proxies.proxy, on_schedule=True)
        self._round += 1
        self._next_trial = end
        return trials

    def _race(self, points: Sequence[Start], slack: float) -> None:
        if not points:
            return
        workspace, log = self._workspace, self._log
        race = self._finalists.race(workspace.samples.for_round(self._round), self._proxies.proxy, slack)
        workspace.monitor.activity = "racing"
        everything = Whole(workspace.results, workspace.samples.pool, race.proxy)
        workspace.scorer.complete([race.incumbent], everything, race.incumbent)
        self._budget.note_trials(len(log.trials))
        failures = []
        ended = workspace.scorer.run(self._entries(points, race), race.incumbent)
        for start, (candidate, failure) in zip(points, ended, strict=False):  # Fewer end if time runs out.
            outcome = None if failure else race.outcome(candidate)
            reason = str(failure) if failure else None
            log.append(
                Trial(len(log.trials), start.point, candidate, outcome, reason, self._round, self._budget.elapsed)
            )
            self._budget.book()
            if failure and not isinstance(failure, Discarded):
                failures.append(failure)
        if len(failures) == len(points) >= POPULATION:
            raise RunError(
                f"all {len(points)} trials of a generation failed, the last with {failures[-1]}. "
                "Mend that (if memory ran out, lower --workers); the same command then goes on."
            )

    def _entries(self, points: Sequence[Start], race: Race) -> Iterator[tuple[Candidate, Race]]:
        for start in points:
            if not self._has_time():
                return
            yield self._study.candidate(start), race

    def _promote_last(self) -> None:
        """A lead on the pool grows, in standard errors, with the root of the utterances that dev has beyond it."""
        share = len(self._workspace.samples.pool.keys) / len(self._workspace.results.dev.keys)
        self._finalists.promote_best(
            self._log.trials, _PROMISING * math.sqrt(share), self._proxies.proxy, on_schedule=False
        )

    def _check_proxy(self) -> None:
        """The one in use is the fastest that has held for every finalist so far."""
        proxy = self._proxies.check(self._finalists.latest)
        self._workspace.writer.set_screening(proxy.name if proxy else "exact")

    def _has_time(self) -> bool:
        """A trial is worth its race only if there is then time to make it a finalist, or for the refit."""
        finale = max(len(self._workspace.results.dev.keys), self._budget.reserve)
        return self._budget.affords(finale + len(self._workspace.samples.check.keys) / 4)
