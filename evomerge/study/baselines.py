"""The recipes of the models that a winner is compared with."""

from collections.abc import Collection
from pathlib import Path

from evomerge.checkpoints.names import read_names
from evomerge.checkpoints.sources import locate
from evomerge.errors import InputError, suggest
from evomerge.files import find_path
from evomerge.recipes.recipe import Recipe
from evomerge.study.candidates import CandidateFactory, anchored
from evomerge.study.file import Study
from evomerge.study.models import StudyModels
from evomerge.study.modules import has_own_head, own_reference
from evomerge.study.space import BASE


def built_in_baselines(
    study: Study, models: StudyModels, factory: CandidateFactory, calibrated: Collection[str]
) -> dict[str, Recipe]:
    parents = list(study.models)
    # The base may win and be exported, so it gets the reference's files unless it has a vocabulary of its own.
    if has_own_head(models.checkpoints[BASE], models.reference):
        base = _alone(BASE, BASE, study.out_dtype)
    else:
        base = factory.equal_merge("linear", [BASE], study.out_dtype)
    return {
        BASE: base,
        **{name: _unmerged(name, models) for name in parents},
        **{name: factory.equal_merge("linear", [name], study.out_dtype) for name in models.earlier},  # It may win too.
        "soup": factory.equal_merge("linear", parents, study.out_dtype),
        "ties": factory.equal_merge("ties", parents, study.out_dtype, density=0.2),
        "regmean": factory.equal_merge("regmean", anchored(parents, calibrated), study.out_dtype, calibrated),
    }


def outside_baseline(
    name: str, written: str | None, folder: Path, models: StudyModels, factory: CandidateFactory, known: Collection[str]
) -> Recipe:
    """Opens a model that is not merged, and adds it to `models`. `known` are the names of the built-in baselines."""
    if not (written or "/" in name or name in read_names() or find_path(name, [folder])):
        raise InputError(f"unknown baseline '{name}'. {suggest(name, known)} Write others as `NAME: MODEL`.")
    models.checkpoints[name] = models.load(locate(written or name, [folder]))
    if not has_own_head(models.checkpoints[name], models.reference):
        factory.check(factory.equal_merge("linear", [name]))
    return _unmerged(name, models)


def _unmerged(name: str, models: StudyModels) -> Recipe:
    """With its own running statistics and its own head, which a merge would take from the reference model."""
    if reference := own_reference(models.checkpoints[name], models.reference):
        models.checkpoints[f"the reference of {name}"] = reference
    return _alone(name, f"the reference of {name}" if reference else models.heads.reference, None)


def _alone(model: str, reference: str, out_dtype: str | None) -> Recipe:
    entry = {"model": model, "parameters": {"weight": 1}}
    content = {"merge_method": "linear", "models": [entry], "out_dtype": out_dtype}
    return Recipe.parse({**content, "base_model": BASE, "reference": reference})
