"""`comparison.json`. Rates are fractions."""

from typing import Literal

from evomerge.store.summary import Change, Frozen, SetSize, Split

Column = Literal["in-domain", "out-of-domain", "retained"]


class Estimate(Frozen):
    mean: float
    interval: list[float] | None
    """At 95%."""

    behind: Change
    """This rate less the column's lowest, paired by utterance."""


class Entrant(Frozen):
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
    format: Literal[1] = 1
    trials: int
    """That each method was tuned with."""

    metrics: dict[str, str]
    splits: dict[str, Split]
    """On which each domain's rate is measured: dev only if it has no test set."""

    sizes: dict[str, SetSize]
    columns: dict[Column, list[str]]
    entrants: list[Entrant]
    failures: dict[str, str]
    """The methods that could not be scored, with the reasons."""

    notes: list[str]
