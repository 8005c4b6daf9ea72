"""Giving a recipe's models one vocabulary and one width, as far as it asks for that."""

from collections.abc import Mapping

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.layout import layout_of
from evomerge.errors import InputError
from evomerge.merging.alignment.tokens import align_by_token
from evomerge.merging.alignment.widths import HEAD_KEYS, pad_to_widest
from evomerge.merging.splicing import block_outside_layers
from evomerge.recipes.blocks import Block, BlockKey
from evomerge.recipes.recipe import Recipe


def free_keys(
    recipe: Recipe, blocks: Mapping[BlockKey, Block], models: Mapping[str, Checkpoint]
) -> dict[Checkpoint, frozenset[str]]:
    """For each model, the keys of its config that need not be the reference's."""
    family = next(iter(models.values())).family
    common = {"vocab_size"} if recipe.vocabulary else set()
    common |= {*family.feed_forward_keys, *HEAD_KEYS} if recipe.pad_widths else set()
    free = dict.fromkeys(models.values(), frozenset(common))
    if not recipe.reshaping and (recipe.refit or any(block.strategy.calibrated for block in blocks.values())):
        return free  # Each model is run as a whole in the reference's place.
    for side, keys in family.depth_keys.items():
        # A stack's depth matters only in the models that are merged with the reference's, layer for layer.
        whole = side if side in blocks else None
        covering = [b for b in blocks.values() if b.module == whole or str(b.module).startswith(f"{side}.")]
        is_rebuilt = recipe.match_layers or (side, 0) in blocks or (None, 0) in blocks
        bound = set() if is_rebuilt else {models[name] for block in covering for name in block.sources}
        free = {model: own if model in bound else own.union(keys) for model, own in free.items()}
    return free


def conformed(
    recipe: Recipe, blocks: Mapping[BlockKey, Block], models: Mapping[str, Checkpoint]
) -> dict[str, Checkpoint]:
    """`models`, the first of which is the reference, with views in the place of those that change."""
    originals = list(dict.fromkeys(models.values()))
    views = {model: model for model in originals}
    reference = originals[0]
    if recipe.reshaping and reference.stored_as.format == "gguf":
        raise InputError(
            f"{reference.label} is a GGUF file, whose metadata `{recipe.reshaping[0]}` would leave wrong. "
            "Merge the models that it was made from, and convert the result."
        )
    if request := recipe.vocabulary:
        places = layout_of(reference.names, reference.family).places
        base = recipe.base_model

        def donors(name: str) -> list[list[Checkpoint]]:
            block = block_outside_layers(blocks, name, places[name], reference)
            sources = [models[source] for source in block.sources] if block else []
            origin = models[block.base] if block and block.base else models.get(base or "")
            return [[source for source in sources if source is origin], sources]

        merged = [reference, *(models[name] for block in blocks.values() for name in block.sources)]
        merged = list(dict.fromkeys(merged))
        views |= zip(merged, align_by_token(request, models.__getitem__, merged, base, donors), strict=True)
    if recipe.pad_widths:
        views = dict(zip(views, pad_to_widest(list(views.values())), strict=True))
    return {name: views[model] for name, model in models.items()}
