"""What makes a valid recipe give a broken model, or another than it says. It is found before anything is merged."""

from collections.abc import Callable, Iterator

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.layout import layout_of
from evomerge.merging.ancestry import descent_faults, module_of, share_nothing
from evomerge.merging.merged import MergedCheckpoint
from evomerge.recipes.blocks import Block
from evomerge.recipes.listing import with_base_listed
from evomerge.recipes.recipe import Recipe

_Load = Callable[[str], Checkpoint]


def faults(recipe: Recipe, merged: MergedCheckpoint, load: _Load) -> list[str]:
    """Each says what is wrong, and then the remedy."""
    recipe = with_base_listed(recipe, load)
    blocks = list(recipe.blocks().values())
    found = [*_unused_filters(blocks, merged, load), *_empty_selections(blocks)]
    found += [*_unrelated_in_blends(blocks, merged, load)] or _unrelated_in_sequence(recipe, blocks, merged, load)
    return list(dict.fromkeys(found))


def _unused_filters(blocks: list[Block], merged: Checkpoint, load: _Load) -> Iterator[str]:
    """A filter may stand above several modules, so one that matches in any of them is of use."""
    reach: dict[str, set[str]] = {}
    for block in blocks:
        names = {name for model in (merged, *map(load, block.sources)) for name in _names_in(block.module, model)}
        levels = (block.shared_rules, *block.model_rules)
        for text in {rule.filter for level in levels for rules in level.values() for rule in rules}:
            reach.setdefault(text, set()).update(names)
    for text, names in sorted(reach.items()):
        if text and not any(text in name for name in names):
            example = sorted(names)[len(names) // 2]
            yield f"the filter '{text}' matches no tensor. Their names look like {example}. Correct it, or remove it."


def _empty_selections(blocks: list[Block]) -> Iterator[str]:
    for block in blocks:
        shares = (knot for rule in block.shared_rules.get("select_topk", ()) for knot in rule.knots)
        if block.strategy.name == "sce" and len(block.models) == 1 and min(shares) < 1:
            yield (
                f"sce keeps the entries on which the models differ, so it would drop all of {block.models[0]}. "
                "Add a model, or remove `select_topk`."
            )


def _unrelated_in_blends(blocks: list[Block], merged: Checkpoint, load: _Load) -> Iterator[str]:
    """Models that are blended must be related in each module in which they are."""
    listed = {block.module for block in blocks}
    places = layout_of(merged.names, merged.family).places
    for block in blocks:
        # The most specific entry wins.
        own = (name for name, p in places.items() if next((m for m in p.modules if m in listed), None) == block.module)
        first, *others = map(load, block.sources)
        modules = {module_of(name, merged.family) for name in own}
        yield from descent_faults(first.label, first, {model.label: model for model in others}, modules)


def _unrelated_in_sequence(recipe: Recipe, blocks: list[Block], merged: MergedCheckpoint, load: _Load) -> list[str]:
    """Models whose parts follow each other must have some module in common."""
    is_reference_used = any(len(info.shape) > 1 and not merged.is_merged(name) for name, info in merged.tensors.items())
    names = [*[recipe.reference_model()] * is_reference_used, *(block.sources[0] for block in blocks)]
    first, *others = dict.fromkeys(map(load, names))
    return [
        f"{model.label} does not descend from {first.label}: their weights are unrelated, so the layers of one make "
        "nothing of what those of the other give them. Leave one out."
        for model in others
        if share_nothing(first, model)
    ]


def _names_in(module: str | None, model: Checkpoint) -> list[str]:
    places = layout_of(model.names, model.family).places
    return [name for name, place in places.items() if module in (None, *place.modules)]
