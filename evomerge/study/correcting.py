"""What a refit adds to a space: every merge gets its corrections, and each module's share of them is searched."""

from collections.abc import Sequence
from statistics import fmean

from evomerge.calibration.settings import LARGEST_SHARE
from evomerge.checkpoints.layout import WHOLE_MODEL
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.rules import general
from evomerge.strategies.parameters import SearchRange
from evomerge.study.space import Continuous, Dimension, Point

_SHARE = "share of the refit"
_SHARES = SearchRange(0, 1, 2)


def share_dimensions(refitted: Recipe, others: Sequence[Dimension]) -> list[Continuous]:
    """Each lies in the stage of its module's other dimensions."""
    stages = {dimension.name.partition("/")[0]: dimension.stage for dimension in others}
    return [
        Continuous(f"{module}/{_SHARE}", stage=stages.get(module, others[0].stage), parameter=_SHARE)
        for module in _modules(refitted)
    ]


def corrected_like(recipe: Recipe, refitted: Recipe, point: Point) -> Recipe:
    """The recipe with the corrections that were computed for another. They grow and shrink with its lambda."""
    assert refitted.refit
    shares = {}
    for module in _modules(refitted):
        scale = _scale(recipe, module) / (_scale(refitted, module) or 1)
        shares[module] = round(min(LARGEST_SHARE, abs(scale) * _SHARES.at(float(point[f"{module}/{_SHARE}"]), 1)), 4)
    refit = refitted.refit.model_copy(update={"share": shares})
    return recipe.model_copy(update={"refit": refit, "refitted_at": refitted.plain()})


def _scale(recipe: Recipe, module: str) -> float:
    blocks = recipe.blocks()
    block = blocks.get(module) or blocks.get(None)
    return fmean(general(block.shared_rules["lambda"]).knots) if block and "lambda" in block.shared_rules else 1.0


def _modules(recipe: Recipe) -> list[str]:
    return list(recipe.modules or [WHOLE_MODEL])
