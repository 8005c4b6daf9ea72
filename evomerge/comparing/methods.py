"""The methods that fit a study, and the settings that each is tried with."""

from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import ndtri
from scipy.stats import qmc

from evomerge.recipes.recipe import Recipe
from evomerge.study.file import Study
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import ALL_METHODS, BASE, Categorical, Continuous, SpaceOptions, Start

_SPREAD, _EDGE = 0.22, 0.02
"""Of the tuning points round the defaults, and from the ends, where a model would be left out."""

_SHARES = ("weight", "emphasis")


@dataclass(frozen=True)
class Method:
    """A merge method at its defaults, and the settings with which it is tuned."""

    name: str
    default: Start
    trials: list[Start]


def for_comparison(study: Study, methods: str | Sequence[str] | None) -> Study:
    """Of what steers a search, only the modules and its own `keep` stay."""
    space = SpaceOptions.parse(
        {"kind": "per_module", "modules": study.space.modules, "methods": methods or ALL_METHODS}
    )
    search = study.search.model_copy(update={"refit": False, "start_from": []})
    return study.model_copy(update={"space": space, "search": search, "keep": study.keep or [], "adapter": None})


def methods_of(study: LoadedStudy, trials: int) -> list[Method]:
    """The study must be made `for_comparison`."""
    names = next(d.choices for d in study.space.dimensions if isinstance(d, Categorical))
    return [_method(study, name, trials) for name in names]


def _method(study: LoadedStudy, name: str, trials: int) -> Method:
    """As in papers, a parameter has one value for all modules and models. Weights are tuned only if nothing else is."""
    space = study.open_space(SpaceOptions(kind="per_module", modules=study.modules, methods=[name]))
    centre, continuous = space.starts[0].point, [d for d in space.dimensions if isinstance(d, Continuous)]
    knobs = {d.name: d.parameter for d in continuous if d.parameter not in _SHARES}
    knobs = knobs or {d.name: d.model for d in continuous}
    axes = list(dict.fromkeys(knobs.values()))
    # A longer Halton sequence begins with the shorter, so a higher budget wastes nothing.
    draws = qmc.Halton(len(axes), seed=study.options.seed).random(trials) if axes else []
    rows = [(0.5 + _SPREAD * ndtri(draw)).clip(_EDGE, 1 - _EDGE) for draw in draws]
    points = [{**centre, **{key: float(row[axes.index(axis)]) for key, axis in knobs.items()}} for row in rows]
    seed = {"seed": study.options.seed}
    default, *others = (
        Start(name, point, recipe=space.recipe(point).model_copy(update=seed)) for point in (centre, *points)
    )
    return Method(name, default, others)


def settings_of(recipe: Recipe) -> dict[str, list[float]]:
    block, settings = next(iter(recipe.blocks().values())), {}
    parents = [rules for model, rules in zip(block.models, block.model_rules, strict=True) if model != BASE]
    for parameter in (p for p in block.strategy.parameters if p.search):
        owners = parents if parameter.per_model else [block.shared_rules]
        values = [float(rules[parameter.name][0].knots[0]) for rules in owners]
        settings[parameter.name] = values[:1] if len(set(values)) == 1 else values
    return settings
