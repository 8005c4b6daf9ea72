"""One search from end to end: find the winner, export it, then score it and the baselines for the results."""

import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from evomerge.checkpoints.writer import foreign_entries, holds_weights, write_checkpoint
from evomerge.errors import InputError
from evomerge.files import hash_values, write_json
from evomerge.searching.budget import Budget
from evomerge.searching.driver import Driver
from evomerge.searching.exporting import standalone
from evomerge.searching.interrupts import SearchInterrupted, deferred_interrupt
from evomerge.searching.pool import WorkerPool
from evomerge.searching.problem import Candidate, Problem
from evomerge.searching.progress import Progress
from evomerge.searching.scorer import Scorer, Selection
from evomerge.searching.space import BASE
from evomerge.searching.trials import TrialLog
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.store.summary import FailedTrial, ModelResult, Split, SplitRates, SplitResult, Summary

Listener = Callable[[Progress], None]


class _Stop(Exception):
    pass


def run_search(problem: Problem, out: Path, started: float, listener: Listener | None) -> Summary:
    folder = RunFolder(out)
    for model in problem.checkpoints.values():
        if any(file.resolve().is_relative_to(folder.best_model.resolve()) for file in model.files):
            raise InputError(f"{model.label} is an input, and this search would replace it. Use another --out.")
    with (
        folder.claimed(problem.inputs(), problem.references) as record,
        deferred_interrupt() as stop,
        closing(WorkerPool(problem.checkpoints, problem.evaluator, problem.options.workers)) as workers,
    ):
        return _Run(problem, folder, record, workers, started, stop, listener).complete()


