"""`report.html`, from a run folder alone: no model or data is opened, and no code of the study is run."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from evomerge.config.documents import format_yaml
from evomerge.errors import InputError
from evomerge.evaluation.alignment import aligned_pairs
from evomerge.printing import printable
from evomerge.reporting import plots
from evomerge.reporting.composition import composition
from evomerge.reporting.decision import decision_table, opening
from evomerge.reporting.formats import write_tables
from evomerge.reporting.importance import importances
from evomerge.reporting.tables import Figure, TextTable, percent, result_tables
from evomerge.reporting.terms import search_terms
from evomerge.reporting.verdict import verdict
from evomerge.searching.samplers.labels import BY_SAMPLERS
from evomerge.searching.trials import Trial, TrialLog, with_corrections_in
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunRecord
from evomerge.store.summary import Summary


def write_report(folder: RunFolder) -> Path:
    record = folder.search_record()
    is_interim = folder.interim.exists()
    if not (summary := folder.read_summary(interim=True)):
        raise InputError(f"{folder.path} has no results yet. They come once trial 0 and the base have been scored.")
    trials = TrialLog(folder.database).trials if folder.database.exists() else []
    if any(finalist.trial is not None and finalist.trial >= len(trials) for finalist in summary.finalists):
        raise InputError(f"{folder.database} lacks trials that this run has had. Restore it.")
    if is_interim:
        summary = summary.model_copy(update={"trials": sum(bool(trial.outcome) for trial in trials)})
    recipe = None if summary.best.trial is None else trials[summary.best.trial].candidate.recipe
    tables = result_tables(summary)
    if terms := search_terms(summary):
        tables["terms"] = terms
    template = _environment().get_template("report.html")
    page = template.render(
        name=Path(record.study or folder.path.resolve().name).name,
        summary=summary,
        is_interim=is_interim,
        opening=opening(summary),
        decision_table=decision_table(summary),
        verdict=verdict(summary, is_interim),
        tables=tables,
        progress=plots.progress(summary, trials),
        changes=plots.changes(summary),
        trade_off=plots.trade_off(summary),
        modules=composition(recipe, summary.parents, record.depths) if recipe else [],
        recipe=format_yaml(with_corrections_in(recipe, Path()).content()) if recipe else None,
        has_refit=summary.best.refitted or bool(recipe and recipe.refit),
        importances=importances(trials),
        starting_points=_starting_points(summary, trials),
        align=aligned_pairs,
        commands=_commands(folder, record, len(trials), is_exported=not is_interim),
        record=record,
    )
    folder.begin_ledger()
    write_tables(tables, folder)
    folder.ledger.write_text(folder.report, page)
    return folder.report


def _environment() -> Environment:
    def shown(value: object) -> object:
        return printable(value, but="\n") if isinstance(value, str) and not isinstance(value, Markup) else value

    loader = PackageLoader("evomerge.reporting")
    return Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, finalize=shown, trim_blocks=True, lstrip_blocks=True
    )


def _starting_points(summary: Summary, trials: Sequence[Trial]) -> TextTable:
    rows = []
    for trial in trials:
        if trial.candidate.label not in BY_SAMPLERS:
            utterances = Figure(str(trial.outcome.utterances if trial.outcome else 0))
            rows.append([Figure(str(trial.number)), trial.candidate.label, percent(trial.value), utterances])
    return TextTable(
        title="Starting points and probes, on dev",
        header=["trial", "what", f"estimated {'disagreement' if summary.model_labelled else 'mean'}, %", "utterances"],
        rows=rows,
        note="A probe changes the best starting point. An estimate includes what a guard seems broken by.",
    )


def _commands(folder: RunFolder, record: RunRecord, trials: int, is_exported: bool) -> dict[str, str]:
    """By what each does."""

    def path(name: object) -> str:
        return shlex.quote(f"./{name}" if str(name).startswith("-") else str(name))

    seed, device = (shlex.quote(str(record.inputs[key])) for key in ("search.seed", "device"))
    search = f"evomerge search {path(record.study or 'study.yaml')} --out again --trials {trials} --seed {seed}"
    has_no_file = record.settings and not record.study
    commands = {} if has_no_file else {"Run the same trials again": f"{search} --device {device}"}
    if is_exported:
        commands["Rebuild the winner"] = f"evomerge merge {path(folder.best_recipe)} rebuilt --device {device}"
    return commands
