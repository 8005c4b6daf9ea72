"""Averaging the checkpoints of one training run."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from evomerge.api.given import as_paths
from evomerge.api.merges import merge
from evomerge.building import averaging
from evomerge.building.averaging import AverageReport, Rate, Selection
from evomerge.checkpoints.deltas.adapter_files import is_adapter
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import open_source
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.checkpoints.writer import check_destination
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import open_normalizer
from evomerge.evaluation.single_model import Transcribed
from evomerge.evaluation.speech_set import SpeechSet, check_stated_language
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.speech.source import DataSource
from evomerge.tensors.device import choose_device


def average(
    run: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    last: int | None = None,
    best: int | None = None,
    data: Any = None,
    metric: str | None = None,
    language: str | None = None,
    reference: str | Path | None = None,
    strict: bool = True,
    overwrite: bool = False,
    device: str = "auto",
    on_progress: Callable[[str], None] | None = None,
) -> AverageReport:
    """Average checkpoints of a Trainer's, ESPnet's or Lightning's folder, or of a list, the earliest first.

    It takes the `last` so many, the `best` so many by the logged `metric`, or whichever average does best on `data`.
    A list is by default averaged whole. `reference` has the tokenizer, if the run lacks it, or is the adapters' base.
    """
    written = [str(run)] if isinstance(run, str | Path) else list(map(str, run))
    _check_rule(len(written), last, best, data, metric, language)
    training = averaging.open_run(written)
    load = ModelLoader()
    device = choose_device(device)

    def recipe_of(checkpoints: Sequence[Path]) -> Recipe:
        models = [_applied(path, reference) for path in checkpoints]
        content = {"merge_method": "linear", "models": models, "parameters": {"weight": 1}}
        return Recipe.parse(content | {"reference": str(reference or models[-1])}).located([Path.cwd()])

    everything = [one.path for one in training.checkpoints]
    _check_spares_run(Path(out), everything)
    latest = load(_applied(everything[-1], reference))
    check_destination(Destination(Path(out)), latest.files, overwrite)
    if reference and isinstance(latest, StoredCheckpoint) and any("running_mean" in name for name in latest.names):
        raise InputError(
            "BatchNorm's running statistics would be those of --reference, and not the run's. Leave it out, and copy "
            "its tokenizer and feature extractor into the run's folder."
        )
    tried = []
    if data is not None:
        with as_paths(data) as sets:
            rate = _rate_on(sets, language, recipe_of, load, everything[-1], device, on_progress)
            tried = averaging.tried_on_dev(training, metric, rate)
        chosen = tried[0]
    elif best:
        chosen = averaging.best(training, best, metric)
    else:
        chosen = averaging.last(training, last) if last else Selection("all", everything)
    merge(recipe_of(chosen.checkpoints), out, strict=strict, overwrite=overwrite, device=device)
    return AverageReport(Path(out), chosen, tried)


def _applied(checkpoint: Path, reference: str | Path | None) -> str:
    is_change = reference and is_adapter(open_source(str(checkpoint)))
    return f"{reference}+{checkpoint}" if is_change else str(checkpoint)


def _check_rule(
    named: int, last: int | None, best: int | None, data: object, metric: str | None, language: str | None
) -> None:
    rules = sum(one is not None for one in (last, best, data))
    if not named:
        raise InputError("there is nothing to average. Name a trainer's folder, or several checkpoints.")
    if rules > 1 or (not rules and named == 1):
        raise InputError("say which checkpoints to average, with one of --last K, --best K and --data DEV.")
    if any(count is not None and count < 1 for count in (last, best)):
        raise InputError("--last and --best take a count of 1 or more.")
    if metric and not best and data is None:
        raise InputError("--metric ranks the checkpoints for --best or --data. Give one of those, or leave it out.")
    if language and data is None:
        raise InputError("--language is that of the clips in --data. Name a data set too, or leave it out.")


def _check_spares_run(out: Path, checkpoints: Sequence[Path]) -> None:
    for checkpoint in checkpoints:
        if checkpoint.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{out} is or holds the checkpoint {checkpoint.name}. Name a new place, last of all.")


def _rate_on(
    sets: Mapping[str, Any],
    language: str | None,
    recipe_of: Callable[[Sequence[Path]], Recipe],
    load: ModelLoader,
    latest: Path,
    device: str,
    listener: Callable[[str], None] | None,
) -> Rate:
    options = EvaluatorOptions()
    evaluator = open_evaluator(load(recipe_of([latest]).reference_model()), options, device)
    check_stated_language(language, evaluator)
    normalize = open_normalizer(options.normalizer, Path.cwd())
    dev = {name: SpeechSet(DataSource.of(source), language, evaluator, normalize) for name, source in sets.items()}
    if not dev:
        raise InputError("there is nothing to choose on. Name a data set.")
    engine = MergeEngine(load, device=device)

    @cache
    def rate(checkpoints: tuple[Path, ...]) -> float:
        if listener:
            listener(f"scoring {', '.join(path.name for path in checkpoints)}")
        merged = engine.build(recipe_of(checkpoints))
        return Transcribed(merged, evaluator, dev, None).evaluation(None, 0).mean

    return lambda checkpoints: rate(tuple(checkpoints))