class _Run:
    def __init__(
        self,
        problem: Problem,
        folder: RunFolder,
        record: RunRecord,
        workers: WorkerPool,
        started: float,
        stop: threading.Event,
        listener: Listener | None,
    ) -> None:
        self._problem, self._folder, self._workers = problem, folder, workers
        self._budget = Budget(problem.options, folder, record, workers, started)
        self._record, self._stop, self._listener = record, stop, listener
        self._log = TrialLog(folder.database, problem.space.dimensions)
        self._scorer = Scorer(problem, folder, workers)
        self._driver = Driver(problem, self._scorer, self._log, self._budget, record, self._tick)
        self._final_activity: str | None = None
        self._final_work = self._count_final_work(None)
        self._counted_at = workers.utterances_done

    def complete(self) -> Summary:
        try:
            try:
                self._driver.run()
            finally:
                if self._workers.utterances_done:  # Abandoned work took its time too.
                    self._budget.book()
                self._export_winner()
            self._score_results()
        except _Stop:
            raise SearchInterrupted(self._summarise(complete=False) if self._driver.base else None) from None
        return self._summarise(complete=True)

    def _export_winner(self) -> None:
        if not self._driver.base:
            return
        self._final_activity = "exporting the winner"
        self._report()
        folder, winner = self._folder, self._driver.finalists[0].candidate
        recipe = standalone(winner.recipe, self._problem.references)
        key = hash_values(recipe.content())
        if self._record.exported != key or not (folder.best_recipe.exists() and holds_weights(folder.best_model)):
            # While the files are replaced, nothing may claim that they are those of an earlier winner.
            self._record.exported = None
            folder.save_record(self._record)
            folder.summary.unlink(missing_ok=True)
            if foreign_entries(folder.best_model):
                folder.set_best_aside()
            write_checkpoint(self._problem.engine.build(winner.recipe), folder.best_model)
            recipe.save(folder.best_recipe)
            self._record.exported = key
            folder.save_record(self._record)
        self._summarise(complete=False)

    def _score_results(self) -> None:
        """The only place where test sets are decoded. The winner is fixed by now."""
        scorer, winner = self._scorer, self._driver.finalists[0].candidate
        baselines = list({candidate.fingerprint: candidate for candidate in self._problem.baselines.values()}.values())
        self._final_work, self._counted_at = self._count_final_work(winner), self._workers.utterances_done
        for self._final_activity, candidates, selection, neighbour in (
            ("scoring the winner on test", [winner], scorer.test, None),
            ("scoring the baselines on test", baselines, scorer.test, winner),
            ("scoring the baselines on dev", baselines, scorer.dev, winner),
        ):
            for candidate, error in scorer.score(candidates, selection, neighbour, self._tick):
                if error:
                    raise type(error)(f"{candidate.label} could not be scored: {error}")

    def _count_final_work(self, winner: Candidate | None) -> int:
        """In utterances. Before the winner is known, leave out the dev sets that the search scores for itself."""
        scorer, baselines = self._scorer, self._problem.baselines
        on_test = {c.fingerprint: c for c in (*baselines.values(), *filter(None, [winner]))}.values()
        on_dev = baselines.values() if winner else [baselines[name] for name in self._problem.study.models]
        return (
            sum(len(scorer.missing(candidate, scorer.test)) for candidate in on_test)
            + sum(len(scorer.missing(candidate, scorer.dev)) for candidate in on_dev)
            + (0 if winner else len(scorer.test.keys))
        )

    def _summarise(self, complete: bool) -> Summary:
        finalists, trials = self._driver.finalists, self._log.trials
        baselines = {name: self._result(candidate) for name, candidate in self._problem.baselines.items()}
        summary = Summary(
            complete=complete,
            trials=sum(trial.value is not None for trial in trials),
            seconds=round(self._budget.booked, 1),
            metrics={name: domain.metric for name, domain in self._problem.study.domains.items()},
            parents=list(self._problem.study.models),
            best=self._result(finalists[0].candidate, finalists[0].trial),
            baselines=baselines,
            best_parents=self._best_parents([baselines[name] for name in (BASE, *self._problem.study.models)]),
            finalists=[
                ModelResult(trial=finalist.trial, dev=self._split_result(finalist.candidate, self._scorer.dev))
                for finalist in finalists
                if finalist.trial is not None
            ],
            failures=[FailedTrial(trial=trial, reason=reason) for trial, reason in self._driver.failures.items()],
        )
        write_json(self._folder.summary, summary.model_dump())
        return summary

    def _best_parents(self, models: list[ModelResult]) -> dict[Split, SplitRates]:
        dev = [model.dev.domains for model in models if model.dev]
        test = [model.test.domains for model in models if model.test]
        if len(dev) < len(models):
            return {}
        chosen = {domain: min(range(len(dev)), key=lambda index: dev[index][domain]) for domain in dev[0]}
        splits: dict[Split, list[dict[str, float]]] = {"dev": dev, "test": test}
        return {
            split: SplitRates(mean=self._problem.objective.mean(rates), domains=rates)
            for split, scored in splits.items()
            if len(scored) == len(models)
            and (rates := {domain: scored[index][domain] for domain, index in chosen.items() if domain in scored[0]})
        }

    def _result(self, candidate: Candidate, trial: int | None = None) -> ModelResult:
        dev, test = (self._split_result(candidate, selection) for selection in (self._scorer.dev, self._scorer.test))
        return ModelResult(trial=trial, dev=dev, test=test)

    def _split_result(self, candidate: Candidate, selection: Selection) -> SplitResult | None:
        scorer, objective, base = self._scorer, self._problem.objective, self._problem.baselines[BASE]
        if not selection.keys or scorer.missing(candidate, selection) or scorer.missing(base, selection):
            return None
        rates = scorer.rates(candidate, selection)
        return SplitResult(
            mean=objective.mean(rates),
            domains=dict(rates),
            broken_guards=list(objective.broken_guards(rates, scorer.rates(base, selection))),
            utterances=self._folder.results_name(candidate.fingerprint, selection.split),
        )

    def _tick(self) -> None:
        if self._stop.is_set():
            raise _Stop
        self._report()

    def _report(self) -> None:
        if not self._listener:
            return
        driver, budget = self._driver, self._budget
        if self._final_activity:
            left: float | None = 0.0
            final_work = self._final_work - (self._workers.utterances_done - self._counted_at)
        else:
            utterances = driver.utterances_left()
            limits = (budget.seconds_left, None if utterances is None else budget.estimate(utterances))
            left = min((limit for limit in limits if limit is not None), default=None)
            final_work = self._final_work
        self._listener(
            Progress(
                activity=self._final_activity or driver.activity,
                trials=len(self._log.trials),
                trial_limit=budget.trials,
                base=driver.base.mean if driver.base else None,
                best=driver.finalists[0].mean if driver.base else None,
                seconds=budget.elapsed,
                seconds_left=left,
                winner_fixed=self._final_activity is not None,
                final_seconds=budget.estimate(final_work),
                overtime=not self._final_activity and budget.seconds_left == 0,
            )
        )
