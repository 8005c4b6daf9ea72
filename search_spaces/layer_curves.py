"""The default space: `per_module`, with weights and scales that vary from layer to layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from evomerge.recipes.rules import Rule
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.study.space import Continuous, Dimension, Point

from .limits import coordinate
from .per_module import PerModuleSpace, rounded

_REACH = SearchRange(-0.6, 0, 0.6)
_SLOPE = Parameter("slope", "how far a weight is above its mean at the last layer", limits=(-1, 1), search=_REACH)
_BEND = Parameter("bend", "how far lambda is above its mean in the middle", limits=(-1, 1), search=_REACH)
_CURVES = {"weight": (_SLOPE, (-1.0, 1.0)), "lambda": (_BEND, (-0.5, 1.0, -0.5))}
"""By the parameter that each shapes, as a share of its mean."""


class LayerCurvesSpace(PerModuleSpace):
    """Each model's weight has a slope through the layers, and each module's lambda a bend in the middle."""

    def _dimensions_of(self, module: str, stage: str) -> Iterator[Dimension]:
        yield from (plain := list(super()._dimensions_of(module, stage)))
        for name, (shape, _) in _CURVES.items():
            for owner in self._parents if shape is _SLOPE else [None]:
                is_free = any(d.name == coordinate(module, name, owner) for d in plain)
                reach = self._limits.range(module, shape, owner)
                if reach.low < reach.high and (is_free or reach is not _REACH):
                    group = coordinate(module, shape.name) if owner else None
                    yield Continuous(coordinate(module, shape.name, owner), group, stage, shape.name, owner)

    def _value(self, module: str, parameter: Parameter, owner: str | None, point: Point) -> Any:
        mean = super()._value(module, parameter, owner, point)
        if not (mean and parameter.name in _CURVES and (parameter.name == "weight") == (owner in self._parents)):
            return mean
        shape, profile = _CURVES[parameter.name]
        at = float(point.get(coordinate(module, shape.name, owner), 0.5))
        if not (amount := self._limits.range(module, shape, owner).at(at, 1)):
            return mean
        knots = [mean * (1 + amount * knot) for knot in profile]
        bounds = self._limits.range(module, parameter, owner)
        if bounds is not parameter.search and bounds.low < bounds.high:
            low, high = (bounds.at(end, len(self._parents)) for end in (0, 1))
            knots = [min(high, max(low, knot)) for knot in knots]
        return list(map(rounded, knots))

    def _coordinates(self, module: str, parameter: Parameter, owner: str | None, rule: Rule) -> dict[str, float]:
        found = super()._coordinates(module, parameter, owner, rule)
        if parameter.name in _CURVES:
            shape, profile = _CURVES[parameter.name]
            values = np.array([rule.at(position) for position in np.linspace(0, 1, len(profile))])
            amount = values @ profile / np.square(profile).sum() / values.mean() if values.mean() else 0.0
            found[coordinate(module, shape.name, owner)] = self._limits.range(module, shape, owner).find(amount, 1)
        return found
