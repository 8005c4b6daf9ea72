"""The plug-in point at which a point becomes a recipe."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol

from pydantic import BeforeValidator, Field, field_validator

from evomerge.checkpoints.layout import MODULE_NAMES
from evomerge.documents import ANY_CASE, Section
from evomerge.merging.recipe import Recipe, check_module_name
from evomerge.merging.recipe_schema import method_meanings
from evomerge.plugins import SEARCH_SPACES, plugin_names
from evomerge.schemas import Described, listing
from evomerge.strategies.registry import find_strategy

BASE, REFERENCE = "base", "reference"
"""What recipes call these two models inside a search. Parents, and statistics, go by the names of models."""

ALL_METHODS = ["all"]

WHOLE_MODEL = "default"
"""As in a recipe, the module that holds whatever no other does."""

Point = Mapping[str, float | str]

_Names = Annotated[
    list[Annotated[str, ANY_CASE]],
    BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v),
    Field(min_length=1),
]


class SpaceOptions(Section):
    kind: Annotated[str, Described(lambda: {"enum": plugin_names(SEARCH_SPACES)})] = "layer_curves"
    """`per_module` searches each module's method and parameters. `layer_curves` also varies them through the layers."""

    modules: Annotated[_Names, Described(lambda: listing([*MODULE_NAMES, WHOLE_MODEL]))] | None = None
    """Each gets its own method and parameters. The rest comes from the reference model."""

    methods: (
        Annotated[_Names, Described(lambda: listing({**method_meanings(), "all": "every method that fits"}))] | None
    ) = None
    """Those to choose from. Each further method leaves fewer trials for the rest."""

    @field_validator("modules")
    @classmethod
    def _check_modules(cls, names: list[str]) -> list[str]:
        for index, name in enumerate(names):
            if name != WHOLE_MODEL:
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


@dataclass(frozen=True)
class Categorical:
    name: str
    choices: tuple[str, ...]
    stage: str = ""


Dimension = Continuous | Categorical


@dataclass(frozen=True)
class Start:
    label: str
    point: Point
    is_probe: bool = False


class SearchSpace(Protocol):
    dimensions: Sequence[Dimension]
    starts: Sequence[Start]
    """The first trials, the most dependable first."""

    calibrates: bool
    """Whether any of its recipes uses calibration statistics."""

    def __init__(self, options: SpaceOptions, parents: Sequence[str], calibrated: Collection[str]) -> None:
        """`calibrated` are the models that can have statistics. Raise InputError if the options do not suit."""

    def probes(self, point: Point) -> Sequence[Start]:
        """Changes that are too large for the sampler's steps. Those that gain are then tried together."""

    def recipe(self, point: Point) -> Recipe: ...
