"""The schedule of a search.

It goes in rounds. A round's trials race against the incumbent, and its best may become a finalist, which is scored on
the whole dev sets at full fidelity. Only finalists can win. Everything in a round depends on the seed and on earlier
rounds alone, so a resumed search walks the same schedule from the top, finds the early answers stored, and goes on
where it stopped.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count

from evomerge.errors import RunError
from evomerge.evaluation.evaluator import Shortcut
from evomerge.searching.budget import Budget
from evomerge.searching.problem import Candidate, Problem
from evomerge.searching.proposals import propose
from evomerge.searching.racing import Outcome, Race, is_faithful
from evomerge.searching.results import Results
from evomerge.searching.sampler import POPULATION
from evomerge.searching.samples import Samples, Selection
from evomerge.searching.scorer import Scorer, Tick
from evomerge.searching.space import BASE, Start
from evomerge.searching.standings import Finalist, Standings, best_first
from evomerge.searching.trials import Trial, TrialLog, best_trial
from evomerge.store.run_folder import RunRecord

_SCREENING_SLACK, _FINALIST_SLACK = 0.25, 1.0
"""In standard errors. A loser still teaches the sampler, so screening is quick to let go."""

_PROMISING = 1.0
"""The lead, in standard errors, for which a trial is made a finalist while the search goes on."""


class _OutOfTime(Exception):
    pass


class Driver:
    def __init__(
        self,
        problem: Problem,
        results: Results,
        scorer: Scorer,
        log: TrialLog,
        budget: Budget,
        record: RunRecord,
        tick: Tick,
    ) -> None:
        self._problem, self._results, self._scorer, self._log = problem, results, scorer, log
        self._budget, self._record, self._tick = budget, record, tick
        self._base, self._starts = problem.baselines[BASE], len(problem.space.starts)
        lengths = {name: data.lengths for name, data in problem.data["dev"].items()}
        self._samples = Samples(lengths, problem.options.sample, problem.options.seed)
        self._inherited = len(log.trials)
        self._finalist_failures: dict[int, str] = {}
        self._shortcuts: list[Shortcut] = []
        self._scheduled: list[Finalist] = []
        """The finalists that the schedule has reached. One that a limit brought about does not steer later rounds."""

        self._promoted: set[str] = set()
        self._pace_from: tuple[int, float] | None = None
        self.activity = "starting"
        self.standings = Standings(results, problem.objective, self._base, self._starts)
        # Earlier finalists count from the outset, in case this command is stopped before the schedule reaches them.
        if not results.missing(self._base, results.dev):
            for number, candidate in [(None, self._base), *((n, log.trials[n].candidate) for n in record.finalists)]:
                if not results.missing(candidate, results.dev):
                    self.standings.admit(number, candidate)

    @property
    def failures(self) -> dict[int, str]:
        """Why trials could not be screened, or scored as finalists."""
        return {trial.number: trial.failure for trial in self._log.trials if trial.failure} | self._finalist_failures

    def seconds_to_trial_limit(self) -> float | None:
        """At the pace of this command's trials."""
        done, limit = len(self._log.trials), self._budget.trials
        if limit is None or self._pace_from is None or done == self._pace_from[0]:
            return None
        return max(0, limit - done) * (self._budget.elapsed - self._pace_from[1]) / (done - self._pace_from[0])

    def run(self) -> None:
        options = self._problem.options
        rounds = propose(self._problem.space, options.sampler, options.seed)
        self._open(next(rounds)[0])
        with suppress(_OutOfTime):
            trials, first = self._log.trials[:1], 1
            for round_number in count():
                points = rounds.send(trials)
                self._race(round_number, first, points)
                trials = self._log.trials[first : first + len(points)]
                first += len(points)
                if len(trials) < len(points):
                    break
                self._check_failures(trials)
                if best := self._most_promising(trials, 0 if first <= self._starts else _PROMISING):
                    self._promote(best, on_schedule=True)
            incumbent = best_first(self._scheduled)[0]
            if best := self._most_promising((t for t in self._log.trials if (t.value or 0) < incumbent.mean), 0):
                self._promote(best, on_schedule=False)

    def _open(self, start: Start) -> None:
        """The first trial and the base are scored in full, whatever the time limit. The likelier winner goes first."""
        results, scorer, objective = self._results, self._scorer, self._problem.objective
        candidate = self._problem.candidate(start.label, start.point)
        guarded = results.dev.only(list(objective.guards))
        self.activity = f"scoring trial 0 ({start.label}) on all of dev"
        scorer.complete([candidate], results.dev, None, None, self._tick)
        scorer.complete([self._base], guarded, None, candidate, self._tick)
        if not self._log.trials:
            rates = results.rates(candidate, results.dev)
            excess = sum(objective.broken_guards(rates, results.rates(self._base, guarded)).values())
            outcome = Outcome(len(results.dev.keys), objective.value(rates) + excess, lead=0.0, finished=True)
            self._log.append(Trial(0, start.point, candidate, outcome))
        self._scheduled.append(self._admit(0, candidate))
        self.activity = "scoring the base on all of dev"
        scorer.complete([self._base], results.dev, None, candidate, self._tick)
        self._scheduled.append(self.standings.admit(None, self._base))
        self._shortcuts = list(scorer.shortcuts(self._samples.check))
        self._unchecked = candidate

    def _race(self, round_number: int, first: int, points: Sequence[Start]) -> None:
        log, budget = self._log, self._budget
        due = range(len(log.trials), min(first + len(points), budget.trials or first + len(points)))
        if not (points and (first < len(log.trials) or (due and self._has_time()))):
            return
        shortcut = self._faithful_shortcut()
        if not due:
            return
        race = self._new_race(self._samples.for_screening(round_number), shortcut, _SCREENING_SLACK)
        self.activity = "racing"
        self._scorer.complete([race.incumbent], self._samples.pool, shortcut, race.incumbent, self._tick_in_time)
        self._pace_from = self._pace_from or (len(log.trials), budget.elapsed)
        numbers: dict[int, int] = {}

        def entries() -> Iterator[tuple[Candidate, Iterator[Selection]]]:
            for number in due:
                if not self._has_time():
                    return
                candidate = self._problem.candidate(points[number - first].label, points[number - first].point)
                numbers[id(candidate)] = number
                yield candidate, race.selections(candidate)

        ended: dict[int, Trial] = {}
        for candidate, error in self._scorer.score(entries(), shortcut, race.incumbent, self._tick_in_time):
            number = numbers.pop(id(candidate))
            outcome, failure = (None, str(error)) if error else (race.outcome(candidate), None)
            ended[number] = Trial(number, points[number - first].point, candidate, outcome, failure)
            while len(log.trials) in ended:
                log.append(ended.pop(len(log.trials)))
            budget.book()

    def _faithful_shortcut(self) -> Shortcut | None:
        """The fastest that has held for every finalist so far."""
        pair, sample = (self._unchecked, self._base), self._samples.check
        while self._shortcuts:
            shortcut = self._shortcuts[0]
            for candidate in (one for one in pair if self._results.missing(one, sample, shortcut)):
                self.activity = f"checking the shortcut {shortcut.name}"
                self._scorer.complete([candidate], sample, shortcut, candidate, self._tick_in_time)
            if is_faithful(self._results, *pair, sample, shortcut):
                break
            del self._shortcuts[0]
        self._record.screening = self._shortcuts[0].name if self._shortcuts else "exact"
        return next(iter(self._shortcuts), None)

    def _check_failures(self, trials: Sequence[Trial]) -> None:
        if len(trials) >= POPULATION and all(t.failure for t in trials) and trials[-1].number >= self._inherited:
            raise RunError(
                f"{len(trials)} trials in a row failed, the last with {trials[-1].failure}. "
                "Mend that (if memory ran out, lower --workers); the same command then goes on."
            )

    def _most_promising(self, trials: Iterable[Trial], lead: float) -> Trial | None:
        fresh = [trial for trial in trials if trial.candidate.fingerprint not in self._promoted]
        ahead = [trial for trial in fresh if trial.is_ahead(lead)]
        return best_trial(ahead) if ahead else None

    def _promote(self, trial: Trial, on_schedule: bool) -> None:
        results, candidate = self._results, trial.candidate
        if not self._budget.affords(len(results.missing(candidate, results.dev))):
            raise _OutOfTime
        self._promoted.add(candidate.fingerprint)
        self.activity = f"scoring trial {trial.number} on all of dev"
        race = self._new_race(self._samples.for_finalists(), None, _FINALIST_SLACK)
        entry = candidate, race.selections(candidate)
        [(_, error)] = self._scorer.score([entry], None, race.incumbent, self._tick_in_time)
        if error:
            self._finalist_failures[trial.number] = f"as a finalist, {error}"
            return
        self._unchecked = candidate
        if race.outcome(candidate).finished:
            finalist = self._admit(trial.number, candidate)
            if on_schedule:
                self._scheduled.append(finalist)

    def _admit(self, number: int, candidate: Candidate) -> Finalist:
        if number not in self._record.finalists:
            self._record.finalists[number] = round(self._budget.elapsed, 1)
            self._budget.book()
        self._promoted.add(candidate.fingerprint)
        return self.standings.admit(number, candidate)

    def _new_race(self, samples: Sequence[Selection], shortcut: Shortcut | None, slack: float) -> Race:
        results, incumbent = self._results, best_first(self._scheduled)[0].candidate
        base = results.rates(self._base, results.dev)
        return Race(results, self._problem.objective, base, incumbent, samples, shortcut, slack)

    def _has_time(self) -> bool:
        """A trial is worth its race only if there is also time to make it a finalist."""
        return self._budget.affords(len(self._results.dev.keys) + len(self._samples.check.keys))

    def _tick_in_time(self) -> None:
        self._tick()
        if self._budget.seconds_left == 0:
            raise _OutOfTime
