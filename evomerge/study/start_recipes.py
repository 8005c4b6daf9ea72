"""A user's own recipes, and earlier runs' winners, as starting points."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import Keys, blame, read_yaml
from evomerge.errors import InputError
from evomerge.files import find_path
from evomerge.recipes.recipe import Recipe
from evomerge.store.run_folder import RunFolder
from evomerge.study.space import BASE, REFERENCE, Follows, SearchSpace, Start


def read_recipe(
    written: str,
    folder: Path,
    models: Mapping[str, Checkpoint],
    load: Callable[[str], Checkpoint],
    calibrated: Collection[str],
) -> Recipe:
    """With the study's names for its models, and the study's statistics. A refit is left for the search to redo."""
    if not (path := find_path(written, [folder])):
        raise InputError(f"{folder / written} does not exist. Name a recipe file or a run folder.")
    names = {model.fingerprint: name for name, model in reversed(list(models.items()))}
    known: dict[str, str] = {}
    if path.is_dir():
        run = RunFolder(path.parent if path == RunFolder(path.parent).best_model else path)
        record, path = run.search_record(), run.best_recipe
        keys = {BASE: "base_model", REFERENCE: "reference"}
        # By the hashes that the run kept, since its models may have moved.
        known = {place: record.inputs[keys.get(name, f"models.{name}")] for name, place in record.models.items()}
        if not path.exists():
            raise InputError(f"{run.path} has no winner yet. Let its search end.")

    def rename(reference: str, keys: Keys) -> str:
        if reference in models:
            return reference
        with blame(path, *keys):
            fingerprint = known.get(reference) or load(locate(reference, [Path.cwd(), path.parent])).fingerprint
            if fingerprint not in names:
                raise InputError(f"{reference} is none of the study's models. Add it to `models`.")
        return names[fingerprint]

    unpinned = Recipe.parse(read_yaml(path), path).model_copy(update={"pins": None})
    content = unpinned.with_refit(None).renamed(rename).content()
    recipe = Recipe.parse(content)
    if reshaping := [key for key in recipe.reshaping if key != "tokenizer_source"]:
        raise InputError(f"{path} has `{reshaping[0]}`, and a search keeps the models' shape. Remove one of the two.")
    for module, block in recipe.blocks().items():
        for entry in (content["modules"][module or "default"] if recipe.modules else content)["models"]:
            is_heard = block.strategy.calibrated and entry["model"] in calibrated
            entry["calibration"] = {"statistics": entry["model"]} if is_heard else None
    return Recipe.parse(content)


def starts_from(label: str, recipe: Recipe, space: SearchSpace, as_it_is: bool) -> Iterator[Start]:
    """The first is the recipe itself if `as_it_is`, and else the space's nearest."""
    nearest, *others = space.near(label, recipe) if isinstance(space, Follows) else [space.starts[0]]
    yield replace(nearest, label=label if as_it_is else f"the nearest to {label}", recipe=recipe if as_it_is else None)
    yield from others
