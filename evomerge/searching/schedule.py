"""The schedule of a search.

It goes in rounds. A round's trials race against the incumbent, and its best may become a finalist, which is scored on
the whole dev sets at full fidelity. Only finalists can win. Everything in a round depends on the seed and on earlier
rounds alone, so a resumed search walks the same schedule from the top, finds the early answers stored, and goes on
where it stopped. When the trials or the time run out, the winner so far is refitted.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

from evomerge.errors import RunError
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.proxies import Screening
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer, Tick
from evomerge.scoring.subsets import Subset
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.pareto import dominates
from evomerge.searching.samplers.cmaes import POPULATION
from evomerge.searching.samplers.probes import propose
from evomerge.searching.trials import Trial, TrialLog, best_trial
from evomerge.store.run_folder import RunRecord
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE, Start
from evomerge.workers.worker import DISCARDED

_SCREENING_SLACK, _PROBE_SLACK, _START_SLACK = 0.25, 1.0, 2.0
"""In standard errors. A loser still teaches the sampler, so screening is quick to let go. But a probe is tried only
once, and one that is let go by bad luck may leave a harmful parent in. All else builds on the best starting point."""

_PROMISING = 1.0
"""The lead, in standard errors, for which a trial is made a finalist while the search goes on."""


def _may_be_blameless(trial: Trial) -> bool:
    """Whether it failed in a way that the machine could cause."""
    return bool(trial.failure and not trial.failure.startswith(DISCARDED))


class Driver:
    def __init__(
        self,
        problem: LoadedStudy,
        results: Results,
        scorer: Scorer,
        judge: FinalistSelector,
        log: TrialLog,
        budget: Budget,
        record: RunRecord,
        tick: Tick,
    ) -> None:
        self._problem, self._results, self._scorer, self.judge = problem, results, scorer, judge
        self._log, self._budget, self._record, self._tick = log, budget, record, tick
        self._samples, self._inherited = judge.samples, len(log.trials)
        self._pace_from: tuple[int, float] | None = None

    @property
    def failures(self) -> dict[int, str]:
        """Why trials could not be screened, or scored as finalists."""
        return {trial.number: trial.failure for trial in self._log.trials if trial.failure} | self.judge.failures

    def seconds_to_trial_limit(self) -> float | None:
        """At the pace of this command's trials."""
        done, limit = len(self._log.trials), self._budget.trials
        if limit is None or self._pace_from is None or done == self._pace_from[0]:
            return None
        return max(0, limit - done) * (self._budget.elapsed - self._pace_from[1]) / (done - self._pace_from[0])

    def run(self) -> None:
        options, judge, starts = self._problem.options, self.judge, len(self._problem.starts)
        rounds = propose(self._problem.space, self._problem.starts, options.sampler, options.seed)
        judge.open(next(rounds)[0])
        self._screening = Screening(self._results, self._scorer, self._samples.check)
        with suppress(OutOfTime):
            trials, first = self._log.trials[:1], 1
            for round_number in count():
                points = rounds.send(trials)
                self._race(round_number, first, points)
                trials = self._log.trials[first : first + len(points)]
                first += len(points)
                if len(trials) < len(points):
                    break
                self._check_failures(trials)
                lead = 0 if first <= starts else _PROMISING
                if best := self._most_promising(trials, lead):
                    self._promote(best, on_schedule=True)
                self._widen_front(trials, lead, on_schedule=True)
            # A lead on the pool grows, in standard errors, with the root of the utterances that dev has beyond it.
            lead = _PROMISING * math.sqrt(len(self._samples.pool.keys) / len(self._results.dev.keys))
            if best := self._most_promising(
                (t for t in self._log.trials if (t.value or 0) < judge.incumbent.mean), lead
            ):
                self._promote(best, on_schedule=False)
            self._widen_front(self._log.trials, lead, on_schedule=False)
        judge.refit()

    def _race(self, round_number: int, first: int, points: Sequence[Start]) -> None:
        log, budget = self._log, self._budget
        due = range(len(log.trials), min(first + len(points), budget.trials or first + len(points)))
        if not (points and (first < len(log.trials) or (due and self._has_time()))):
            return
        proxy = self._faithful_shortcut()
        if not due:
            return
        later = _PROBE_SLACK if points[0].is_probe else _SCREENING_SLACK
        slack = _START_SLACK if first < len(self._problem.starts) else later
        race = self.judge.race(self._samples.for_screening(round_number), proxy, slack)
        self.judge.activity = "racing"
        self._scorer.complete([race.incumbent], self._samples.pool, proxy, race.incumbent, self._tick_in_time)
        self._pace_from = self._pace_from or (len(log.trials), budget.elapsed)
        numbers: dict[int, int] = {}

        def entries() -> Iterator[tuple[Candidate, Iterator[Subset]]]:
            for number in due:
                if not self._has_time():
                    return
                candidate = self._problem.candidate(points[number - first])
                numbers[id(candidate)] = number
                yield candidate, race.subsets(candidate)

        ended: dict[int, Trial] = {}
        raced = self._scorer.score(entries(), proxy, race.incumbent, self._tick_in_time, race.samples)
        for candidate, error in raced:
            number = numbers.pop(id(candidate))
            outcome, failure = (None, str(error)) if error else (race.outcome(candidate), None)
            point = points[number - first].point
            ended[number] = Trial(number, point, candidate, outcome, failure, round_number, budget.elapsed)
            while len(log.trials) in ended and not _may_be_blameless(ended[len(log.trials)]):
                log.append(ended.pop(len(log.trials)))
            budget.book()
        if ended:
            self._scorer.check_health(race.incumbent, ended[len(log.trials)].failure, self._tick_in_time)
            for number in sorted(ended):
                log.append(ended[number])

    def _promote(self, trial: Trial, on_schedule: bool) -> None:
        if self.judge.confirms(trial, self._screening.proxy, self._tick_in_time):
            self.judge.promote(trial, on_schedule, self._tick_in_time)

    def _widen_front(self, trials: Sequence[Trial], lead: float, on_schedule: bool) -> None:
        """With several objectives, as many more finalists, from those that are clearest of being dominated."""
        judge, room = self.judge, len(self._problem.objective.aims)
        clear = [
            (t.outcome, t) for t in trials if t.outcome and t.outcome.finished and (t.outcome.clearance or 0) > lead
        ]
        for outcome, trial in sorted(clear, key=lambda pair: -(pair[0].clearance or 0)):
            is_fresh = trial.candidate.fingerprint not in judge.promoted
            if room and is_fresh and not any(dominates(rival, outcome.values) for rival in judge.rivals):
                self._promote(trial, on_schedule)
                room -= 1

    def _faithful_shortcut(self) -> Proxy | None:
        """The fastest that has held for every finalist so far."""
        judge, screening = self.judge, self._screening
        base = self._problem.baselines[BASE]
        screening.check(judge.latest, base, self._tick_in_time, partial(setattr, judge, "activity"))
        self._record.screening = screening.proxy.name if screening.proxy else "exact"
        return screening.proxy

    def _check_failures(self, trials: Sequence[Trial]) -> None:
        if len(trials) >= POPULATION and all(map(_may_be_blameless, trials)) and trials[-1].number >= self._inherited:
            raise RunError(
                f"all {len(trials)} trials of a generation failed, the last with {trials[-1].failure}. "
                "Mend that (if memory ran out, lower --workers); the same command then goes on."
            )

    def _most_promising(self, trials: Iterable[Trial], lead: float) -> Trial | None:
        fresh = [trial for trial in trials if trial.candidate.fingerprint not in self.judge.promoted]
        ahead = [trial for trial in fresh if trial.is_ahead(lead)]
        return best_trial(ahead) if ahead else None

    def _has_time(self) -> bool:
        """A trial is worth its race only if there is then time to make it a finalist, or for the refit."""
        finale = max(len(self._results.dev.keys), self._budget.reserve)
        return self._budget.affords(finale + len(self._samples.check.keys) / 4)

    def _tick_in_time(self) -> None:
        self._tick()
        if self._budget.is_spent:
            raise OutOfTime
