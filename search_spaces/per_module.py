"""In each sub-module, a method and every parameter that the methods offer for search."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from evomerge.errors import InputError
from evomerge.recipes.blocks import Block
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.rules import Rule, general
from evomerge.strategies.parameters import Parameter
from evomerge.strategies.registry import all_strategies, find_strategy
from evomerge.strategies.strategy import MergeStrategy
from evomerge.study.space import (
    ALL_METHODS,
    BASE,
    Categorical,
    Continuous,
    Dimension,
    Point,
    SearchSpace,
    SpaceOptions,
    Start,
)

from .limits import SHARES, Limits, coordinate

_SIMPLE_MERGES = {"regmean": "regmean", "linear": "soup", "ties": "ties", "task_arithmetic": "task arithmetic"}
USUAL_METHODS = (
    "linear",
    "slerp",
    "task_arithmetic",
    "ties",
    "dare",
    "dare_linear",
    "dare_ties",
    "ties_dare",
    "regmean",
)
"""Every further method thins out the trials that each gets."""

_PROBE_STEP = 0.15
_HEARING = ("encoder", "projector")


class PerModuleSpace(SearchSpace):
    """A method for each module. Methods share the coordinates of like-named parameters, so each learns for the rest."""

    takes_limits = True
    takes_directions = True

    def __init__(self, options: SpaceOptions, parents: Sequence[str], calibrated: Collection[str] = ()) -> None:
        self._parents = list(parents)
        self._calibrated = calibrated
        self._modules = options.modules or ["encoder", "decoder"]
        strategies = list(
            all_strategies() if options.methods == ALL_METHODS else map(find_strategy, options.methods or USUAL_METHODS)
        )
        if options.methods in (None, ALL_METHODS):
            strategies = [
                s for s in strategies if self._fits(s) and (calibrated or options.estimates or not s.calibrated)
            ]
        if options.methods is None and (options.emphases or set(options.kept) & set(calibrated)):
            # Dev cannot tell what a method does to a kept parent, and only these heed its audio.
            strategies = [s for s in strategies if s.calibrated] or strategies
        self._strategies = {strategy.name: strategy for strategy in strategies}
        for name, strategy in self._strategies.items():
            if not self._fits(strategy):
                count = strategy.model_count or f"at least {strategy.fewest_models}"
                raise InputError(
                    f"{name} merges {count} model{'s' * (count != 1)}, and the study has {len(parents)}. "
                    "Remove it from `methods`."
                )
        self._limits = Limits(options, len(parents))
        self._methods = {module: self._limits.methods(module, list(self._strategies)) for module in self._modules}
        self._strategies = {n: s for n, s in self._strategies.items() if any(n in m for m in self._methods.values())}
        self.calibrates = bool(calibrated or options.methods) and any(
            strategy.calibrated for strategy in self._strategies.values()
        )
        # The decoder goes first: its candidates share an encoder, and are the cheaper.
        stages = {module: "encoder" if module.startswith(_HEARING) else "decoder" for module in self._modules}
        in_turn = sorted(stages.items(), key=lambda item: item[1])
        self.dimensions: Sequence[Dimension] = list(dict.fromkeys(d for m in in_turn for d in self._dimensions_of(*m)))
        self._limits.check_keys()
        self.starts: Sequence[Start] = list(self._starts())

    def recipe(self, point: Point) -> Recipe:
        modules = {module: self._module(module, point) for module in self._modules}
        return Recipe.parse({"base_model": BASE, "modules": modules})

    def probes(self, point: Point) -> list[Start]:
        """Leave out each parent, and scale the whole merge down and up."""
        optional = [parent for parent in self._parents if len(self._parents) > 1 and self._may_go(parent)]
        changes = {f"without {parent}": self._silenced([parent]) for parent in optional}
        scales = [name for module in self._modules if (name := coordinate(module, "lambda")) in point]
        for label, step in {"weaker": -_PROBE_STEP, "stronger": _PROBE_STEP}.items():
            changes[label] = {name: min(1.0, max(0.0, float(point[name]) + step)) for name in scales}
        probes = (Start(label, {**point, **change}) for label, change in changes.items())
        return [probe for probe in probes if self.recipe(probe.point) != self.recipe(point)]

    def near(self, label: str, recipe: Recipe) -> list[Start]:
        """The nearest point, and if the recipe lacks some models, the same with those at the others' mean."""
        blocks, point = recipe.blocks(), dict(self.starts[0].point)
        for module in self._modules:
            finer = [key for key in blocks if str(key).startswith(f"{module}.")]
            block = next((blocks[k] for k in (module, module.partition(".")[0], None, *finer) if k in blocks), None)
            if not (block and block.strategy.name in self._methods[module]):
                continue
            found: dict[str, float | str] = {coordinate(module, "method"): block.strategy.name}
            for parameter in (p for p in block.strategy.parameters if p.search):
                for owner, rule in self._rules(block, parameter).items():
                    found |= self._coordinates(module, parameter, owner, rule)
            left_out = self._silenced([p for p in self._parents if p not in block.sources and self._may_go(p)])
            found |= {name: 0.0 for name in left_out if name.startswith(f"{module}/")}
            point |= {name: value for name, value in found.items() if name in point}
        new = [parent for parent in self._parents if all(parent not in block.sources for block in blocks.values())]
        joined, continuous = dict(point), [d for d in self.dimensions if isinstance(d, Continuous)]
        for dimension in (d for d in continuous if d.model in new):
            prefix = dimension.name.removesuffix(str(dimension.model))
            peers = [point[prefix + p] for p in self._parents if p not in new and prefix + p in point]
            joined[dimension.name] = fmean([float(peer) for peer in peers if peer] or [0.5])
        return [Start(label, point), *([Start(f"{label} with {', '.join(new)}", joined)] if joined != point else [])]

    def _rules(self, block: Block, parameter: Parameter) -> dict[str | None, Rule]:
        """By model. Weights of which only the ratios count are scaled into the search range, and not cut off by it."""
        if not parameter.per_model:
            return {None: general(block.shared_rules[parameter.name])}
        rules = [general(own[parameter.name]) for own in block.model_rules]
        are_ratios = parameter.name == "weight" and any(r.knots[0] for r in block.shared_rules.get("normalize", ()))
        most = parameter.search.at(1, len(self._parents)) if are_ratios and parameter.search else math.inf
        if (largest := max(fmean(rule.knots) for rule in rules)) > most:
            rules = [replace(rule, knots=tuple(knot * most / largest for knot in rule.knots)) for rule in rules]
        return dict(zip(block.models, rules, strict=True))

    def _coordinates(self, module: str, parameter: Parameter, owner: str | None, rule: Rule) -> dict[str, float]:
        at = self._limits.range(module, parameter, owner).find(fmean(rule.knots), len(self._parents))
        return {coordinate(module, parameter.name, owner): at}

    def _may_go(self, parent: str) -> bool:
        """Unless the study holds its weight away from zero."""
        return parent not in self._limits.kept and not any(
            p.search.low != self._limits.range(module, p, parent).low > 0
            for module, methods in self._methods.items()
            for method in methods
            for p in self._strategies[method].parameters
            if p.search and p.name in SHARES and not self._limits.is_solved(p)
        )

    def _fits(self, strategy: MergeStrategy) -> bool:
        counts = {None, len(self._parents), len(self._parents) + (strategy.base_role == "first")}
        return strategy.model_count in counts and len(self._parents) >= strategy.fewest_models

    def _dimensions_of(self, module: str, stage: str) -> Iterator[Dimension]:
        yield Categorical(coordinate(module, "method"), self._methods[module], stage)
        for parameter in (p for name in self._methods[module] for p in self._strategies[name].parameters if p.search):
            name = parameter.name
            owners: Sequence[str | None] = self._parents if parameter.per_model else [None]
            for owner in [*owners, BASE] if name == "emphasis" and BASE in self._calibrated else owners:
                # A model's worth tends to hold across modules, and a good density across models.
                group = f"{name} of {owner}" if name in SHARES else coordinate(module, name)
                if (bounds := self._limits.range(module, parameter, owner)).low < bounds.high:
                    yield Continuous(coordinate(module, name, owner), group, stage, name, owner)

    def _starts(self) -> Iterator[Start]:
        simple = [method for method in _SIMPLE_MERGES if method in self._strategies]
        unusual = [method for method in self._strategies if method not in USUAL_METHODS]
        seen = []
        for method in [*simple, *unusual] if simple else self._strategies:
            if (point := self._centre(method)) not in seen:
                seen.append(point)
                used = dict.fromkeys(str(point[coordinate(module, "method")]) for module in self._modules)
                yield Start(" and ".join(_SIMPLE_MERGES.get(name, name) for name in used), point)
        if all("linear" in methods for methods in self._methods.values()) and len(self._parents) > 1:
            for parent in self._parents:
                others = [other for other in self._parents if other != parent]
                if all(map(self._may_go, others)):
                    yield Start(f"{parent} alone", {**self._centre("linear"), **self._silenced(others)})

    def _centre(self, method: str) -> Point:
        """A module that may not have the method gets its own first."""
        return {
            d.name: 0.5 if isinstance(d, Continuous) else method if method in d.choices else d.choices[0]
            for d in self.dimensions
        }

    def _silenced(self, parents: Sequence[str]) -> Point:
        names = {coordinate(m, name, parent) for m in self._modules for name in SHARES for parent in parents}
        return {dimension.name: 0.0 for dimension in self.dimensions if dimension.name in names}

    def _value(self, module: str, parameter: Parameter, owner: str | None, point: Point) -> Any:
        """None leaves it at its default."""
        name, bounds = coordinate(module, parameter.name, owner), self._limits.range(module, parameter, owner)
        if name in point:
            return rounded(bounds.at(float(point[name]), len(self._parents)))
        return bounds.low if bounds.low == bounds.high else None

    def _module(self, module: str, point: Point) -> dict[str, Any]:
        strategy = self._strategies[str(point[coordinate(module, "method")])]

        def values(owner: str | None) -> dict[str, Any]:
            own = [p for p in strategy.parameters if p.per_model == (owner is not None)]
            return {p.name: p.in_search for p in own if p.in_search is not None} | {
                p.name: value
                for p in own
                if p.search and (owner != BASE or p.name == "emphasis")
                if (value := self._value(module, p, owner, point)) is not None
            }

        own = {parent: values(parent) for parent in self._parents}
        included = {name: given for name, given in own.items() if all(given.get(key) != 0 for key in SHARES)}
        lists_all = strategy.model_count or (strategy.calibrated and self._limits.solved_once)
        if not lists_all and len(included) >= strategy.fewest_models:
            own = included
        if not included:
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


def rounded(value: float) -> float:
    """To four decimals, or for a small value to two digits."""
    return round(value, 4) if abs(value) >= 1e-3 else float(f"{value:.2g}")
