"""A run's candidates become recipe files and model folders."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import check_destination, write_checkpoint
from evomerge.errors import InputError
from evomerge.files import read_json
from evomerge.merging.engine import MergeEngine
from evomerge.merging.recipe import Recipe
from evomerge.searching.space import BASE
from evomerge.searching.trials import TrialLog
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Summary


def standalone(recipe: Recipe, references: Mapping[str, str]) -> Recipe:
    """With absolute paths and hub ids in place of the study's names, so that it runs from any directory."""
    return recipe.renamed(lambda name, _: references[name])


def export_trials(folder: RunFolder, out: Path, trial: int | None, top: int | None, overwrite: bool) -> list[Path]:
    references = folder.record().models
    trials = TrialLog(folder.database).trials
    numbers = [trial] if trial is not None else _leaders(folder, top)
    load = ModelLoader(references[BASE])
    engine = MergeEngine(lambda name: load(references[name]))

    planned = []
    for number in numbers:
        if not 0 <= number < len(trials):
            raise InputError(f"{folder.path} has no trial {number}. Its {len(trials)} trials are numbered from 0.")
        candidate = trials[number].candidate
        merged, model = engine.build(candidate.recipe), out / f"trial-{number}"
        if merged.fingerprint != candidate.fingerprint:
            raise InputError(
                f"{folder.path}: a model has changed since trial {number} was scored, so this export would not be "
                f"that trial. Restore the files of: {', '.join(references.values())}."
            )
        check_destination(model, merged.files, overwrite)
        if model.with_suffix(".yaml").exists() and not overwrite:
            raise InputError(
                f"{model.with_suffix('.yaml')} exists. Choose a new folder, or replace it with --overwrite."
            )
        planned.append((candidate.recipe, merged, model))
    for recipe, merged, model in planned:
        write_checkpoint(merged, model)
        standalone(recipe, references).save(model.with_suffix(".yaml"))
    return [model for _, _, model in planned]


def _leaders(folder: RunFolder, top: int | None) -> Sequence[int]:
    """The `top` finalists that hold the guards, or else the winner."""
    if not folder.summary.exists():
        raise InputError(f"{folder.path} has no results yet. Let the search end, or choose a trial with --trial.")
    try:
        summary = Summary.model_validate(read_json(folder.summary))
    except ValidationError:
        raise InputError(f"{folder.summary} is damaged. Run the search command again to rewrite it.") from None
    if not summary.finalists:
        raise InputError(f"{folder.path}: no merge has been scored on all of dev yet. Resume the search.")
    numbers = [f.trial for f in summary.finalists if f.trial is not None and f.dev and not f.dev.broken_guards]
    if not numbers:
        raise InputError(f"{folder.path}: no fully scored trial holds the guards. Choose a trial with --trial.")
    if top is None and summary.best.trial is None:
        raise InputError(
            f"{folder.path}: no trial was better than the base. To export some anyway, use --top or --trial."
        )
    return numbers[: top or 1]
