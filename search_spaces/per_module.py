"""In each sub-module, a method and every parameter that the methods offer for search."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from evomerge.errors import InputError
from evomerge.merging.recipe import Recipe
from evomerge.searching.space import ALL_METHODS, BASE, Categorical, Continuous, Dimension, Point, SpaceOptions, Start
from evomerge.strategies.registry import all_strategies, find_strategy
from evomerge.strategies.strategy import MergeStrategy

_SIMPLE_MERGES = {"regmean": "regmean", "linear": "soup", "ties": "ties", "task_arithmetic": "task arithmetic"}
_USUAL = ("linear", "slerp", "task_arithmetic", "ties", "dare", "dare_linear", "dare_ties", "ties_dare", "regmean")
"""Every further method thins out the trials that each gets."""

_SILENCERS = ("weight", "emphasis")
"""A model for which either is zero is left out."""

_PROBE_STEP = 0.15


class PerModuleSpace:
    """Methods share the coordinates of parameters that have one name, so what is learnt under one serves the others."""

    def __init__(self, options: SpaceOptions, parents: Sequence[str], calibrated: Collection[str] = ()) -> None:
        self._parents, self._calibrated = list(parents), calibrated
        self._modules = options.modules or ["encoder", "decoder"]
        strategies = list(
            all_strategies() if options.methods == ALL_METHODS else map(find_strategy, options.methods or _USUAL)
        )
        if options.methods in (None, ALL_METHODS):
            strategies = [s for s in strategies if self._fits(s) and (calibrated or not s.calibrated)]
        self._strategies = {strategy.name: strategy for strategy in strategies}
        for name, strategy in self._strategies.items():
            if not self._fits(strategy):
                count = strategy.model_count or f"at least {strategy.fewest_models}"
                raise InputError(
                    f"{name} merges {count} model{'s' * (count != 1)}, and the study has {len(parents)}. "
                    "Remove it from `methods`."
                )
        self.calibrates = any(strategy.calibrated for strategy in self._strategies.values())
        # The decoder goes first: its candidates share an encoder, and are the cheaper.
        stages = {module: "encoder" if module.startswith("encoder") else "decoder" for module in self._modules}
        in_turn = sorted(stages.items(), key=lambda item: item[1])
        self.dimensions: Sequence[Dimension] = list(dict.fromkeys(d for m in in_turn for d in self._dimensions_of(*m)))
        self.starts: Sequence[Start] = list(self._starts())

    def recipe(self, point: Point) -> Recipe:
        modules = {module: self._module(module, point) for module in self._modules}
        return Recipe.parse({"base_model": BASE, "modules": modules})

    def probes(self, point: Point) -> list[Start]:
        """Leave out each parent, and scale the whole merge down and up."""
        changes = {f"without {parent}": self._silenced([parent]) for parent in self._parents if len(self._parents) > 1}
        scales = [name for module in self._modules if (name := coordinate(module, "lambda")) in point]
        for label, step in {"weaker": -_PROBE_STEP, "stronger": _PROBE_STEP}.items():
            changes[label] = {name: min(1.0, max(0.0, float(point[name]) + step)) for name in scales}
        probes = (Start(label, {**point, **change}) for label, change in changes.items())
        return [probe for probe in probes if self.recipe(probe.point) != self.recipe(point)]

    def _fits(self, strategy: MergeStrategy) -> bool:
        counts = {None, len(self._parents), len(self._parents) + (strategy.base_role == "first")}
        return strategy.model_count in counts and len(self._parents) >= strategy.fewest_models

    def _dimensions_of(self, module: str, stage: str) -> Iterator[Dimension]:
        yield Categorical(coordinate(module, "method"), tuple(self._strategies), stage)
        for parameter in (p for strategy in self._strategies.values() for p in strategy.parameters if p.search):
            name = parameter.name
            owners: Sequence[str | None] = self._parents if parameter.per_model else [None]
            for owner in [*owners, BASE] if name == "emphasis" and BASE in self._calibrated else owners:
                # A model's worth tends to hold across modules, and a good density across models.
                group = f"{name} of {owner}" if name in _SILENCERS else coordinate(module, name)
                yield Continuous(coordinate(module, name, owner), group, stage)

    def _starts(self) -> Iterator[Start]:
        simple = [method for method in _SIMPLE_MERGES if method in self._strategies]
        unusual = [method for method in self._strategies if method not in _USUAL]
        for method in [*simple, *unusual] if simple else self._strategies:
            yield Start(_SIMPLE_MERGES.get(method, method), self._centre(method))
        if "linear" in self._strategies and len(self._parents) > 1:
            for parent in self._parents:
                others = [other for other in self._parents if other != parent]
                yield Start(f"{parent} alone", {**self._centre("linear"), **self._silenced(others)})

    def _centre(self, method: str) -> Point:
        return {dimension.name: 0.5 if isinstance(dimension, Continuous) else method for dimension in self.dimensions}

    def _silenced(self, parents: Sequence[str]) -> Point:
        names = {coordinate(m, name, parent) for m in self._modules for name in _SILENCERS for parent in parents}
        return {dimension.name: 0.0 for dimension in self.dimensions if dimension.name in names}

    def _module(self, module: str, point: Point) -> dict[str, Any]:
        strategy = self._strategies[str(point[coordinate(module, "method")])]

        def values(owner: str | None) -> dict[str, float]:
            own = [p for p in strategy.parameters if p.per_model == (owner is not None)]
            return {p.name: p.in_search for p in own if p.in_search is not None} | {
                p.name: rounded(p.search.at(float(point[name]), len(self._parents)))
                for p in own
                if p.search and (name := coordinate(module, p.name, owner)) in point
            }

        own = {parent: values(parent) for parent in self._parents}
        heard = {name: given for name, given in own.items() if all(given.get(key) != 0 for key in _SILENCERS)}
        if not strategy.model_count and len(heard) >= strategy.fewest_models:
            own = heard
        if not heard:
            return {
                "merge_method": "linear",
                "parameters": {},
                "models": [{"model": BASE, "parameters": {"weight": 1}}],
            }
        if strategy.calibrated and BASE in self._calibrated:
            own[BASE] = values(BASE)
        models: list[dict[str, Any]] = [{"model": name, "parameters": given} for name, given in own.items()]
        for model in models:
            if strategy.calibrated and model["model"] in self._calibrated:
                model["calibration"] = {"statistics": model["model"]}
        entry = {"merge_method": strategy.name, "parameters": values(None), "models": models}
        if strategy.base_role == "first" and strategy.model_count in (None, len(models)):
            entry["base_model"] = models[0]["model"]
        return entry


def coordinate(module: str, parameter: str, owner: str | None = None) -> str:
    return "/".join(filter(None, (module, parameter, owner)))


def rounded(value: float) -> float:
    """To four decimals, or for a small value to two digits."""
    return round(value, 4) if abs(value) >= 1e-3 else float(f"{value:.2g}")
