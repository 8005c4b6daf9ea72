"""A run's candidates become recipe files and model folders."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch

from evomerge.building.from_files import FileMerge
from evomerge.building.provenance import named_models, statistics_name
from evomerge.building.publishing import publish
from evomerge.calibration.settings import Calibration, Refit
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import check_destination
from evomerge.config.documents import format_yaml
from evomerge.errors import InputError
from evomerge.ledger import Ledger, write_output
from evomerge.recipes.recipe import Pins, Recipe
from evomerge.searching.outputs.card_scores import card_scores
from evomerge.searching.trials import TrialLog
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunRecord
from evomerge.store.summary import Summary
from evomerge.study.models import model_keys
from evomerge.study.space import BASE
from evomerge.tensors.device import choose_device

_Pinned = TypeVar("_Pinned", Calibration, Refit)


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


def export_trials(
    folder: RunFolder,
    out: Path,
    trial: int | None,
    top: int | None,
    pareto: bool,
    overwrite: bool,
    statistics: bool,
    device: str,
) -> list[Path]:
    record = folder.search_record()
    device = _device(folder, record, device)
    trials = TrialLog(folder.database).trials
    summary = folder.read_summary()
    chosen = [(trial, False)] if trial is not None else _leaders(folder, summary, top, pareto)
    load = ModelLoader(record.models[BASE], min((one.candidate.recipe.format for one in trials), default=2))

    planned = []
    for number, refitted in chosen:
        if not 0 <= number < len(trials):
            raise InputError(f"{folder.path} has no trial {number}. Its {len(trials)} trials are numbered from 0.")
        recipe = standalone(trials[number].candidate.recipe, record, number if refitted else None, device)
        recipe = recipe.located([folder.path])
        merge = FileMerge(recipe, load, device, trusts_files=True)
        model = out / f"trial-{number}{'-refitted' * refitted}"
        check_destination(model, merge.inputs, overwrite)
        if model.with_suffix(".yaml").exists() and not overwrite:
            raise InputError(
                f"{model.with_suffix('.yaml')} exists. Choose a new folder, or replace it with --overwrite."
            )
        planned.append((number, recipe, card_scores(summary, record, number, refitted), merge, model))
    for number, recipe, scores, merge, model in planned:
        with merge.built() as (merged, pinned):
            as_raced = merged if trials[number].candidate.recipe.refit else merge.unrefitted(pinned)
            if as_raced.fingerprint != trials[number].candidate.fingerprint:
                raise InputError(
                    f"{folder.path}: a model has changed since trial {number} was scored, so this export would not be "
                    f"that trial. Restore the files of: {', '.join(record.models.values())}."
                )
            recipe, pinned = (as_scored(one, merged.fingerprint) for one in (recipe, pinned))
            parents = {name: load(name) for name in named_models(recipe)}
            publish(merged, recipe, parents, model, strict=trials[number].outcome is None, scores=scores)
            if statistics:
                recipe = pinned.recalibrated(lambda _, calibration, __: _copied(calibration, "statistics", out))
                recipe = recipe.with_refit(recipe.refit and _copied(recipe.refit, "corrections", out))
        write_output(model.with_suffix(".yaml"), format_yaml(recipe.content()))
    return [model for *_, model in planned]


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
            f"{folder.path}: no trial was better than the base. To export some anyway, use --top or --trial."
        )
    return held[: top or 1]
