"""Racing a round's points, and recording them as trials."""

from collections.abc import Iterator, Sequence

from evomerge.errors import Discarded, RunError
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.scorer import Request, Whole
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget
from evomerge.searching.race import Race
from evomerge.searching.samplers.sampler import POPULATION
from evomerge.searching.trials import Trial, TrialLog
from evomerge.study.space import Start


class Rounds:
    """A search's rounds, in their order. Trials that the run has stored already are not raced again."""

    def __init__(self, workspace: Workspace, log: TrialLog, budget: Budget) -> None:
        self._workspace = workspace
        self._log = log
        self._budget = budget
        self.number = 0
        self.next_trial = 1

    @property
    def can_begin(self) -> bool:
        is_allowed = self.next_trial < (self._budget.trials or self.next_trial + 1)
        return self.next_trial < len(self._log.trials) or (is_allowed and self._has_time())

    def play(
        self, points: Sequence[Start], race: Race, refitted: Candidate | None, upcoming: Sequence[Start] = ()
    ) -> list[Trial]:
        """A trial for each point, or fewer if a limit is reached. They get the corrections of `refitted`.

        The next round will have the `upcoming` points, so idle workers may begin on their first sample.
        """
        first, end = self.next_trial, self.next_trial + len(points)
        self.next_trial = end
        if due := points[len(self._log.trials) - first : max(0, (self._budget.trials or end) - first)]:
            workspace = self._workspace
            allowed = upcoming[: max(0, self._budget.trials - end)] if self._budget.trials else upcoming
            sample = workspace.samples.for_round(self.number + 1)[0]
            candidates = (workspace.study.candidate(start, refitted) for start in allowed)
            workspace.scorer.foresee((Request(one, sample, race.proxy) for one in candidates), race.incumbent)
            self._race(due, race, refitted)
        self.number += 1
        return self._log.trials[first:end]

    def _race(self, points: Sequence[Start], race: Race, refitted: Candidate | None) -> None:
        workspace, log = self._workspace, self._log
        workspace.monitor.activity = "racing"
        begun, before = self._budget.elapsed, len(log.trials)
        everything = Whole(workspace.results, workspace.samples.pool, race.proxy)
        workspace.scorer.complete([race.incumbent], everything, race.incumbent)
        failures = []
        ended = workspace.scorer.run(self._entries(points, race, refitted), race.incumbent)
        for start, (candidate, failure) in zip(points, ended, strict=False):  # Fewer end if time runs out.
            outcome = None if failure else race.outcome(candidate)
            reason = str(failure) if failure else None
            log.append(
                Trial(len(log.trials), start.point, candidate, outcome, reason, self.number, self._budget.elapsed)
            )
            self._budget.book()
            if failure and not isinstance(failure, Discarded):
                failures.append(failure)
        self._budget.time_trials(len(log.trials) - before, self._budget.elapsed - begun)
        if len(failures) == len(points) >= POPULATION:
            raise RunError(
                f"all {len(points)} trials of a generation failed, the last with {failures[-1]}. "
                "Mend that (if memory ran out, lower --workers); the same command then goes on."
            )

    def _entries(
        self, points: Sequence[Start], race: Race, refitted: Candidate | None
    ) -> Iterator[tuple[Candidate, Race]]:
        for start in points:
            if not self._has_time():
                return
            yield self._workspace.study.candidate(start, refitted), race

    def _has_time(self) -> bool:
        """A trial is worth its race only if there is then time to make it a finalist, or for the refit."""
        workspace = self._workspace
        finale = max(len(workspace.results.dev.keys), self._budget.reserve)
        return self._budget.affords(finale + len(workspace.samples.pool.keys) / 4)
