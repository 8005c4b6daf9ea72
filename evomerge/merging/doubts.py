"""What a valid recipe says to no effect, and so may not mean."""

from collections.abc import Callable

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.merging.recipe import Recipe


def doubts(recipe: Recipe, merged: Checkpoint, load: Callable[[str], Checkpoint]) -> list[str]:
    blocks = recipe.blocks().values()
    # `int8_mask` only saves memory in mergekit, so nobody expects an effect of it.
    used = {"int8_mask", *(parameter.name for block in blocks for parameter in block.strategy.parameters)}
    ignored = {(block.strategy.name, name) for block in blocks for name in block.ignored - used}
    found = [f"{method} has no `{name}`. It is ignored, as in mergekit." for method, name in sorted(ignored)]

    names = {*merged.names, *(name for block in blocks for model in block.sources for name in load(model).names)}
    levels = [rules for block in blocks for rules in (block.shared_rules, *block.model_rules)]
    for text in sorted({rule.filter for level in levels for rules in level.values() for rule in rules}):
        if not any(text in name for name in names):
            example = sorted(merged.names)[len(merged.names) // 2]
            found.append(f"The filter '{text}' matches no tensor. Their names look like {example}.")

    unlisted = recipe.base_model and all(recipe.base_model not in block.sources for block in blocks)
    if unlisted and not recipe.modules and recipe.merge_method == "linear":
        found.append("`base_model` is not among the models, so unlike in mergekit it is not in the average.")
    return found
