"""The study file."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from evomerge.documents import Mistake, Section
from evomerge.evaluation.counts import Metric
from evomerge.evaluation.evaluator import EvaluatorOptions
from evomerge.merging.recipe import DtypeName
from evomerge.searching.space import BASE, REFERENCE, SpaceOptions

_RESERVED = (BASE, REFERENCE, "soup", "ties", "winner")


class Domain(Section):
    never_blank: ClassVar[tuple[str, ...]] = ("dev", "test", "max_regression")

    dev: str | None = None
    test: str | None = None
    language: str | None = None
    weight: NonNegativeFloat = 1.0
    metric: Annotated[Metric, BeforeValidator(lambda name: str(name).lower())] = "wer"
    max_regression: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.dev or self.test):
            raise Mistake("this domain has no data. Add a `dev` set.")
        if self.max_regression is not None and self.max_regression >= 1:
            raise Mistake("rates are fractions here. Write 0.01 for one point.", "max_regression")
        if self.max_regression is not None and not self.dev:
            raise Mistake("a guard is held on the dev set. Add one.", "max_regression")
        return self


class SearchOptions(Section):
    trials: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    workers: PositiveInt | None = None
    sample: PositiveInt = 64


class Study(Section):
    format: Literal[1] = 1
    base_model: str
    reference: str | None = None
    out_dtype: DtypeName | None = None
    models: Annotated[dict[str, str], Field(min_length=1)]
    domains: Annotated[dict[str, Domain], Field(min_length=1)]
    evaluator: EvaluatorOptions = EvaluatorOptions()
    space: SpaceOptions = SpaceOptions()
    search: SearchOptions = SearchOptions()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.models:
            if name in _RESERVED:
                raise Mistake(f"the results use the name '{name}' themselves. Choose another.", "models", name)
        if not any(domain.dev and domain.weight for domain in self.domains.values()):
            raise Mistake("there is nothing to optimise. Give one domain a `dev` set and a weight above 0.", "domains")
        return self
