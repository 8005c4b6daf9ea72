"""A run's candidates become recipe files and model folders."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from evomerge.building.adapter import AdapterReport, as_adapter
from evomerge.building.from_files import FileMerge
from evomerge.building.model_card import Scores
from evomerge.building.provenance import named_models, statistics_name
from evomerge.building.publishing import publish
from evomerge.calibration.settings import Calibration, Refit
from evomerge.checkpoints.destination import LORA, Destination
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import check_destination
from evomerge.config.documents import format_yaml
from evomerge.errors import InputError
from evomerge.ledger import Ledger, write_output
from evomerge.merging.adapted import AdaptedMerge
from evomerge.merging.merged import MergedCheckpoint
from evomerge.recipes.entries import ModelEntry
from evomerge.recipes.recipe import Pins, Recipe
from evomerge.searching.outputs.adapter_scores import AdapterScorer
from evomerge.searching.outputs.card_scores import card_scores, earlier_run_paragraphs, result_of, trial_words
from evomerge.searching.trials import Trial, TrialLog
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunRecord
from evomerge.store.summary import Summary
from evomerge.study.candidates import anchored, regmean_entries
from evomerge.study.earlier_runs import parents_of
from evomerge.study.models import model_keys
from evomerge.study.space import BASE
from evomerge.tensors.device import choose_device

_Pinned = TypeVar("_Pinned", Calibration, Refit)

_ROUNDED = "These are the scores of the merge with its weights rounded to 16 bits. The adapter is not rounded."


def standalone(recipe: Recipe, record: RunRecord, refit_of: int | None, device: str | None = None) -> Recipe:
    """With paths, hub ids and pinned statistics in place of the study's names. It runs from any directory.

    `refit_of` is its trial, if it is to have that trial's refit. It pins its models, and `device` or else the run's.
    """
    if refit_of is not None:
        recipe = recipe.with_refit(Refit.parse(record.refits[refit_of]))
    elif own := recipe.refit:  # The record knows where its files are now.
        pinned_refit = next(one for one in record.refits.values() if one["sha256"] == own.sha256)
        recipe = recipe.with_refit(Refit.parse({**pinned_refit, "share": own.share}))
    pinned = recipe.recalibrated(lambda model, *_: Calibration.parse(record.calibrations[model]))
    names = named_models(pinned.model_copy(update={"pins": None}))
    models = {name: record.inputs[".".join(model_keys(name))] for name in names}
    pins = Pins.parse({"models": models, "device": device or record.inputs["device"]})
    return pinned.model_copy(update={"pins": pins}).renamed(lambda name, _: record.models[name])


def as_scored(recipe: Recipe, fingerprint: str) -> Recipe:
    """Of a standalone recipe."""
    assert recipe.pins
    return recipe.model_copy(update={"pins": recipe.pins.model_copy(update={"scored": fingerprint})})


@dataclass(frozen=True)
class ExportOptions:
    """How trials are written. They are the options of `evomerge export`."""

    format: str | None
    rank: int | None
    overwrite: bool
    statistics: bool
    device: str


def export_trials(
    folder: RunFolder, out: Path, trial: int | None, top: int | None, pareto: bool, options: ExportOptions
) -> list[Path]:
    summary = folder.read_summary()
    exporter = _Exporter(folder, summary, out, options)
    chosen = [(trial, False)] if trial is not None else _leaders(folder, summary, top, pareto)
    planned = [exporter.plan(*one) for one in chosen]
    for one in planned:
        exporter.write(one)
    return [one.destination.path for one in planned]


class _Planned(NamedTuple):
    """A trial whose export has been checked."""

    trial: Trial
    refitted: bool
    recipe: Recipe
    merge: FileMerge
    destination: Destination


class _Exporter:
    """Writes the trials of one run to one folder."""

    def __init__(self, folder: RunFolder, summary: Summary | None, out: Path, options: ExportOptions) -> None:
        self._folder = folder
        self._record = folder.search_record()
        self._summary = summary
        self._out = out
        self._options = options
        self._device = _device(folder, self._record, options.device)
        self._trials = TrialLog(folder.database).trials
        format = min((one.candidate.recipe.format for one in self._trials), default=2)
        self._load = ModelLoader(self._record.models[BASE], format)
        self._scorer = AdapterScorer(folder, self._device)

    def plan(self, number: int, refitted: bool) -> _Planned:
        folder, options, trials = self._folder, self._options, self._trials
        if not 0 <= number < len(trials):
            raise InputError(f"{folder.path} has no trial {number}. Its {len(trials)} trials are numbered from 0.")
        destination = Destination(self._out / f"trial-{number}{'-refitted' * refitted}", options.format)
        recipe = trials[number].candidate.recipe
        if options.format == LORA:
            recipe = as_adapter(recipe, options.rank, self._calibrated_models())
        recipe = standalone(recipe, self._record, number if refitted else None, self._device).located([folder.path])
        merge = FileMerge(recipe, self._load, self._device, trusts_files=True)
        check_destination(destination, merge.inputs, options.overwrite)
        if (file := destination.path.with_suffix(".yaml")).exists() and not options.overwrite:
            raise InputError(f"{file} exists. Choose a new folder, or replace it with --overwrite.")
        return _Planned(trials[number], refitted, recipe, merge, destination)

    def write(self, planned: _Planned) -> None:
        trial, _, recipe, merge, destination = planned
        with merge.built() as (merged, pinned):
            self._check_unchanged(planned, pinned)
            recipe, pinned = (as_scored(one, merged.fingerprint) for one in (recipe, pinned))
            parents = {name: self._load(name) for name in named_models(recipe)}
            scores = self._scores(planned, merged)
            publish(merged, recipe, parents, destination, strict=trial.outcome is None, scores=scores)
            if self._options.statistics:
                out = self._out
                recipe = pinned.recalibrated(lambda _, calibration, __: _copied(calibration, "statistics", out))
                recipe = recipe.with_refit(recipe.refit and _copied(recipe.refit, "corrections", out))
        write_output(destination.path.with_suffix(".yaml"), format_yaml(recipe.content()))

    def _calibrated_models(self) -> list[ModelEntry] | None:
        """As trial 0 would list them for regmean."""
        record = self._record
        names = anchored(parents_of(record), record.calibrations)
        return regmean_entries(names, record.calibrations, record.emphases) if record.calibrations else None

    def _check_unchanged(self, planned: _Planned, pinned: Recipe) -> None:
        raced = planned.trial.candidate
        adapter = None
        if pinned.adapter and raced.recipe.adapter:
            adapter = pinned.adapter.model_copy(update={"rank": raced.recipe.adapter.rank})
        as_raced = pinned.with_refit(raced.recipe.refit and pinned.refit).with_adapter(adapter)
        if planned.merge.rebuilt(as_raced).fingerprint != raced.fingerprint:
            raise InputError(
                f"{self._folder.path}: a model has changed since trial {planned.trial.number} was scored, so this "
                f"export would not be that trial. Restore the files of: {', '.join(self._record.models.values())}."
            )

    def _scores(self, planned: _Planned, merged: MergedCheckpoint) -> Scores:
        """The run's, unless this export's rank has made it another model."""
        number, refitted, raced = planned.trial.number, planned.refitted, planned.trial.candidate.recipe
        scores = card_scores(self._summary, self._record, number, refitted)
        if not isinstance(merged, AdaptedMerge):
            return scores
        logging.getLogger("evomerge").warning(AdapterReport.of(merged))
        rank = raced.adapter.rank if raced.adapter else None
        if rank != merged.rank and (rank or not merged.is_exact):
            whole = result_of(self._summary, number, refitted)
            scores = self._scorer.scores(merged, trial_words(number, refitted), whole, rank)
            return replace(scores, paragraphs=[*scores.paragraphs, *earlier_run_paragraphs(self._summary)])
        dtypes = {info.dtype for info in planned.merge.rebuilt(planned.recipe.plain().uncalibrated()).tensors.values()}
        if not rank and dtypes & {torch.float16, torch.bfloat16}:
            return replace(scores, paragraphs=[_ROUNDED, *scores.paragraphs])
        return scores


def _device(folder: RunFolder, record: RunRecord, asked: str) -> str:
    """The bits that were scored come only from the kind of device that the run used."""
    if asked.lower() != "auto":
        return choose_device(asked)
    if record.inputs["device"] == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"{folder.path} was scored on CUDA, and PyTorch finds no CUDA device here. Export it on a machine with "
            "one, or accept slightly other weights with --device cpu."
        )
    return choose_device(record.inputs["device"])


def _copied(section: _Pinned, key: str, out: Path) -> _Pinned:
    name = statistics_name(section.sha256)
    if not Ledger(out).owns(out / name):
        with Ledger(out).replacing(out / name) as new:
            shutil.copyfile(getattr(section, key), new)
    return section.model_copy(update={key: name})


def _leaders(folder: RunFolder, summary: Summary | None, top: int | None, pareto: bool) -> Sequence[tuple[int, bool]]:
    """The front, the `top` finalists that hold the guards, or the winner: the trial, and whether it is refitted."""
    if not summary:
        raise InputError(f"{folder.path} has no results yet. Let the search end, or choose a trial with --trial.")
    if not summary.finalists:
        raise InputError(f"{folder.path}: no merge has been scored on all of dev yet. Resume the search.")
    winner = summary.best.trial, summary.best.refitted
    held = [
        (f.trial, f.refitted)
        for f in summary.finalists
        if f.trial is not None and f.dev and (not f.dev.broken_guards or (f.trial, f.refitted) == winner)
    ]
    if not held or (pareto and not any(f.dev and not f.dev.broken_guards for f in summary.finalists)):
        raise InputError(f"{folder.path}: no fully scored trial holds the guards. Choose a trial with --trial.")
    if pareto and summary.objectives and not summary.pareto:
        raise InputError(f"{folder.path}: the base is as good as every finalist in every objective. Use --top instead.")
    if pareto and not summary.pareto:
        raise InputError(f"{folder.summary} has no Pareto front. Run the search command again to add it.")
    if pareto:
        return [(f.trial, f.refitted) for f in summary.front if f.trial is not None]
    if top is None and summary.best.trial is None:
        raise InputError(
            f"{folder.path}: no trial was better than {summary.fallback_name}. "
            "To export some anyway, use --top or --trial."
        )
    return held[: top or 1]
