"""One search from end to end: calibrate, find the winner, export it, then score it and the baselines."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import find_path, write_json
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.interrupts import SearchInterrupted
from evomerge.scoring.workspace import Workspace, open_workspace
from evomerge.searching.budget import Budget
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.leaderboard import Finalist
from evomerge.searching.outputs.best import Best
from evomerge.searching.outputs.summary import Summariser
from evomerge.searching.progress import Progress
from evomerge.searching.refitter import Refitter
from evomerge.searching.schedule import Driver
from evomerge.searching.trials import TrialLog
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Summary
from evomerge.study.loaded import LoadedStudy
from evomerge.study.modules import module_depths

Listener = Callable[[Progress], None]


class _Stop(Exception):
    pass


def run_search(
    problem: LoadedStudy, out: Path, started: float, listener: Listener | None, address: str | None = None
) -> Summary:
    """`address` is that of a Ray cluster."""
    best = RunFolder(out).best_model.resolve()
    for model in problem.checkpoints.values():
        if any(file.resolve().is_relative_to(best) for file in model.files):
            raise InputError(f"{model.label} is an input, and this search would replace it. Use another --out.")
    for written in problem.options.start_from:
        if (path := find_path(written, [problem.file.parent])) and path.resolve() in (
            best,
            best.parent,
            best.with_suffix(".yaml"),
        ):
            raise InputError(f"the search starts from {written}, and would replace it. Use another --out.")
    kept = [problem.space.recipe(problem.starts[0].point), *(start.recipe for start in problem.starts if start.recipe)]
    with open_workspace(problem, out, address, problem.inputs(), kept) as workspace:
        return _Run(workspace, started, listener).complete()


class _Run:
    def __init__(self, workspace: Workspace, started: float, listener: Listener | None) -> None:
        problem, folder, record = workspace.problem, workspace.folder, workspace.record
        self._workspace, self._problem, self._folder, self._workers = workspace, problem, folder, workspace.workers
        self._budget = Budget(problem, folder, record, workspace.cache, workspace.workers, started)
        self._record, self._listener = record, listener
        record.study, record.depths = str(problem.file), module_depths(problem.reference)
        self._log = TrialLog(folder.database, problem.space.dimensions)
        if any(number >= len(self._log.trials) for number in record.finalists):
            raise InputError(f"{folder.database} lacks trials that this run has had. Restore it, or use another --out.")
        self._results, self._scorer = workspace.results, workspace.scorer
        self._best = Best(problem, folder, record)
        self._summarised: Sequence[Finalist] = ()
        self._driver: Driver | None = None
        self._final_activity: str | None = None
        self._final_work = self._counted_at = 0

    def complete(self) -> Summary:
        for note in self._problem.notes:
            logging.getLogger("evomerge").warning(note)
        try:
            try:
                self._workspace.calibrate(self._tick)
                self._final_work = self._count_final_work(None)
                self._driver = driver = self._new_driver()
                driver.run()
            finally:
                if self._workers.has_worked:  # Abandoned work took its time too.
                    self._budget.book()
                if self._driver and self._driver.judge.standings.ranking:
                    self._export_winner(self._driver)
            self._settle_base(driver)
            self._score_results(driver.judge.standings.ranking[0].candidate)
        except _Stop:
            ranked = self._driver if self._driver and self._driver.judge.standings.ranking else None
            raise SearchInterrupted(self._summarise(ranked, complete=False) if ranked else None) from None
        return self._summarise(driver, complete=True)

    def _new_driver(self) -> Driver:
        problem, results, scorer = self._problem, self._results, self._scorer
        refitter = Refitter(problem, self._folder, self._record, self._workspace.cache, self._workers)
        judge = FinalistSelector(problem, results, scorer, refitter, self._log, self._budget, self._record, self._tick)
        return Driver(problem, results, scorer, judge, self._log, self._budget, self._record, self._tick)

    def _export_winner(self, driver: Driver) -> None:
        self._final_activity = "exporting the winner"
        self._report()
        self._best.export(driver.judge.standings.ranking[0])
        self._summarise(driver, complete=False)

    def _settle_base(self, driver: Driver) -> None:
        leader = driver.judge.standings.ranking[0].candidate
        self._counted_at = self._workers.exact_utterances_done
        self._final_activity = "scoring the base on the rest of dev"
        driver.judge.settle_base()
        if driver.judge.standings.ranking[0].candidate != leader:
            self._export_winner(driver)

    def _score_results(self, winner: Candidate) -> None:
        """The only place where test sets are decoded. The winner is fixed by now."""
        results, baselines = self._results, list(self._problem.baselines.values())
        self._final_work, self._counted_at = self._count_final_work(winner), self._workers.exact_utterances_done
        for activity, candidates, subset, neighbour in (
            ("scoring the winner on test", [winner], results.test, None),
            ("scoring the baselines on test", baselines, results.test, winner),
            ("scoring the baselines on dev", baselines, results.dev, winner),
        ):
            if subset.keys:
                self._final_activity = activity
                self._scorer.complete(candidates, subset, None, neighbour, self._tick)

    def _count_final_work(self, winner: Candidate | None) -> int:
        """In utterances. Before the winner is known, it is a rough count that reads nothing of the test sets."""
        results, models = self._results, {c.fingerprint: c for c in self._problem.baselines.values()}
        if winner is None:
            unscored = models.keys() - {self._problem.candidate(self._problem.starts[0]).fingerprint}
            return len(unscored) * len(results.dev.keys) + (len(models) + 1) * len(results.test.keys)
        work = 0
        for candidate in (models | {winner.fingerprint: winner}).values():
            for subset in (results.dev, results.test):
                results.recall(candidate, subset)
                work += len(results.missing(candidate, subset))
        return work

    def _summary(self, driver: Driver, complete: bool) -> Summary:
        self._summarised = driver.judge.standings.ranking
        scored = sum(trial.outcome is not None for trial in self._log.trials)
        summariser = Summariser(self._problem, self._results, self._folder, driver.judge.standings.ranking)
        notes = self._problem.notes + driver.judge.notes
        return summariser.summary(self._record, scored, driver.failures, notes, complete)

    def _summarise(self, driver: Driver, complete: bool) -> Summary:
        summary = self._summary(driver, complete)
        self._folder.ledger.write_json(self._folder.summary, summary.model_dump())
        self._folder.interim.unlink(missing_ok=True)
        self._best.update_card(driver.judge.standings.ranking[0], summary)
        return summary

    def _tick(self) -> None:
        if self._workspace.stop.is_set():
            raise _Stop
        ranking = self._driver.judge.standings.ranking if self._driver and not self._final_activity else []
        if self._driver and ranking and ranking != self._summarised:
            write_json(self._folder.interim, self._summary(self._driver, complete=False).model_dump())
        self._report()

    def _report(self) -> None:
        if not self._listener:
            return
        driver, budget = self._driver, self._budget
        if self._final_activity:
            left: float | None = 0.0
            final_work = self._final_work - (self._workers.exact_utterances_done - self._counted_at)
        else:
            limits = (budget.seconds_left, driver.seconds_to_trial_limit() if driver else None)
            left = min((limit for limit in limits if limit is not None), default=None)
            final_work = self._final_work
        best = next(iter(driver.judge.standings.ranking), None) if driver else None
        activity = self._final_activity or (driver.judge.activity if driver else "calibrating")
        self._listener(
            Progress(
                activity=f"{activity} (waiting for workers)" if self._workers.is_waiting else activity,
                trials=len(self._log.trials),
                trial_limit=budget.trials,
                base=driver.judge.base_mean if driver else None,
                best=best.mean if best else None,
                seconds=budget.elapsed,
                seconds_left=left,
                winner_fixed=self._final_activity is not None,
                final_seconds=budget.estimate(final_work) if driver else None,
                overtime=not self._final_activity and budget.seconds_left == 0,
            )
        )
