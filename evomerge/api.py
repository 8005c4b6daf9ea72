"""The public functions. Each command is a thin call of one of them."""

import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.writer import check_destination, write_checkpoint
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import NORMALIZERS
from evomerge.evaluation.single_model import Evaluation, evaluate_model
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import staged
from evomerge.merging.compatibility import ModelCompatibilityAnalyzer
from evomerge.merging.from_files import FileMerge
from evomerge.merging.recipe import Recipe
from evomerge.places import DEMO_FOLDER, default_run_folder
from evomerge.searching.exporting import export_trials
from evomerge.searching.problem import Problem
from evomerge.searching.progress import Progress
from evomerge.searching.run import run_search
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Summary
from evomerge.strategies.parameters import Parameter
from evomerge.strategies.registry import all_strategies
from evomerge.tensors.device import choose_device

_DEMO_DATA = Path(__file__).parent / "demo_data"


@dataclass(frozen=True)
class Method:
    name: str
    aliases: tuple[str, ...]
    summary: str
    needs_base: bool
    parameters: tuple[Parameter, ...]


def search(
    study: str | Path,
    out: str | Path | None = None,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    workers: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Find the best merge for a study file, and write it to the run folder `out` (by default `runs/STUDY_NAME`).

    The limits override the study's, and are totals: calling again resumes or extends the run. Ctrl-C exports the best
    so far, then raises SearchInterrupted.
    """
    started = time.monotonic()
    problem = Problem(Path(study), {"trials": trials, "minutes": minutes, "workers": workers, "seed": seed}, device)
    return run_search(problem, Path(out or default_run_folder(study)), started, on_progress)


def demo(out: str | Path = DEMO_FOLDER, *, on_progress: Callable[[Progress], None] | None = None) -> Summary:
    """A small search on bundled synthetic speech. `out` becomes its run folder, and gets its `study.yaml` and data."""
    out = Path(out)
    study = out / "study.yaml"
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        with staged(out / "data") as data:
            shutil.copytree(_DEMO_DATA, data, ignore=shutil.ignore_patterns(study.name), copy_function=shutil.copyfile)
        shutil.copyfile(_DEMO_DATA / study.name, study)
    elif not (study.is_file() and (out / "data" / "experts").is_dir()):
        raise InputError(f"{out} already holds something other than the demo. Choose a new folder with --out.")
    return search(study, out, on_progress=on_progress)


def merge(
    recipe: str | Path | Recipe | Mapping[str, Any], out: str | Path, *, overwrite: bool = False, device: str = "auto"
) -> Path:
    """Build a recipe (a file, a Recipe, or a mapping shaped like the file) and write the model to the folder `out`."""
    if isinstance(recipe, str | Path):
        recipe = Recipe.load(recipe)
    else:
        recipe = (recipe if isinstance(recipe, Recipe) else Recipe.parse(recipe)).located([Path.cwd()])
    out = Path(out)
    planned = FileMerge(recipe, ModelLoader(recipe.base_model), choose_device(device))
    check_destination(out, planned.inputs, overwrite)
    with planned.built() as (merged, _):
        write_checkpoint(merged, out)
    return out


def evaluate(
    model: str | Path,
    data: str | Path | Sequence[str | Path],
    *,
    language: str | None = None,
    normalizer: str = "plain",
    max_new_tokens: int | None = None,
    reference: str | Path | None = None,
    device: str = "auto",
    on_progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Score a model or adapter on one or more manifests.

    `reference` supplies the configuration and tokenizer that a bare file or a trainer's checkpoint lacks, and is an
    adapter's base. `on_progress` gets the utterances done, and their total.
    """
    options = EvaluatorOptions.parse({"normalizer": normalizer, "max_new_tokens": max_new_tokens})
    paths = [data] if isinstance(data, str | Path) else data
    if not paths:
        raise InputError("there is nothing to score. Name at least one manifest.")
    load = ModelLoader(str(reference) if reference else None)
    checkpoint, supplier = load(str(model)), load(str(reference or model))
    evaluator = open_evaluator(supplier, options, choose_device(device))
    evaluator.check_language(language)
    sets = {str(path): SpeechSet(Path(path), language, evaluator, NORMALIZERS[options.normalizer]) for path in paths}
    ModelCompatibilityAnalyzer().check(supplier, [checkpoint])
    return evaluate_model(checkpoint, evaluator, sets, on_progress)


def export(
    run: str | Path,
    out: str | Path,
    *,
    trial: int | None = None,
    top: int | None = None,
    overwrite: bool = False,
    statistics: bool = False,
    device: str = "auto",
) -> list[Path]:
    """Write `out/trial-N/` and `out/trial-N.yaml` for one trial, or for the `top` finalists (by default the best).

    Returns the model folders, best first. There are fewer than `top` if fewer finalists hold the guards. With
    `statistics`, the calibration statistics are copied too, so that the recipes need neither the run nor its audio.
    """
    if trial is not None and top is not None:
        raise InputError("give either --trial or --top, not both.")
    if top is not None and top < 1:
        raise InputError(f"--top must be 1 or more, not {top}.")
    return export_trials(RunFolder(Path(run)), Path(out), trial, top, overwrite, statistics, device)


def methods() -> list[Method]:
    """The merge methods and their parameters."""
    return [Method(s.name, s.aliases, s.summary, s.base_role == "origin", s.parameters) for s in all_strategies()]
