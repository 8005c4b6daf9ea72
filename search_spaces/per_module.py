"""The default space: in each sub-module, a method and every parameter that the methods offer for search."""

from collections.abc import Iterator, Sequence
from typing import Any

from evomerge.errors import InputError
from evomerge.merging.recipe import Recipe
from evomerge.searching.space import BASE, Categorical, Continuous, Dimension, Point, SpaceOptions, Start
from evomerge.strategies.registry import all_strategies, find_strategy
from evomerge.strategies.strategy import MergeStrategy

_SIMPLE_MERGES = {"linear": "soup", "ties": "ties", "task_arithmetic": "task arithmetic"}
_DIGITS = 4


class PerModuleSpace:
    """Methods share the coordinates of parameters that have one name, so what is learnt under one serves the others."""

    def __init__(self, options: SpaceOptions, parents: Sequence[str]) -> None:
        self._parents = list(parents)
        self._modules = options.modules or ["encoder", "decoder"]
        strategies = map(find_strategy, options.methods) if options.methods else filter(self._fits, all_strategies())
        self._strategies = {strategy.name: strategy for strategy in strategies}
        for name, strategy in self._strategies.items():
            if not self._fits(strategy):
                raise InputError(
                    f"{name} merges {strategy.model_count} models, and the study has {len(parents)}. "
                    "Remove it from `methods`."
                )
        self.dimensions: Sequence[Dimension] = list(dict.fromkeys(self._dimensions()))
        self.starts: Sequence[Start] = list(self._starts())

    def recipe(self, point: Point) -> Recipe:
        modules = {module: self._module(module, point) for module in self._modules}
        return Recipe.parse({"base_model": BASE, "modules": modules})

    def _fits(self, strategy: MergeStrategy) -> bool:
        counts = {None, len(self._parents), len(self._parents) + (strategy.base_role == "first")}
        return strategy.model_count in counts

    def _dimensions(self) -> Iterator[Dimension]:
        for module in self._modules:
            yield Categorical(_name(module, "method"), tuple(self._strategies))
            for parameter in (p for strategy in self._strategies.values() for p in strategy.parameters if p.search):
                for parent in self._parents if parameter.per_model else [None]:
                    # A model's worth tends to hold across modules, and a good density across models.
                    group = f"weight of {parent}" if parameter.name == "weight" else _name(module, parameter.name)
                    yield Continuous(_name(module, parameter.name, parent), group)

    def _starts(self) -> Iterator[Start]:
        simple = [method for method in _SIMPLE_MERGES if method in self._strategies]
        for method in simple or self._strategies:
            yield Start(_SIMPLE_MERGES.get(method, method), self._centre(method))
        if "linear" in self._strategies and len(self._parents) > 1:
            for parent in self._parents:
                others = [other for other in self._parents if other != parent]
                silenced = {_name(module, "weight", other): 0.0 for module in self._modules for other in others}
                yield Start(f"{parent} alone", {**self._centre("linear"), **silenced})

    def _centre(self, method: str) -> Point:
        return {dimension.name: 0.5 if isinstance(dimension, Continuous) else method for dimension in self.dimensions}

    def _module(self, module: str, point: Point) -> dict[str, Any]:
        strategy = self._strategies[str(point[_name(module, "method")])]

        def values(parent: str | None) -> dict[str, float]:
            return {
                p.name: round(p.search.at(float(point[_name(module, p.name, parent)]), len(self._parents)), _DIGITS)
                for p in strategy.parameters
                if p.search and p.per_model == (parent is not None)
            }

        weighted = {parent: values(parent) for parent in self._parents}
        models = [{"model": name, "parameters": own} for name, own in weighted.items() if own.get("weight") != 0]
        if not models:
            return {"merge_method": "linear", "models": [{"model": BASE, "parameters": {"weight": 1}}]}
        entry = {"merge_method": strategy.name, "parameters": values(None), "models": models}
        if strategy.base_role == "first" and len(models) == strategy.model_count:
            entry["base_model"] = self._parents[0]
        return entry


def _name(module: str, parameter: str, parent: str | None = None) -> str:
    return "/".join(filter(None, (module, parameter, parent)))
