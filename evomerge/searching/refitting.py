"""A search's refit: whether there is time for it, whether it is of use, and what the results say if not."""

import math

from evomerge.errors import Halted, InputError, RunError, is_disk_full
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.trials import Trial

_SLACK = 2.0
"""The standard errors by which a refit may be behind the merge that it corrects."""


class RefitUnavailable(Exception):
    """There was no time for the refit, or it failed. Trials after it would differ if a later command had it."""


class Refitter:
    """Refits a trial for the schedule."""

    def __init__(self, workspace: Workspace, budget: Budget) -> None:
        self._workspace = workspace
        self._budget = budget
        self.notes: list[str] = []

    def work(self, recipe: Recipe) -> float:
        """In utterances, with its scoring. Zero if this merge cannot be refitted."""
        cost = self._workspace.study.calibration.refit_cost(recipe, self._budget.lanes)
        return cost and cost + len(self._workspace.results.dev.keys)

    def refit(self, trial: Trial, proxy: Proxy | None) -> Candidate | None:
        """None if the search does better without."""
        workspace, number, work = self._workspace, trial.number, self.work(trial.candidate.recipe)
        if not work:
            if len(workspace.study.calibration.teachers) > 1:
                self.notes.append(f"Trial {number} is not refitted, since it uses only one model that has audio.")
            return None
        if number not in workspace.writer.record.lost_refits:
            refitted = self._computed(trial, work)
            if number in workspace.writer.record.refitted_finalists or not self._is_behind(refitted, trial, proxy):
                return refitted
            workspace.writer.lose_refit(number)
        self.notes.append(f"The refit of trial {number} fell behind on a part of dev, and was dropped.")
        return None

    def failure(self, number: int, error: Exception) -> RefitUnavailable:
        remedy = "`search.refit: false` does without one"
        self.notes.append(f"The refit of trial {number} failed, which ended the search ({remedy}): {error}")
        return RefitUnavailable()

    def _computed(self, trial: Trial, work: float) -> Candidate:
        workspace = self._workspace
        try:
            if not (trial.number in workspace.writer.record.refits or self._budget.affords(work, cautious=False)):
                raise OutOfTime
            workspace.monitor.activity = f"refitting trial {trial.number}"
            with workspace.monitor.calling(self._budget.check_overdrawn):
                refitted = workspace.fitter.refit(trial.number, trial.candidate)
        except OutOfTime:
            minutes = math.ceil(self._budget.limit_for(work) / 60)
            self.notes.append(
                f"There was no time to refit trial {trial.number}. To have that, use --minutes {minutes}."
            )
            raise RefitUnavailable from None
        except (InputError, RunError) as error:
            if isinstance(error, Halted) or is_disk_full(error):
                raise
            raise self.failure(trial.number, error) from None
        self._budget.book()
        return refitted

    def _is_behind(self, refitted: Candidate, trial: Trial, proxy: Proxy | None) -> bool:
        workspace, results, pool = self._workspace, self._workspace.results, self._workspace.samples.pool
        workspace.monitor.activity = f"decoding the refit of trial {trial.number}"
        plan = Whole(results, pool, proxy)
        workspace.scorer.complete([trial.candidate], plan, trial.candidate)
        [(_, failure)] = workspace.scorer.run([(refitted, plan)], trial.candidate)
        if failure:
            raise self.failure(trial.number, failure)
        gap = results.objective.difference(results.differences(trial.candidate, refitted, pool, proxy))
        return gap.is_below(_SLACK)
