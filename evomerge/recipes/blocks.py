"""One method applied to one list of models, with the recipe's levels of parameters put in order of precedence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from evomerge.calibration.settings import Calibration
from evomerge.config.documents import FieldError, Keys
from evomerge.errors import InputError, suggest
from evomerge.recipes.rules import Rule, general, parse_rules, value_for
from evomerge.strategies.parameters import Parameter, Value
from evomerge.strategies.strategy import MergeStrategy, Settings

Rules = Mapping[str, Sequence[Rule]]
BlockKey = str | None | tuple[str | None, int]
"""A module, or a module and the number of one of its slices."""

# mergekit and wmerge ignore a parameter that the method lacks, and published recipes often carry these.
_CUSTOMARY = ("weight", "density", "normalize", "rescale", "lambda", "int8_mask")
_LENIENT_METHODS = (
    *("linear", "slerp", "nuslerp", "multislerp", "karcher", "model_stock", "task_arithmetic", "ties", "dare_linear"),
    *("dare_ties", "breadcrumbs", "breadcrumbs_ties", "della", "della_linear", "sce", "nearswap", "arcee_fusion"),
    *("ram", "ramplus_tl", "passthrough"),
)


@dataclass(frozen=True)
class Level:
    """A `parameters` mapping, and the keys of the entry that holds it."""

    keys: Keys
    parameters: Mapping[str, Any]
    calibration: Calibration | None = None
    layers: range | None = None
    """Of a source of a slice."""

    def check_names(self, strategies: Sequence[MergeStrategy], of_model: bool = False) -> None:
        known = {parameter.name: parameter for strategy in strategies for parameter in strategy.parameters}
        for name in self.parameters:
            keys = (*self.keys, "parameters", name)
            if name not in known:
                if name in _CUSTOMARY and any(strategy.name in _LENIENT_METHODS for strategy in strategies):
                    continue
                methods = " or ".join(dict.fromkeys(strategy.name for strategy in strategies))
                raise FieldError(f"not a parameter of {methods}. {suggest(name, known)}", *keys)
            if of_model and not known[name].per_model:
                raise FieldError("all models share this parameter. Move it to the `parameters` beside `models`.", *keys)


@dataclass(frozen=True)
class Block:
    """One method applied to one list of models, in the whole model, a module or a slice."""

    strategy: MergeStrategy
    base: str | None
    """Set only for methods that work on task vectors."""

    models: tuple[str, ...]
    model_rules: tuple[Rules, ...]
    shared_rules: Rules
    calibrations: tuple[Calibration | None, ...]
    module: str | None
    """None for the whole model."""

    layers: Mapping[str, range]
    """If the block is a slice, the layers of each source, in the recipe's order."""

    keys: Keys
    ignored: frozenset[str]
    """Parameters that are given, but that the method does not have."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.base, *self.models) if self.base else self.models

    @property
    def contributors(self) -> tuple[str, ...]:
        """Its models, but for those whose weight is zero throughout."""
        weights = (general(rules["weight"]).knots if "weight" in rules else (1,) for rules in self.model_rules)
        return tuple(model for model, knots in zip(self.models, weights, strict=True) if any(knots))

    def settings(self, tensor: str, position: float, seed: int, own_names: Sequence[str] = ()) -> Settings:
        """As in mergekit, a model's filters see the name that the tensor has in that model, if that is another."""

        def resolve(rules: Rules, called: str = tensor) -> dict[str, Value]:
            values = {}
            for name, candidates in rules.items():
                if (value := value_for(candidates, called, position)) is None:
                    raise InputError(f"no filter of `{name}` matches it. Add a last entry without a filter.")
                values[name] = value
            return values

        seed = seed if self.strategy.random else 0
        try:
            models = list(map(resolve, self.model_rules, own_names or repeat(tensor)))
            settings = Settings(resolve(self.shared_rules), models, seed, anchored=self.base in self.models)
            self.strategy.check(settings)
        except InputError as error:
            raise InputError(f"{self.strategy.name} of {tensor}: {error}") from None
        return settings


def make_block(
    strategy: MergeStrategy,
    module: str | None,
    base: str | None,
    entries: Sequence[tuple[str, Level]],
    inner: Sequence[Level],
    top: Level,
    format: int,
) -> Block:
    """`inner` are the levels between the models' entries and the top: a slice's, if it is one, and then a module's."""
    keys = inner[0].keys
    shared = [*inner, top]
    for level in inner:
        level.check_names([strategy])
    models = _checked_entries(strategy, entries)
    layers = {reference: level.layers for reference, level in entries if level.layers}
    listing = "sources" if layers else "models"
    has_origin = strategy.base_role == "origin" or (strategy.base_role == "optional" and base is not None)
    if has_origin:
        if base is None:
            raise FieldError(f"{strategy.name} needs `base_model`, the model that the others were tuned from.", *keys)
        anchor = models.pop(base, None)
        if anchor and anchor.calibration and models:
            models[base] = anchor
    elif strategy.base_role == "first" and base is not None:
        models = {base: Level(keys, {}), **models}
    if strategy.model_count not in (None, len(models)) or len(models) < strategy.fewest_models:
        count = f"exactly {strategy.model_count}" if strategy.model_count else f"at least {strategy.fewest_models}"
        base_too = " beside `base_model`" if has_origin else ", `base_model` included" * (strategy.base_role == "first")
        noun = "model" if strategy.model_count == 1 else "models"
        raise FieldError(f"{strategy.name} merges {count} {noun}{base_too}, not {len(models)}.", *keys, listing)

    if layers and base and base not in layers and (has_origin or base in models):
        if len(set(layers.values())) > 1:
            raise FieldError(f"the sources' layers differ, so list the base, {base}, with its own.", *keys, listing)
        layers[base] = next(iter(layers.values()))

    given = {name for level in (*(level for _, level in entries), *shared) for name in level.parameters}
    # Leaving it out, and not just off, keeps the identities under which such a recipe's scores are stored.
    parameters = [p for p in strategy.parameters if format >= p.since or p.name in given]
    per_model = [parameter for parameter in parameters if parameter.per_model]
    return Block(
        strategy,
        base if has_origin else None,
        tuple(models),
        tuple({p.name: _rules(p, [level, *shared]) for p in per_model} for level in models.values()),
        {p.name: _rules(p, shared) for p in parameters if not p.per_model},
        tuple(level.calibration for level in models.values()),
        module,
        layers,
        keys,
        frozenset(given - {parameter.name for parameter in strategy.parameters}),
    )


def _checked_entries(strategy: MergeStrategy, entries: Sequence[tuple[str, Level]]) -> dict[str, Level]:
    models: dict[str, Level] = {}
    for reference, level in entries:
        level.check_names([strategy], of_model=True)
        if level.calibration and not strategy.calibrated:
            raise FieldError(
                f"{strategy.name} uses no calibration. Remove it, or use regmean.", *level.keys, "calibration"
            )
        if models.setdefault(reference, level) is not level:
            raise FieldError(f"{reference} is listed twice. Remove one entry.", *level.keys)
    return models


def _rules(parameter: Parameter, levels: Sequence[Level]) -> list[Rule]:
    name = parameter.name
    rules = []
    for level in levels:
        if name in level.parameters:
            rules += parse_rules(level.parameters[name], parameter, (*level.keys, "parameters", name))
    if parameter.default is not None:
        rules.append(Rule("", (parameter.default,)))
    if not rules:
        raise FieldError(f"`{name}` is missing. Add it under `parameters`.", *levels[0].keys)
    return rules
