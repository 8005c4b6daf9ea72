"""What a recipe that gives a sound model may still not mean."""

from collections.abc import Callable

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.recipes.blocks import Block
from evomerge.recipes.listing import with_base_listed
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.parameters import RESTRAIN


def lint(recipe: Recipe, load: Callable[[str], Checkpoint]) -> list[str]:
    blocks = recipe.blocks().values()
    # `int8_mask` only saves memory in mergekit, so nobody expects an effect of it.
    used = {"int8_mask", *(parameter.name for block in blocks for parameter in block.strategy.parameters)}
    ignored = {(block.strategy.name, name) for block in blocks for name in block.ignored - used}
    found = [f"{method} has no `{name}`. It is ignored, as in mergekit." for method, name in sorted(ignored)]
    if recipe.format == 1 and any(_lacks_restraint(block) for block in blocks):
        found.append("`format: 1` has `restrain` off, which can ruin a merge. Unless this is an export, remove it.")
    if with_base_listed(recipe, load).content() != recipe.content():
        found.append("`base_model` is in the average, as in mergekit. To leave it out, name it as `reference` instead.")
    return found


def _lacks_restraint(block: Block) -> bool:
    return RESTRAIN in block.strategy.parameters and RESTRAIN.name not in block.shared_rules
