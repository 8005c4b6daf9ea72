"""The scoring at full fidelity that decides the winner: of the first trial, the base and the finalists."""

import math
from collections.abc import Sequence
from dataclasses import replace

from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.leaderboard import Finalist, Leaderboard
from evomerge.searching.pareto import Values, dominates
from evomerge.searching.race import Outcome, Race
from evomerge.searching.trials import Trial, TrialLog
from evomerge.study.space import Start

_FINALIST_SLACK, _BASE_SLACK = 1.0, 2.0
"""In standard errors."""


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
        self.leaderboard = Leaderboard(self._results, len(self._study.starts), self._study.format > 1)
        self._tried: set[str] = set()
        """Fingerprints of those that have had their chance to become finalists."""

        self._scheduled: list[Finalist] = []
        """Those that this command's walk through the schedule has reached."""

    @property
    def leader(self) -> Finalist:
        return self.leaderboard.best_first(self._scheduled)[0]

    @property
    def rivals(self) -> list[Values]:
        """What a trial must not be dominated by. Empty for a single objective."""
        return [one.values for one in self._scheduled if one.holds_guards and self._study.objective.is_multiple]

    def has_tried(self, candidate: Candidate) -> bool:
        return candidate.fingerprint in self._tried

    def race(self, samples: Sequence[Subset], proxy: Proxy | None, slack: float) -> Race:
        return Race(self._results, self.leader.candidate, samples, proxy, slack, self.rivals)

    def open(self, start: Start) -> None:
        """Whatever the time limit, the first trial is scored in full, and the base until it is clearly behind."""
        results, objective, base = self._results, self._study.objective, self._results.fallback
        self._admit_earlier()
        self.latest = candidate = self._study.candidate(start)
        self._announce(f"scoring trial 0 ({start.label}) on all of dev")
        self._scorer.complete([candidate], Whole(results, results.dev))
        self._scorer.complete([results.rival], Whole(results, results.guarded), candidate)
        if not self._log.trials:
            rates = results.rates(candidate, results.dev)
            excess = sum(objective.broken_guards(rates, results.rival_rates).values())
            values = [value + excess for value in objective.values(rates) if objective.is_multiple]
            outcome = Outcome(len(results.dev.keys), objective.value(rates) + excess, 0.0, True, values)
            self._log.append(Trial(0, start.point, candidate, outcome, seconds=self._budget.elapsed))
        self._admit(0, candidate)
        self._announce(f"scoring {self._study.fallback_name}")
        may_lose = self.leader.holds_guards and not objective.is_multiple
        race = self.race(self._workspace.samples.for_base, None, _BASE_SLACK if may_lose else math.inf)
        self._scorer.complete([base], race, candidate)
        if race.outcome(base).finished:
            self._scheduled.append(self.leaderboard.admit(None, base))

    def promote(
        self, number: int, candidate: Candidate, proxy: Proxy | None, lead: float, refitted: bool = False
    ) -> bool:
        """Make it a finalist if by the proxy it is `lead` standard errors ahead of the leader, on all of dev.

        The caller has judged its guards, which a proxy cannot. Returns whether it has become one.
        """
        if self.has_tried(candidate) or number in self._writer.record.failed_finalists:
            return False
        self._tried.add(candidate.fingerprint)
        name, samples = f"{'the refit of ' * refitted}trial {number}", self._workspace.samples.for_finalists
        if proxy:
            self._announce(f"racing {name} on more of dev")
            race = replace(self.race(samples, proxy, max(0.0, -lead)), penalty=0.0)
            outcome = self._finish(number, candidate, race, "on more of dev")
            if not (outcome and outcome.finished and outcome.standing > lead):
                return False
        if not (refitted or self._affords(candidate)):
            raise OutOfTime
        self._announce(f"scoring {name} on all of dev")
        race = self.race(samples, None, max(_FINALIST_SLACK, -lead))
        outcome = self._finish(number, candidate, race, "as a finalist")
        if outcome:
            self.latest = candidate
        if outcome and outcome.finished:
            self._admit(number, candidate, refitted)
        return bool(outcome and outcome.finished)

    def widen_front(self, trials: Sequence[Trial], lead: float, proxy: Proxy | None) -> None:
        """Promote those that are clearest of being dominated, as many as there are objectives."""
        room = len(self._study.objective.aims)
        for trial in sorted(trials, key=lambda trial: -trial.clearance):
            if not (room and trial.outcome and trial.clearance > lead):
                break
            if not any(dominates(rival, trial.outcome.values) for rival in self.rivals):
                room -= self.promote(trial.number, trial.candidate, proxy, 0.0)

    def score_for_the_record(self, trial: Trial) -> None:
        """One that cannot win, so that the results have its exact figures."""
        if self._affords(trial.candidate):
            self._announce(f"scoring trial {trial.number} on all of dev")
            if self._finish(trial.number, trial.candidate, self.race([self._results.dev], None, 0), "as a finalist"):
                self._admit(trial.number, trial.candidate)

    def settle_base(self) -> None:
        """The results need the base on all of dev anyway. If it lost its race by a fluke, it wins now."""
        results = self._results
        self._scorer.complete([results.fallback], Whole(results, results.dev), self.leaderboard.ranking[0].candidate)
        self.leaderboard.admit(None, results.fallback)

    def _affords(self, candidate: Candidate) -> bool:
        due = len(self._results.missing(candidate, self._results.dev))
        return not due or self._budget.affords(due)

    def _finish(self, number: int, candidate: Candidate, race: Race, stage: str) -> Outcome | None:
        """None if it fails."""
        [(_, failure)] = self._scorer.run([(candidate, race)], race.incumbent)
        if failure:
            self._writer.fail_finalist(number, f"{stage}, {failure}")
        return None if failure else race.outcome(candidate)

    def _admit(self, number: int, candidate: Candidate, refitted: bool = False) -> None:
        if number not in self._writer.record.finalist_times(refitted):
            self._writer.add_finalist(number, refitted, self._budget.elapsed)
            self._budget.book()
        self._tried.add(candidate.fingerprint)
        self._scheduled.append(self.leaderboard.admit(number, candidate, refitted))

    def _admit_earlier(self) -> None:
        """Earlier finalists count from the outset, in case this command stops before the schedule reaches them.

        All are read before any is admitted, since whoever leads when a command stops is exported. Transcripts that
        the user has removed are decoded again, whatever the time limit, or a lesser model would replace the winner.
        """
        results, record, trials = self._results, self._writer.record, self._log.trials
        earlier: list[tuple[int | None, Candidate, bool]]
        earlier = [(number, trials[number].candidate, False) for number in record.finalists]
        for number in record.refitted_finalists:
            earlier.append((number, self._workspace.fitter.refit(number, trials[number].candidate), True))
        if not earlier:
            return
        self._scorer.complete([candidate for _, candidate, _ in earlier], Whole(results, results.dev))
        self._scorer.complete([results.rival], Whole(results, results.guarded))
        if not results.missing(results.fallback, results.dev):
            earlier.insert(0, (None, results.fallback, False))
        for entry in earlier:
            self.leaderboard.admit(*entry)

    def _announce(self, activity: str) -> None:
        self._workspace.monitor.activity = activity
