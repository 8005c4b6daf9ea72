"""The default space: `per_module`, with weights and scales that vary from layer to layer."""

from collections.abc import Iterator
from typing import Any

from evomerge.searching.space import Continuous, Dimension, Point

from .per_module import PerModuleSpace, coordinate, rounded

_REACH = 0.6
"""The most that a curve departs from its mean, as a share of it."""


class LayerCurvesSpace(PerModuleSpace):
    """Each model's weight has a slope through the layers, and each module's lambda a bend in the middle."""

    def _dimensions_of(self, module: str, stage: str) -> Iterator[Dimension]:
        yield from super()._dimensions_of(module, stage)
        for parent in self._parents:
            yield Continuous(coordinate(module, "slope", parent), coordinate(module, "slope"), stage)
        yield Continuous(coordinate(module, "bend"), None, stage)

    def _module(self, module: str, point: Point) -> dict[str, Any]:
        def curve(parameters: dict[str, Any], name: str, shape: str, profile: tuple[float, ...]) -> None:
            if name in parameters and (amount := (2 * float(point.get(shape, 0.5)) - 1) * _REACH):
                parameters[name] = [rounded(parameters[name] * (1 + amount * knot)) for knot in profile]

        entry = super()._module(module, point)
        for model in entry["models"]:
            curve(model["parameters"], "weight", coordinate(module, "slope", model["model"]), (-1, 1))
        curve(entry["parameters"], "lambda", coordinate(module, "bend"), (-0.5, 1, -0.5))
        return entry
