"""One search from end to end: calibrate, find the winner, export it, then score it and the baselines."""

from collections.abc import Callable, Sequence
from pathlib import Path

from evomerge.config.documents import NO_FILE
from evomerge.errors import InputError
from evomerge.files import find_path, write_json
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.monitor import SearchInterrupted
from evomerge.scoring.workspace import Workspace, open_workspace
from evomerge.searching.budget import Budget
from evomerge.searching.estimates import disk_shortage
from evomerge.searching.final_scoring import FinalScoring
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.first_look import first_look, looks_usable
from evomerge.searching.leaderboard import Finalist
from evomerge.searching.outputs.best import BestExport
from evomerge.searching.outputs.summary import Summariser
from evomerge.searching.progress import Progress
from evomerge.searching.schedule import Schedule
from evomerge.searching.trials import TrialLog
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import StudySettings
from evomerge.store.summary import Summary
from evomerge.study.loaded import LoadedStudy
from evomerge.study.modules import module_depths
from evomerge.workers.choice import PoolChoice

Listener = Callable[[Progress], None]

_SHORT_WAIT = 20
"""Seconds. If trial 0 is known to take less, there is no need for a first look."""


def run_search(study: LoadedStudy, out: Path, pool: PoolChoice, started: float, listener: Listener | None) -> Summary:
    """`started` is when this command began, by `time.monotonic`."""
    _check_spares_inputs(study, RunFolder(out).best_model.resolve())
    if shortage := disk_shortage(study, out):
        raise InputError(shortage)
    kept = [study.space.recipe(study.starts[0].point), *(start.recipe for start in study.starts if start.recipe)]
    with open_workspace(study, out, pool, study.inputs(), kept) as workspace:
        return _Search(workspace, started, listener).run()


def _check_spares_inputs(study: LoadedStudy, best: Path) -> None:
    for model in study.checkpoints.values():
        if any(file.resolve().is_relative_to(best) for file in model.files):
            raise InputError(f"{model.label} is an input, and this search would replace it. Use another --out.")
    for written in study.options.start_from:
        path = find_path(written, [study.file.parent])
        if path and path.resolve() in (best, best.parent, best.with_suffix(".yaml")):
            raise InputError(f"the search starts from {written}, and would replace it. Use another --out.")


