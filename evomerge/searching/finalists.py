"""The scoring at full fidelity that decides the winner: of the first trial, the base, finalists and the refit."""

import math
from collections.abc import Sequence

from evomerge.errors import Halted, InputError, RunError, is_disk_full
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer, Tick
from evomerge.scoring.subsets import Samples, Subset
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.leaderboard import EVIDENCE, Finalist, Leaderboard, best_first
from evomerge.searching.pareto import Values
from evomerge.searching.race import Outcome, Race
from evomerge.searching.refitter import Refitter
from evomerge.searching.trials import Trial, TrialLog
from evomerge.store.run_folder import RunRecord
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE, Start

_FINALIST_SLACK, _BASE_SLACK = 1.0, 2.0
"""In standard errors."""

_WORTH_THE_REFIT = 3.0
"""The lead for which a trial may take the refit's time. The luckiest of a few dozen trials leads a race by two standard
errors, then falls short of that at full fidelity, and the run would end with neither."""


class FinalistSelector:
    def __init__(
        self,
        problem: LoadedStudy,
        results: Results,
        scorer: Scorer,
        refitter: Refitter,
        log: TrialLog,
        budget: Budget,
        record: RunRecord,
        tick: Tick,
    ) -> None:
        self._problem, self._results, self._scorer, self._refitter = problem, results, scorer, refitter
        self._log, self._budget, self._record, self._tick = log, budget, record, tick
        self._base = problem.baselines[BASE]
        lengths = {name: data.lengths for name, data in problem.data["dev"].items()}
        self.samples = Samples(lengths, problem.options.sample, problem.options.seed)
        self.standings = Leaderboard(results, problem.objective, self._base, len(problem.starts))
        self.activity = "starting"
        self.notes: list[str] = []
        self.failures = record.failed_finalists
        self.promoted: set[str] = set()
        """Fingerprints of those that have had their chance to become finalists."""

        self._scheduled: list[Finalist] = []
        """The finalists that the schedule has reached. One that a limit brought about does not steer later rounds."""

        self._admit_earlier()

    @property
    def incumbent(self) -> Finalist:
        return best_first(self._scheduled)[0]

    @property
    def rivals(self) -> list[Values]:
        """What a trial must not be dominated by. Empty for a single objective."""
        return [f.values for f in self._scheduled if f.holds_guards and self._problem.objective.is_multiple]

    @property
    def base_mean(self) -> float | None:
        """Once it is known on all of dev."""
        return next((finalist.mean for finalist in self.standings.ranking if finalist.trial is None), None)

    def race(self, samples: Sequence[Subset], proxy: Proxy | None, slack: float) -> Race:
        results, objective = self._results, self._problem.objective
        base = results.rates(self._base, results.guarded)
        return Race(results, objective, base, self.incumbent.candidate, samples, proxy, slack, self.rivals)

    def open(self, start: Start) -> None:
        """Whatever the time limit, the first trial is scored in full, and the base until it is clearly behind."""
        results, scorer, objective = self._results, self._scorer, self._problem.objective
        self.latest = candidate = self._problem.candidate(start)
        self.activity = f"scoring trial 0 ({start.label}) on all of dev"
        scorer.complete([candidate], results.dev, None, None, self._tick)
        scorer.complete([self._base], results.guarded, None, candidate, self._tick)
        if not self._log.trials:
            rates = results.rates(candidate, results.dev)
            excess = sum(objective.broken_guards(rates, results.rates(self._base, results.guarded)).values())
            values = [value + excess for value in objective.values(rates) if objective.is_multiple]
            outcome = Outcome(len(results.dev.keys), objective.value(rates) + excess, 0.0, True, values)
            self._log.append(Trial(0, start.point, candidate, outcome, seconds=self._budget.elapsed))
        self._scheduled.append(first := self._admit(0, candidate))
        self.activity = "scoring the base"
        may_lose = first.holds_guards and not objective.is_multiple
        race = self.race(self.samples.for_base, None, _BASE_SLACK if may_lose else math.inf)
        for sample in race.subsets(self._base):
            scorer.complete([self._base], sample, None, candidate, self._tick)
        if race.outcome(self._base).finished:
            self._scheduled.append(self.standings.admit(None, self._base))
        self._reserve_for_refit()

    def confirms(self, trial: Trial, proxy: Proxy | None, tick: Tick) -> bool:
        """Whether its lead holds beyond the pool, by the proxy. On a large dev set a finalist costs many races."""
        candidate, samples = trial.candidate, self.samples
        if trial.number in self.failures:
            self.promoted.add(candidate.fingerprint)
            return False
        if not proxy or len(self._results.dev.keys) <= 2 * len(samples.pool.keys):
            return True
        self.activity = f"racing trial {trial.number} on more of dev"
        race = self.race(samples.for_finalists()[1:], proxy, 0.0)
        for sample in race.subsets(candidate):
            self._scorer.complete([race.incumbent], sample, proxy, race.incumbent, tick)
            [(_, error)] = self._scorer.score([(candidate, [sample])], proxy, race.incumbent, tick)
            if error:
                self._fail(trial, f"on more of dev, {error}")
                break
        else:
            if race.outcome(candidate).standing > (0.0 if trial.number < len(self._problem.starts) else EVIDENCE):
                return True
        self.promoted.add(candidate.fingerprint)
        return False

    def promote(self, trial: Trial, on_schedule: bool, tick: Tick) -> None:
        candidate, budget = trial.candidate, self._budget
        due = len(self._results.missing(candidate, self._results.dev))
        if due and not budget.affords(due + budget.reserve):
            if not (trial.is_ahead(_WORTH_THE_REFIT) and budget.affords(due)):
                raise OutOfTime
            budget.reserve = 0.0  # So clear a gain is worth more than a refit.
        self.promoted.add(candidate.fingerprint)
        self.activity = f"scoring trial {trial.number} on all of dev"
        race = self.race(self.samples.for_finalists(), None, _FINALIST_SLACK)
        [(_, error)] = self._scorer.score([(candidate, race.subsets(candidate))], None, race.incumbent, tick)
        if error:
            self._fail(trial, f"as a finalist, {error}")
            return
        self.latest = candidate
        if race.outcome(candidate).finished:
            finalist = self._admit(trial.number, candidate)
            if on_schedule:
                self._scheduled.append(finalist)
            self._reserve_for_refit()

    def refit(self) -> None:
        number, work, budget = self.standings.best_to_refit.trial, self._refit_work(), self._budget
        assert number is not None
        in_time = number in self._record.refits or budget.affords(work, cautious=False)
        try:
            if work and in_time:
                self._score_refit(self._log.trials[number])
        except OutOfTime:
            in_time = False
        except (InputError, RunError) as error:
            if isinstance(error, Halted) or is_disk_full(error):
                raise
            self.notes.append(f"The refit of trial {number} failed: {error}")
        if work and not in_time:
            minutes = math.ceil(budget.limit_for(work) / 60)
            self.notes.append(f"There was no time to refit trial {number}. To have that, use --minutes {minutes}.")
        if number in self._record.lost_refits:
            self.notes.append(f"The refit of trial {number} fell behind on a part of dev, and was dropped.")

    def settle_base(self) -> None:
        """The results need the base on all of dev anyway. If it lost its race by a fluke, it wins now."""
        self._scorer.complete([self._base], self._results.dev, None, self.standings.ranking[0].candidate, self._tick)
        self.standings.admit(None, self._base)

    def _fail(self, trial: Trial, reason: str) -> None:
        self._scorer.check_health(self.incumbent.candidate, reason, self._tick)
        self.failures[trial.number] = reason
        self._budget.book()

    def _reserve_for_refit(self) -> None:
        work = self._refit_work()
        self._budget.reserve = work if self._budget.affords(work, cautious=False) else 0.0

    def _refit_work(self) -> float:
        """In utterances, with its scoring. Zero if the leader cannot be refitted, or has been."""
        leader = self.standings.best_to_refit
        if leader.trial in self._record.lost_refits or any(
            f.refitted and f.trial == leader.trial for f in self.standings.ranking
        ):
            return 0.0
        cost = self._refitter.cost(leader.candidate.recipe, self._budget.lanes)
        return cost and cost + len(self._results.dev.keys)

    def _score_refit(self, trial: Trial) -> None:
        def tick() -> None:
            self._tick()
            if self._budget.is_overdrawn:
                raise OutOfTime

        self.activity = f"refitting trial {trial.number}"
        candidate = self._refitter.refitted(trial, tick)
        self._budget.book()
        self.activity = f"scoring the refit of trial {trial.number} on all of dev"
        race = self.race(self.samples.for_finalists(), None, _FINALIST_SLACK)
        # Whatever the time: a machine that has slowed down would otherwise waste all the time that was kept for this.
        for sample in race.subsets(candidate):
            self._scorer.complete([candidate], sample, None, trial.candidate, self._tick)
        if race.outcome(candidate).finished:
            self._admit(trial.number, candidate, refitted=True)
        else:
            self._record.lost_refits.append(trial.number)

    def _admit(self, number: int, candidate: Candidate, refitted: bool = False) -> Finalist:
        times = self._record.refitted_finalists if refitted else self._record.finalists
        if number not in times:
            times[number] = round(self._budget.elapsed, 1)
            self._budget.book()
        self.promoted.add(candidate.fingerprint)
        return self.standings.admit(number, candidate, refitted)

    def _admit_earlier(self) -> None:
        """Earlier finalists count from the outset, in case this command stops before the schedule reaches them."""
        results, trials = self._results, self._log.trials

        def admit(number: int | None, candidate: Candidate, refitted: bool = False) -> None:
            if not results.missing(candidate, results.dev):
                self.standings.admit(number, candidate, refitted)

        if results.missing(self._base, results.guarded):
            return
        admit(None, self._base)
        for number in self._record.finalists:
            admit(number, trials[number].candidate)
        for number in self._record.refitted_finalists:
            admit(number, self._refitter.refitted(trials[number], self._tick), refitted=True)
