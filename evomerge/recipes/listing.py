"""Whether a `base_model` that a `linear` recipe does not list is one of its models, as it is in mergekit."""

from collections.abc import Callable

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.deltas.lora import LoraCheckpoint
from evomerge.checkpoints.deltas.task_vector import TaskVectorCheckpoint
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.interpolation import Linear
from evomerge.strategies.registry import find_strategy


def with_base_listed(recipe: Recipe, load: Callable[[str], Checkpoint]) -> Recipe:
    """The base joins where mergekit could run the recipe, which takes one method and a `weight` for all the models.

    Beside adapters and task vectors it does not, since there it says what they apply to.
    """
    is_linear = recipe.merge_method and find_strategy(recipe.merge_method).name == Linear.name
    if recipe.format == 1 or not (is_linear and recipe.base_model):
        return recipe
    content = recipe.content()
    for part in content["modules"].values() if recipe.modules else [content]:
        models = [entry["model"] for entry in part.get("models", ())]
        has_own_merge = part is not content and ("merge_method" in part or "base_model" in part)
        has_weight = "weight" in recipe.parameters or "weight" in part.get("parameters", ())
        if not models or has_own_merge or not has_weight or recipe.base_model in models:
            continue
        if not any(isinstance(load(model), LoraCheckpoint | TaskVectorCheckpoint) for model in models):
            part["models"].append({"model": recipe.base_model})
    return Recipe.parse(content)