class _Search:
    """The stages of one command's work on a run, and its reports of them."""

    def __init__(self, workspace: Workspace, started: float, listener: Listener | None) -> None:
        study, folder = workspace.study, workspace.folder
        self._workspace = workspace
        self._listener = listener
        self._log = TrialLog(folder.database, study.space.dimensions)
        if any(number >= len(self._log.trials) for number in workspace.writer.record.finalists):
            raise InputError(f"{folder.database} lacks trials that this run has had. Restore it, or use another --out.")
        workspace.writer.count_earlier_trials(len(self._log.trials))
        file = None if study.file.name == NO_FILE else study.file
        settings = StudySettings(content=study.content, folder=str(study.file.parent.resolve()))
        workspace.writer.describe(file, settings, module_depths(study.reference))
        workspace.writer.inherit(study.emphases, study.earlier_domains)
        self._budget = Budget(workspace, started)
        self._finalists = FinalistSelector(workspace, self._log, self._budget)
        self._leaderboard = self._finalists.leaderboard
        self._schedule = Schedule(workspace, self._log, self._budget, self._finalists)
        self._final = FinalScoring(workspace, self._budget)
        self._first_figure: float | None = None
        self._best = BestExport(study, folder, workspace.writer)
        self._has_model = False
        self._has_withdrawn = False
        self._summarised: Sequence[Finalist] = ()
        self._is_winner_fixed = False
        self._final_work: int | None = None
        """The utterances that final scoring takes. Once it has begun, the scorer's count at which it will end."""

    def run(self) -> Summary:
        try:
            with self._workspace.monitor.calling(self._tick):
                self._find_winner()
                self._settle_base()
                self._score_results(self._leaderboard.ranking[0].candidate)
        except SearchInterrupted:
            raise SearchInterrupted(self._publish(complete=False) if self._leaderboard.ranking else None) from None
        return self._publish(complete=True)

    def _find_winner(self) -> None:
        """However that ends, the best so far is exported."""
        workspace = self._workspace
        try:
            wait = self._budget.estimate(len(workspace.results.dev.keys))
            looks_ahead = not self._log.trials and (wait is None or wait > _SHORT_WAIT)
            if looks_ahead:
                self._first_figure = first_look(workspace)
            workspace.monitor.activity = "calibrating"
            workspace.fitter.calibrate()
            if looks_ahead:
                self._export_first_trial()
            self._final_work = self._final.work(None)
            self._schedule.run()
        finally:
            if workspace.pool.has_started:  # Abandoned work took its time too.
                self._budget.book()
            self._is_winner_fixed = True
            self._final_work = workspace.scorer.utterances_done + (self._final_work or 0)
            self._withdraw_first_trial()
            if self._leaderboard.ranking:
                self._export_winner()

    def _export_first_trial(self) -> None:
        """There is no summary until it has been scored on all of dev, and its card says so."""
        workspace = self._workspace
        candidate = workspace.study.candidate(workspace.study.starts[0])
        if looks_usable(workspace, candidate):
            self._best.export_provisionally(candidate)
            self._has_model = True
            self._report()

    def _withdraw_first_trial(self) -> None:
        """If all of dev shows that it breaks a guard, `best/` must not keep it while the base is being scored."""
        if self._workspace.writer.record.exported and self._leaderboard.has_only_breakers and not self._has_withdrawn:
            self._has_withdrawn = True
            self._has_model = False
            self._best.export(self._workspace.results.fallback)

    def _export_winner(self) -> None:
        self._workspace.monitor.activity = "exporting the winner"
        self._report()
        self._export(self._leaderboard.ranking[0])
        self._publish(complete=False)

    def _export(self, leader: Finalist) -> None:
        self._best.export(leader.candidate, leader.refitted_trial)
        self._has_model = True

    def _settle_base(self) -> None:
        leader = self._leaderboard.ranking[0].candidate
        self._workspace.monitor.activity = f"scoring {self._workspace.study.fallback_name} on the rest of dev"
        self._finalists.settle_base()
        if self._leaderboard.ranking[0].candidate != leader:
            self._export_winner()

    def _score_results(self, winner: Candidate) -> None:
        self._final_work = self._workspace.scorer.utterances_done + self._final.work(winner)
        self._final.run(winner)

    def _summary(self, complete: bool) -> Summary:
        self._summarised = self._leaderboard.ranking
        notes = self._schedule.notes + self._final.notes
        return Summariser(self._workspace, self._summarised).summary(self._log.trials, notes, complete)

    def _publish(self, complete: bool) -> Summary:
        folder, summary = self._workspace.folder, self._summary(complete)
        folder.ledger.write_json(folder.summary, summary.model_dump())
        folder.interim.unlink(missing_ok=True)
        self._best.update_card(self._leaderboard.ranking[0], summary)
        return summary

    def _tick(self) -> None:
        self._withdraw_first_trial()
        ranking = self._leaderboard.ranking
        if ranking and ranking != self._summarised and not self._is_winner_fixed:
            if not self._summarised or ranking[0] != self._summarised[0]:
                self._export(ranking[0])
                summary = self._publish(complete=False)
            else:
                summary = self._summary(complete=False)
            write_json(self._workspace.folder.interim, summary.model_dump())
        self._report()

    def _report(self) -> None:
        if not self._listener:
            return
        workspace, budget, ranking = self._workspace, self._budget, self._leaderboard.ranking
        done = workspace.scorer.utterances_done if self._is_winner_fixed else 0
        incumbent = self._schedule.incumbent
        progress = Progress(
            activity=workspace.monitor.activity + " (waiting for workers)" * workspace.pool.is_waiting,
            trials=len(self._log.trials),
            trial_limit=budget.trials,
            base=None if workspace.study.emphases else next((f.mean for f in ranking if f.trial is None), None),
            best=ranking[0].mean if ranking else None,
            seconds=budget.elapsed,
            seconds_left=0.0 if self._is_winner_fixed else budget.seconds_to_end(len(self._log.trials)),
            winner_fixed=self._is_winner_fixed,
            final_seconds=None if self._final_work is None else budget.estimate(self._final_work - done),
            overtime=not self._is_winner_fixed and budget.seconds_left == 0,
            model_labelled=bool(workspace.study.labellers),
            has_model=self._has_model,
            estimate=workspace.study.objective.value(incumbent.rates) if incumbent else self._first_figure,
        )
        self._listener(progress)
