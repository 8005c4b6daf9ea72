"""The plug-in point at which a point becomes a recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol

from pydantic import BeforeValidator, Field, field_validator

from evomerge.documents import Section
from evomerge.merging.recipe import Recipe, check_module_name
from evomerge.strategies.registry import find_strategy

BASE, REFERENCE = "base", "reference"
"""What recipes call these two models inside a search. Parents go by their names in the study."""

Point = Mapping[str, float | str]

_Names = Annotated[
    list[str], BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v), Field(min_length=1)
]


class SpaceOptions(Section):
    kind: str = "per_module"
    modules: _Names | None = None
    methods: _Names | None = None

    @field_validator("modules")
    @classmethod
    def _check_modules(cls, names: list[str]) -> list[str]:
        for index, name in enumerate(names):
            check_module_name(name, index)
        return list(dict.fromkeys(names))

    @field_validator("methods")
    @classmethod
    def _check_methods(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(find_strategy(name, (index,)).name for index, name in enumerate(names)))


@dataclass(frozen=True)
class Continuous:
    """A coordinate in [0, 1]."""

    name: str
    group: str | None = None
    """Coordinates of one group start out moving together. The sampler parts them as the trials give it cause."""


@dataclass(frozen=True)
class Categorical:
    name: str
    choices: tuple[str, ...]


Dimension = Continuous | Categorical


@dataclass(frozen=True)
class Start:
    label: str
    point: Point


class SearchSpace(Protocol):
    dimensions: Sequence[Dimension]
    starts: Sequence[Start]
    """The first trials, the most dependable first."""

    def __init__(self, options: SpaceOptions, parents: Sequence[str]) -> None:
        """Raise InputError if the options do not suit the parents."""

    def recipe(self, point: Point) -> Recipe: ...
