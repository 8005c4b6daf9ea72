"""The study file."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from evomerge.documents import Mistake, Section
from evomerge.evaluation.calibration import CalibrationEntry
from evomerge.evaluation.evaluator import EvaluatorOptions
from evomerge.merging.recipe import DtypeName
from evomerge.searching.domains import Domain
from evomerge.searching.space import BASE, REFERENCE, SpaceOptions
from evomerge.tensors.device import DeviceName

_RESERVED = (BASE, REFERENCE, "soup", "ties", "regmean", "winner")
_LOWER = BeforeValidator(lambda name: str(name).lower())
_Paths = Annotated[list[str], BeforeValidator(lambda paths: [paths] if isinstance(paths, str) else paths)]


class Plugins(Section):
    """The part of a study that is needed to check the rest, which may name their methods."""

    plugins: _Paths = Field(default_factory=list)


class Parent(Section):
    never_blank: ClassVar[tuple[str, ...]] = ("calibration",)

    path: str
    calibration: CalibrationEntry | None = None


def _with_path(written: object) -> object:
    return written if isinstance(written, dict) else {"path": written}


def _by_name(written: object) -> object:
    """Baselines are listed as names, or as `NAME: MODEL`."""
    if isinstance(written, str):
        written = [name.strip() for name in written.split(",") if name.strip()]
    if not isinstance(written, list):
        return written
    models: dict[object, object] = {}
    for item in written:
        for name, model in (item if isinstance(item, dict) else {str(item): None}).items():
            if models.setdefault(name, model) != model:
                raise Mistake(f"two models have the name '{name}'. Rename one.")
    return models


class SearchOptions(Section):
    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("device", "baselines"), "Move it to the top level of the study."
    )

    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    workers: PositiveInt | None = None
    sample: PositiveInt = 32
    screening: Annotated[Literal["auto", "exact"], _LOWER] = "auto"
    refit: bool = True
    sampler: Annotated[Literal["cmaes", "random"], _LOWER] = "cmaes"


class Study(Section):
    format: Literal[1] = 1
    base_model: str
    reference: str | None = None
    out_dtype: DtypeName | None = None
    device: DeviceName = "auto"
    models: Annotated[dict[str, Annotated[Parent, BeforeValidator(_with_path)]], Field(min_length=1)]
    baselines: Annotated[dict[str, str | None], BeforeValidator(_by_name)] | None = None
    """Those with no model are the study's own, or else paths."""

    plugins: _Paths = Field(default_factory=list)
    domains: Annotated[dict[str, Domain], Field(min_length=1)]
    evaluator: EvaluatorOptions = EvaluatorOptions()
    space: SpaceOptions = SpaceOptions()
    search: SearchOptions = SearchOptions()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.models:
            if name in _RESERVED:
                raise Mistake(f"the results use the name '{name}' themselves. Choose another.", "models", name)
        for name, model in (self.baselines or {}).items():
            if name in (REFERENCE, "winner") or (model and name in (*_RESERVED, *self.models)):
                raise Mistake(f"the name '{name}' is taken. Choose another.", "baselines")
        if not any(domain.dev and domain.weight for domain in self.domains.values()):
            raise Mistake("there is nothing to optimise. Give one domain a `dev` set and a weight above 0.", "domains")
        return self
