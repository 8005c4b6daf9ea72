"""The plug-in point at which a point becomes a recipe."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Protocol, Self, runtime_checkable

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from evomerge.checkpoints.layout import WHOLE_MODEL, check_module_name, module_names
from evomerge.config.documents import ANY_CASE, FieldError, Section
from evomerge.config.plugins import SEARCH_SPACES, Plugin, plugin_names
from evomerge.config.schemas import Described, listing
from evomerge.recipes.recipe import Recipe
from evomerge.recipes.schema import method_meanings
from evomerge.strategies.registry import find_strategy

BASE, REFERENCE = "base", "reference"
"""What recipes call these two models inside a search. Parents, and statistics, go by the names of models."""

ALL_METHODS = ["all"]

SOLVED = ("emphasis", "ridge")
"""The searchable parameters of regmean that its directions depend on."""

Point = Mapping[str, float | str]

_Names = Annotated[
    list[Annotated[str, ANY_CASE]],
    BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v),
    Field(min_length=1),
]


def _number_or_name(written: object) -> object:
    if isinstance(written, dict | list):
        raise FieldError(
            "write one value to a key, as `encoder/density: 0.2`. A range goes under `bounds`, as [LOW, HIGH]."
        )
    if isinstance(written, bool) or not isinstance(written, int | float | str):
        raise FieldError(f"expected a number or a method's name, not {written!r}.")
    if isinstance(written, float) and not math.isfinite(written):
        raise FieldError(f"expected a finite number, not {written}.")
    return written


_Setting = Annotated[float | str, Field(union_mode="left_to_right"), BeforeValidator(_number_or_name)]


class SpaceOptions(Section):
    """The `space` section: which modules, methods and values a search may try."""

    kind: Annotated[str, Described(lambda: {"enum": plugin_names(SEARCH_SPACES)})] = "layer_curves"
    """`per_module` searches each module's method and parameters. `layer_curves` also varies them through the layers."""

    modules: Annotated[_Names, Described(lambda: listing([*module_names(), WHOLE_MODEL]))] | None = None
    """Each gets its own method and parameters. The rest comes from the reference model. By default all is merged."""

    methods: (
        Annotated[_Names, Described(lambda: listing({**method_meanings(), "all": "every method that fits"}))] | None
    ) = None
    """Those to choose from. Each further method leaves fewer trials for the rest."""

    fix: dict[str, _Setting] | None = None
    """Values that the search keeps, as `encoder/method: ties`, `density: 0.2` or `decoder/weight/MODEL: 1`."""

    bounds: dict[str, Annotated[list[_Setting], Field(min_length=1)]] | None = None
    """With the same keys: [LOW, HIGH], or for `method` those to choose from."""

    _kept: tuple[str, ...] = PrivateAttr(())
    _emphases: Mapping[str, int] = PrivateAttr({})
    _estimates: bool = PrivateAttr(True)
    _guarded: bool = PrivateAttr(False)
    _solved_once: bool = PrivateAttr(False)

    @property
    def kept(self) -> tuple[str, ...]:
        """The parents whose share the space must not lower: the study's `keep`, or its default."""
        return self._kept

    @property
    def emphases(self) -> Mapping[str, int]:
        """For each parent that is an earlier run, the `emphasis` that regmean must give it. Nothing may scale it."""
        return self._emphases

    @property
    def estimates(self) -> bool:
        """Whether regmean can do without audio. It cannot in a run whose recipes have format 1."""
        return self._estimates

    @property
    def guarded(self) -> bool:
        """Whether the space should reach all the way to the base, which holds every guard."""
        return self._guarded

    @property
    def solved_once(self) -> bool:
        """Whether every regmean must list all the models, with the default `emphasis`, `ridge` and `prior`."""
        return self._solved_once

    @property
    def limits_the_solution(self) -> bool:
        """Whether `fix` or `bounds` name a setting that directions hold at its default."""
        keys = [*(self.fix or ()), *(self.bounds or ())]
        return any(part.strip() in SOLVED for key in keys for part in key.lower().split("/"))

    def keeping(
        self,
        parents: Sequence[str],
        estimates: bool = True,
        guarded: bool = False,
        solved_once: bool = False,
        emphases: Mapping[str, int] | None = None,
    ) -> Self:
        options = self.model_copy()
        options._kept = tuple(parents)
        options._emphases = emphases or {}
        options._estimates = estimates
        options._guarded = guarded
        options._solved_once = solved_once
        return options

    @field_validator("modules")
    @classmethod
    def _check_modules(cls, names: list[str]) -> list[str]:
        for index, name in enumerate(names):
            check_module_name(name, index)
        return list(dict.fromkeys(names))

    @field_validator("methods")
    @classmethod
    def _check_methods(cls, names: list[str]) -> list[str]:
        if [name.lower() for name in names] == ALL_METHODS:
            return ALL_METHODS
        return list(dict.fromkeys(find_strategy(name, (index,)).name for index, name in enumerate(names)))


@dataclass(frozen=True)
class Continuous:
    """A coordinate in [0, 1]."""

    name: str
    group: str | None = None
    """Coordinates of one group start out moving together. The sampler parts them as the trials give it cause."""

    stage: str = ""
    """A generation moves the dimensions of one stage only, so that its candidates have the rest in common."""

    parameter: str | None = None
    model: str | None = None
    """What it sets in a recipe, and for which model."""


@dataclass(frozen=True)
class Categorical:
    """A dimension that is a choice among names, such as a module's method."""

    name: str
    choices: tuple[str, ...]
    stage: str = ""


Dimension = Continuous | Categorical


@dataclass(frozen=True)
class Start:
    """A point that is scored without the sampler proposing it."""

    label: str
    point: Point
    recipe: Recipe | None = None
    """A user's own, which is scored in place of the point's. The sampler goes on from the point."""


class SearchSpace(Plugin):
    """The merges that a search may try: its dimensions, and the recipe of each point."""

    plugin_group = SEARCH_SPACES

    dimensions: Sequence[Dimension]
    starts: Sequence[Start]
    """The first trials, the most dependable first."""

    calibrates: bool
    """Whether any of its recipes uses calibration statistics."""

    takes_limits: ClassVar[bool] = False
    """Whether it honours the options `fix`, `bounds`, `kept` and `emphases`. If not, a study with them is refused."""

    takes_directions: ClassVar[bool] = False
    """Whether it honours the option `solved_once`. If not, a search keeps each model's Gram matrices."""

    def __init__(self, options: SpaceOptions, parents: Sequence[str], calibrated: Collection[str]) -> None:
        """`calibrated` are the models that can have statistics. Raise InputError if the options do not suit."""

    def probes(self, point: Point) -> Sequence[Start]:
        """Changes that are too large for the sampler's steps. Those that gain are then tried together."""
        return ()

    @abstractmethod
    def recipe(self, point: Point) -> Recipe: ...


@runtime_checkable
class Follows(Protocol):
    """A space in which a search can build on a user's recipe."""

    def near(self, label: str, recipe: Recipe) -> Sequence[Start]:
        """The nearest point, then any others that are worth a trial. The recipe has the study's names for models."""


def movable(dimensions: Sequence[Dimension]) -> list[Dimension]:
    return [d for d in dimensions if isinstance(d, Continuous) or len(d.choices) > 1]
