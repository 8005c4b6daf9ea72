"""The scoring at full fidelity that decides the winner: of the first trial, the base, finalists and the refit."""

import math
from collections.abc import Sequence

from evomerge.errors import Halted, InputError, RunError, is_disk_full
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.leaderboard import EVIDENCE, Finalist, Leaderboard, best_first
from evomerge.searching.pareto import Values, dominates
from evomerge.searching.race import Outcome, Race
from evomerge.searching.trials import Trial, TrialLog, best_trial
from evomerge.study.space import Start

_FINALIST_SLACK, _BASE_SLACK = 1.0, 2.0
"""In standard errors."""

_WORTH_THE_REFIT = 3.0
"""The lead for which a trial may take the refit's time. The luckiest of a few dozen trials leads a race by two standard
errors, then falls short of that at full fidelity, and the run would end with neither."""


class FinalistSelector:
    """Scores promising candidates on all of dev, and enters them on the leaderboard. Only those can win."""

    def __init__(self, workspace: Workspace, log: TrialLog, budget: Budget) -> None:
        self._workspace = workspace
        self._study = workspace.study
        self._results = workspace.results
        self._scorer = workspace.scorer
        self._writer = workspace.writer
        self._log = log
        self._budget = budget
        self.leaderboard = Leaderboard(self._results, len(self._study.starts))
        self.notes: list[str] = []
        self._tried: set[str] = set()
        """Fingerprints of those that have had their chance to become finalists."""

        self._scheduled: list[Finalist] = []
        """The finalists that the schedule has reached. One that a limit brought about does not steer later rounds."""

    @property
    def incumbent(self) -> Finalist:
        return best_first(self._scheduled)[0]

    def race(self, samples: Sequence[Subset], proxy: Proxy | None, slack: float) -> Race:
        return Race(self._results, self.incumbent.candidate, samples, proxy, slack, self._rivals)

    def open(self, start: Start) -> None:
        """Whatever the time limit, the first trial is scored in full, and the base until it is clearly behind."""
        results, objective, base = self._results, self._study.objective, self._results.base
        self._admit_earlier()
        self.latest = candidate = self._study.candidate(start)
        self._announce(f"scoring trial 0 ({start.label}) on all of dev")
        self._scorer.complete([candidate], Whole(results, results.dev))
        self._scorer.complete([base], Whole(results, results.guarded), candidate)
        if not self._log.trials:
            rates = results.rates(candidate, results.dev)
            excess = sum(objective.broken_guards(rates, results.base_rates).values())
            values = [value + excess for value in objective.values(rates) if objective.is_multiple]
            outcome = Outcome(len(results.dev.keys), objective.value(rates) + excess, 0.0, True, values)
            self._log.append(Trial(0, start.point, candidate, outcome, seconds=self._budget.elapsed))
        self._scheduled.append(self._admit(0, candidate))
        self._announce("scoring the base")
        may_lose = self.incumbent.holds_guards and not objective.is_multiple
        race = self.race(self._workspace.samples.for_base, None, _BASE_SLACK if may_lose else math.inf)
        self._scorer.complete([base], race, candidate)
        if race.outcome(base).finished:
            self._scheduled.append(self.leaderboard.admit(None, base))
        self._reserve_for_refit()

    def promote_best(self, trials: Sequence[Trial], lead: float, proxy: Proxy | None, on_schedule: bool) -> None:
        """Of the trials that ended their races ahead by `lead` standard errors, the best may become a finalist.

        With several objectives so may as many more, from those that are clearest of being dominated.
        """
        ahead = [trial for trial in trials if trial.is_ahead(lead) and trial.candidate.fingerprint not in self._tried]
        if not on_schedule:  # They may have raced against an earlier incumbent.
            ahead = [trial for trial in ahead if (trial.value or 0) < self.incumbent.mean]
        if ahead:
            self._promote(best_trial(ahead), proxy, on_schedule)
        room = len(self._study.objective.aims)
        for trial in sorted(trials, key=lambda trial: -trial.clearance):
            if not (room and trial.outcome and trial.clearance > lead):
                break
            is_dominated = any(dominates(rival, trial.outcome.values) for rival in self._rivals)
            if not is_dominated and trial.candidate.fingerprint not in self._tried:
                self._promote(trial, proxy, on_schedule)
                room -= 1

    def refit(self) -> None:
        """Of the trial that would win without one."""
        number = self.leaderboard.best_to_refit.trial
        assert number is not None
        work = self._refit_work()
        try:
            if work:
                self._score_refit(self._log.trials[number], work)
        except OutOfTime:
            minutes = math.ceil(self._budget.limit_for(work) / 60)
            self.notes.append(f"There was no time to refit trial {number}. To have that, use --minutes {minutes}.")
        except (InputError, RunError) as error:
            if isinstance(error, Halted) or is_disk_full(error):
                raise
            self.notes.append(f"The refit of trial {number} failed: {error}")
        plan = self._study.calibration
        if len(plan.teachers) > 1 and not plan.teachers_of(self._log.trials[number].candidate.recipe):
            self.notes.append(f"Trial {number} is not refitted, since it uses only one model that has audio.")
        if number in self._writer.record.lost_refits:
            self.notes.append(f"The refit of trial {number} fell behind on a part of dev, and was dropped.")

    def settle_base(self) -> None:
        """The results need the base on all of dev anyway. If it lost its race by a fluke, it wins now."""
        results = self._results
        self._scorer.complete([results.base], Whole(results, results.dev), self.leaderboard.ranking[0].candidate)
        self.leaderboard.admit(None, results.base)

    @property
    def _rivals(self) -> list[Values]:
        """What a trial must not be dominated by. Empty for a single objective."""
        return [one.values for one in self._scheduled if one.holds_guards and self._study.objective.is_multiple]

    def _promote(self, trial: Trial, proxy: Proxy | None, on_schedule: bool) -> None:
        self._tried.add(trial.candidate.fingerprint)
        if trial.number in self._writer.record.failed_finalists or not self._confirms(trial, proxy):
            return
        self._claim_time(trial)
        self._announce(f"scoring trial {trial.number} on all of dev")
        outcome = self._finish(trial, self._final_race(), "as a finalist")
        if outcome:
            self.latest = trial.candidate
        if outcome and outcome.finished:
            finalist = self._admit(trial.number, trial.candidate)
            if on_schedule:
                self._scheduled.append(finalist)
            self._reserve_for_refit()

    def _confirms(self, trial: Trial, proxy: Proxy | None) -> bool:
        """Whether its lead holds beyond the pool, by the proxy. On a large dev set a finalist costs many races."""
        samples = self._workspace.samples
        if not proxy or len(self._results.dev.keys) <= 2 * len(samples.pool.keys):
            return True
        self._announce(f"racing trial {trial.number} on more of dev")
        outcome = self._finish(trial, self.race(samples.for_finalists[1:], proxy, 0.0), "on more of dev")
        return bool(outcome and outcome.standing > (0.0 if trial.number < len(self._study.starts) else EVIDENCE))

    def _claim_time(self, trial: Trial) -> None:
        due = len(self._results.missing(trial.candidate, self._results.dev))
        if due and not self._budget.affords(due + self._budget.reserve):
            if not (trial.is_ahead(_WORTH_THE_REFIT) and self._budget.affords(due)):
                raise OutOfTime
            self._budget.reserve = 0.0  # So clear a gain is worth more than a refit.

    def _final_race(self) -> Race:
        return self.race(self._workspace.samples.for_finalists, None, _FINALIST_SLACK)

    def _finish(self, trial: Trial, race: Race, stage: str) -> Outcome | None:
        """None if it fails."""
        [(_, failure)] = self._scorer.run([(trial.candidate, race)], race.incumbent)
        if failure:
            self._writer.fail_finalist(trial.number, f"{stage}, {failure}")
        return None if failure else race.outcome(trial.candidate)

    def _reserve_for_refit(self) -> None:
        work = self._refit_work()
        self._budget.reserve = work if self._budget.affords(work, cautious=False) else 0.0

    def _refit_work(self) -> float:
        """In utterances, with its scoring. Zero if the leader cannot be refitted, or has been."""
        leader = self.leaderboard.best_to_refit
        refitted = [one.trial for one in self.leaderboard.ranking if one.refitted]
        if leader.trial in (*self._writer.record.lost_refits, *refitted):
            return 0.0
        cost = self._study.calibration.refit_cost(leader.candidate.recipe, self._budget.lanes)
        return cost and cost + len(self._results.dev.keys)

    def _score_refit(self, trial: Trial, work: float) -> None:
        if not (trial.number in self._writer.record.refits or self._budget.affords(work, cautious=False)):
            raise OutOfTime
        self._announce(f"refitting trial {trial.number}")
        with self._workspace.monitor.calling(self._budget.check_overdrawn):
            candidate = self._workspace.fitter.refit(trial.number, trial.candidate)
        self._budget.book()
        self._announce(f"scoring the refit of trial {trial.number} on all of dev")
        race = self._final_race()
        # Whatever the time: a machine that has slowed down would otherwise waste all the time that was kept for this.
        self._scorer.complete([candidate], race, trial.candidate)
        if race.outcome(candidate).finished:
            self._admit(trial.number, candidate, refitted=True)
        else:
            self._writer.lose_refit(trial.number)

    def _admit(self, number: int, candidate: Candidate, refitted: bool = False) -> Finalist:
        if number not in self._writer.record.finalist_times(refitted):
            self._writer.add_finalist(number, refitted, self._budget.elapsed)
            self._budget.book()
        self._tried.add(candidate.fingerprint)
        return self.leaderboard.admit(number, candidate, refitted)

    def _admit_earlier(self) -> None:
        """Earlier finalists count from the outset, in case this command stops before the schedule reaches them.

        All are read before any is admitted, since whoever leads when a command stops is exported.
        """
        results, record, trials = self._results, self._writer.record, self._log.trials
        if results.missing(results.base, results.guarded):
            return
        earlier: list[tuple[int | None, Candidate, bool]] = [(None, results.base, False)]
        earlier += [(number, trials[number].candidate, False) for number in record.finalists]
        for number in record.refitted_finalists:
            earlier.append((number, self._workspace.fitter.refit(number, trials[number].candidate), True))
        scored = [entry for entry in earlier if not results.missing(entry[1], results.dev)]
        for entry in scored:
            self.leaderboard.admit(*entry)

    def _announce(self, activity: str) -> None:
        self._workspace.monitor.activity = activity
