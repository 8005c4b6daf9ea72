"""Checking a study, a recipe or some models, without building anything."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from evomerge.api.given import wrong_type
from evomerge.building.costs import Estimate, merge_costs
from evomerge.building.diagnostics import Diagnostics, diagnose
from evomerge.building.faults import faults
from evomerge.building.from_files import FileMerge
from evomerge.building.provenance import named_models
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import lower_keys, read_yaml
from evomerge.errors import InputError
from evomerge.merging.ancestry import descent_faults
from evomerge.recipes.recipe import Recipe
from evomerge.searching.estimates import search_costs
from evomerge.study.data_warnings import data_warnings
from evomerge.study.domains import SetReport, survey
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE
from evomerge.tensors.device import choose_device

_Listener = Callable[[int, int], None] | None
_LISTS = (".csv", ".tsv", ".jsonl", ".jsonl.gz", ".parquet", ".scp")
_STUDY_KEYS = {"domains", "groups", "search", "space", "evaluator", "baselines"}


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. Only a study has `utterances` (by domain and split) and `data`."""

    kind: Literal["study", "recipe", "models"]
    tensors: int
    parameters: int
    utterances: dict[str, dict[str, int]]
    data: list[SetReport]
    diagnostics: Diagnostics | None
    """None for a lone model."""

    estimates: list[Estimate]
    warnings: list[str]
    faults: list[str]
    """Those of the warnings for which `merge` or `search` would refuse it."""


def check(
    target: str | Path | Sequence[str | Path],
    *,
    base: str | Path | None = None,
    device: str | None = None,
    on_progress: _Listener = None,
) -> CheckReport:
    """Check a study file, a recipe file or a list of models. Raises InputError if they do not fit together.

    What would make their merge broken is returned as `faults`.

    Task vectors of a list of models are taken from `base`, or else from the first. `on_progress` gets the tensors
    compared, and their total. Every clip of a study is decoded; if some are unreadable, or a test set is mostly in dev,
    the error has the report on the data as `sets`.
    """
    if not isinstance(target, Iterable | Path) or isinstance(target, Mapping):
        raise wrong_type("what is checked", target, "a study or recipe file, or models")
    targets = [str(one) for one in ([target] if isinstance(target, str | Path) else target)]
    files = [Path(one) for one in targets if Path(one).suffix.lower() in (".yaml", ".yml", ".json")]
    if not targets or (files and len(targets) > 1):
        raise InputError("name one study file, one recipe file, or one or more models.")
    for one in targets:
        if one.lower().endswith(_LISTS) or Path(one, "wav.scp").exists():
            raise InputError(f"{one} is data, which is checked as part of a study. `evomerge init` writes one.")
    if not files:
        return _check_models(targets, str(base) if base else None, choose_device(device or "auto"), on_progress)
    if base:
        raise InputError(f"--base is for a list of models. Set `base_model` in {files[0]} instead.")
    content = lower_keys(read_yaml(files[0]))
    if isinstance(content, dict) and (_STUDY_KEYS & content.keys() or isinstance(content.get("models"), dict)):
        return _check_study(LoadedStudy(files[0], {}, device, thorough=True), on_progress)
    return _check_recipe("recipe", Recipe.load(files[0]), {}, choose_device(device or "auto"), on_progress)


def _check_models(written: Sequence[str], base: str | None, device: str, listener: _Listener) -> CheckReport:
    """As their soup would be."""
    labels = {locate(name, [Path.cwd()]): name for name in [*filter(None, [base]), *written]}
    content = {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(labels)}
    recipe = Recipe.parse({**content, "base_model": next(iter(labels)) if base else None})
    return _check_recipe("models", recipe, labels, device, listener)


def _check_recipe(
    kind: Literal["recipe", "models"], recipe: Recipe, labels: Mapping[str, str], device: str, listener: _Listener
) -> CheckReport:
    load = ModelLoader(recipe.base_model, recipe.format)
    merge = FileMerge(recipe, load, device)
    merged = merge.unfitted
    names = named_models(recipe)
    base = recipe.base_model or next((block.base for block in recipe.blocks().values() if block.base), names[0])
    parents = {labels.get(name) or _short(name): load(name) for name in names if name != base}
    diagnostics = diagnose(labels.get(base) or _short(base), load(base), parents, listener) if parents else None
    estimates, failure = merge_costs(merged)
    found = [*faults(recipe, merged, load), *filter(None, [failure])]
    blends = any(len(block.sources) > 1 for block in recipe.blocks().values())
    warnings = [*found, *(diagnostics.warnings() if diagnostics and blends else ())]
    warnings += merge.lint if kind == "recipe" else []
    if recipe.is_fitted:
        warnings.append("The estimates leave out calibration and the refit, which may take far more.")
    return CheckReport(kind, *_size(merged), {}, [], diagnostics, estimates, warnings, found)


def _check_study(loaded: LoadedStudy, listener: _Listener) -> CheckReport:
    base = loaded.checkpoints[BASE]
    parents = {name: loaded.checkpoints[name] for name in loaded.settings.models}
    diagnostics = diagnose("the base", base, parents, listener)
    utterances = {
        domain: {str(split): len(sets[domain]) for split, sets in loaded.listed.items() if domain in sets}
        for domain in loaded.settings.domains
    }
    sets = survey(loaded.listed)
    found = list(descent_faults("the base", base, parents))
    estimates, shortages = search_costs(loaded)
    found += shortages
    warnings = [*found, *diagnostics.warnings(), *data_warnings(loaded, sets), *loaded.notes]
    return CheckReport("study", *_size(base), utterances, sets, diagnostics, estimates, warnings, found)


def _size(model: Checkpoint) -> tuple[int, int]:
    shapes = [info.shape for name, info in model.tensors.items() if name not in model.ties]
    return len(shapes), sum(map(math.prod, shapes))


def _short(reference: str) -> str:
    return reference.replace(f"{Path.cwd()}/", "") if Path.cwd().name else reference
