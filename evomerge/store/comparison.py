"""`comparison.json`. Rates are fractions."""

from typing import Literal

from pydantic import Field

from evomerge.store.summary import Change, Frozen, SetSize, Split

Column = Literal["in-domain", "out-of-domain", "retained"]


class Estimate(Frozen):
    """A model's mean error rate over a column's domains, with its 95% interval."""

    mean: float
    interval: list[float] | None
    behind: Change
    """This rate less the column's lowest, paired by utterance."""


class Entrant(Frozen):
    """A row of a comparison: a baseline, or a method at its defaults or tuned."""

    name: str
    kind: Literal["baseline", "default", "tuned"]
    settings: dict[str, list[float]]
    """The searchable parameters. One value is for all models."""

    recipe: str | None
    """A file within the folder."""

    dev: float
    """The study's mean, on which a method is tuned."""

    broken_guards: list[str]
    """On dev."""

    domains: dict[str, float]
    columns: dict[Column, Estimate]
    utterances: dict[Split, str]
    """The files that have each utterance's hypothesis and error counts."""


class Comparison(Frozen):
    """The results of a comparison, in which each method was tuned with so many `trials`."""

    format: Literal[1] = 1
    trials: int
    metrics: dict[str, str]
    splits: dict[str, Split]
    """On which each domain's rate is measured: dev only if it has no test set."""

    model_labelled: dict[str, list[str]] = Field(default_factory=dict)
    """As in a search's summary."""

    sizes: dict[str, SetSize]
    columns: dict[Column, list[str]]
    entrants: list[Entrant]
    failures: dict[str, str]
    """The methods that could not be scored, with the reasons."""

    notes: list[str]
