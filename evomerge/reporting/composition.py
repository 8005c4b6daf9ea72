"""A recipe, layer by layer and model by model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from evomerge.checkpoints.layout import WHOLE_MODEL
from evomerge.recipes.blocks import Block, Rules
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.rules import general


@dataclass(frozen=True)
class ModuleComposition:
    """What one module of a merge is made of, layer by layer."""

    name: str
    method: str
    weights: dict[str, list[float] | None]
    """By model, at each layer. None for one that is left out, and 1 under a method that has no weights."""

    scales: list[float] | None
    """Lambda at each layer."""

    others: dict[str, str]
    """The other searchable parameters, by model. The key for shared ones is empty."""

    depth: int
    has_filters: bool

    @property
    def largest(self) -> float:
        return max((abs(weight) for weights in self.weights.values() for weight in weights or ()), default=0.0)


def composition(recipe: Recipe, parents: Sequence[str], depths: Mapping[str, int]) -> list[ModuleComposition]:
    return [_module(block, parents, depths.get(block.module or WHOLE_MODEL, 2)) for block in recipe.blocks().values()]


def _module(block: Block, parents: Sequence[str], depth: int) -> ModuleComposition:
    def curve(rules: Rules, name: str) -> list[float] | None:
        positions = (layer / (depth - 1) if depth > 1 else 1.0 for layer in range(depth))
        return [float(general(rules[name]).at(position)) for position in positions] if name in rules else None

    def described(rules: Rules) -> str:
        names = (p.name for p in block.strategy.parameters if p.search and p.name not in ("weight", "lambda"))
        return ", ".join(f"{name} {fmean(general(rules[name]).knots):.3g}" for name in names if name in rules)

    own = dict(zip(block.models, block.model_rules, strict=True))
    others = {"": described(block.shared_rules), **{model: described(rules) for model, rules in own.items()}}
    return ModuleComposition(
        name=block.module or "whole model",
        method=block.strategy.name,
        weights={m: (curve(own[m], "weight") or [1.0] * depth) if m in own else None for m in (*parents, *own)},
        scales=curve(block.shared_rules, "lambda"),
        others={owner: text for owner, text in others.items() if text},
        depth=depth,
        has_filters=any(
            rule.filter for rules in (block.shared_rules, *own.values()) for some in rules.values() for rule in some
        ),
    )
