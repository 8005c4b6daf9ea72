"""A user's own recipes, and earlier runs' winners, as starting points."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from evomerge.checkpoints.sources import locate
from evomerge.config.documents import Keys, blame, read_yaml
from evomerge.errors import InputError
from evomerge.files import find_path
from evomerge.recipes.recipe import Recipe
from evomerge.store.run_folder import RunFolder
from evomerge.study.models import StudyModels, model_keys
from evomerge.study.space import Categorical, Follows, SearchSpace, SpaceOptions, Start


def read_recipe(written: str, folder: Path, models: StudyModels, calibrated: Collection[str]) -> Recipe:
    """With the study's names for its models, and the study's statistics. A refit is left for the search to redo."""
    if not (path := find_path(written, [folder])):
        raise InputError(f"{folder / written} does not exist. Name a recipe file or a run folder.")
    names = {model.fingerprint: name for name, model in reversed(list(models.checkpoints.items()))}
    known: dict[str, str] = {}
    if path.is_dir():
        run = RunFolder(path.parent if path == RunFolder(path.parent).best_model else path)
        record = run.search_record()
        path = run.best_recipe
        # By the hashes that the run kept, since its models may have moved.
        known = {place: record.inputs[".".join(model_keys(name))] for name, place in record.models.items()}
        if not path.exists():
            raise InputError(f"{run.path} has no winner yet. Let its search end.")
    folders = [Path.cwd(), path.parent]

    def rename(reference: str, keys: Keys) -> str:
        if reference in models.checkpoints:
            return reference
        with blame(path, *keys):
            fingerprint = known.get(reference) or models.load(locate(reference, folders)).fingerprint
            if fingerprint not in names:
                raise InputError(f"{reference} is none of the study's models. Add it to `models`.")
        return names[fingerprint]

    content = Recipe.parse(read_yaml(path), path).plain().renamed(rename).content()
    recipe = Recipe.parse(content)
    if reshaping := [key for key in recipe.reshaping if key != "tokenizer_source"]:
        raise InputError(f"{path} has `{reshaping[0]}`, and a search keeps the models' shape. Remove one of the two.")
    for module, block in recipe.blocks().items():
        for entry in (content["modules"][module or "default"] if recipe.modules else content)["models"]:
            has_statistics = block.strategy.calibrated and entry["model"] in calibrated
            entry["calibration"] = {"statistics": entry["model"]} if has_statistics else None
    return Recipe.parse(content)


def missing_method_notes(label: str, recipe: Recipe, space: SearchSpace) -> Iterator[str]:
    choices = {choice for one in space.dimensions if isinstance(one, Categorical) for choice in one.choices}
    missing = ", ".join(sorted({block.strategy.name for block in recipe.blocks().values()} - choices))
    if missing:
        lack = f"The space has no {missing}, so the search cannot build on {label}."
        yield f"{lack} See `space.methods`, `fix` and `bounds`."


def starts_from(label: str, recipe: Recipe, space: SearchSpace, limits: SpaceOptions) -> Iterator[Start]:
    """The first is the recipe itself, or the space's nearest point if the recipe may break the study's limits."""
    drops_kept = any(set(limits.kept) - set(block.sources) for block in recipe.blocks().values())
    needs_grams = limits.solved_once and any(block.strategy.calibrated for block in recipe.blocks().values())
    as_it_is = not (limits.fix or limits.bounds or limits.emphases or drops_kept or needs_grams)
    nearest, *others = space.near(label, recipe) if isinstance(space, Follows) else [space.starts[0]]
    yield replace(nearest, label=label if as_it_is else f"the nearest to {label}", recipe=recipe if as_it_is else None)
    yield from others
