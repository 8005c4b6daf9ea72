"""`summary.json`. Rates are fractions."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Split = Literal["dev", "test"]
SPLITS: tuple[Split, ...] = ("dev", "test")
Unit = Literal["speakers", "utterances"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class SplitRates(Frozen):
    mean: float | None
    """Weighted as in the study. None if none of these domains has any weight."""

    domains: dict[str, float]
    groups: dict[str, float] = {}

    @property
    def parts(self) -> dict[str, float]:
        return self.domains | self.groups


class Gap(Frozen):
    """The winner's mean less another model's, paired by utterance. Negative if the winner is better."""

    mean: float
    standard_error: float


class Change(Frozen):
    """The winner's rate less another model's. Negative if the winner is better."""

    mean: float
    interval: list[float] | None
    """At 95%. None if a set has too few utterances to show a spread."""

    @property
    def sign(self) -> int:
        """Zero if it is within noise."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


class Contrast(Frozen):
    mean: Change | None
    domains: dict[str, Change]
    groups: dict[str, Change] = {}


class SetSize(Frozen):
    utterances: int
    length: int
    """Of the references, in the unit of the domain's metric."""

    resampled: Unit
    units: int
    """How many of those there are."""


class Kinds(Frozen):
    """The parts of an error rate, which sum to it."""

    substitutions: float
    deletions: float
    insertions: float


class SplitResult(SplitRates):
    kinds: dict[str, Kinds] = {}
    mean_kinds: Kinds | None = None
    winner_gap: Gap | None = None
    contrast: Contrast | None = None
    """A baseline's, on test."""

    broken_guards: list[str]
    utterances: str
    """The file, within the run folder, that has each utterance's hypothesis and error counts."""


class ModelResult(Frozen):
    trial: int | None = None
    refitted: bool = False
    seconds: float | None = None
    """When, in the run, a finalist had been scored."""

    dev: SplitResult | None = None
    test: SplitResult | None = None
    drop: float | None = None
    """Test less dev, as the mean over the domains that have both."""


class FailedTrial(Frozen):
    trial: int
    reason: str


class Example(Frozen):
    """An utterance on which the winner and the base differ. The texts are normalised."""

    split: Split
    domain: str
    id: str
    reference: str
    base: str
    winner: str
    change: int
    """The winner's errors less the base's."""


class Summary(Frozen):
    format: Literal[1] = 1
    complete: bool
    """False if the search was interrupted, and some models therefore lack scores."""

    trials: int
    seconds: float
    """Until the winner was fixed."""

    metrics: dict[str, str]
    parents: list[str]
    best: ModelResult
    """Its `trial` is None if the base won."""

    baselines: dict[str, ModelResult]
    best_parents: dict[Split, SplitRates]
    """In each domain, the parent or base that is best on dev: what keeping all the checkpoints would give."""

    finalists: list[ModelResult]
    """The trials that were scored on all of dev: the winner, then the others, best first."""

    failures: list[FailedTrial]
    screening: str | None = None
    """The proxy by which trials were last raced, or `exact`."""

    sizes: dict[Split, dict[str, SetSize]] = {}
    """Of the sets on which the winner has been scored."""

    out_of_domain: list[str] = []
    """The domains that have only a test set."""

    groups: dict[str, list[str]] = {}
    objectives: list[str] = []
    """The study's, or else the domains that have a dev set."""

    pareto: list[int] = []
    """The places in `finalists` of those that hold the guards, and that no other dominates over the objectives."""

    examples: list[Example] = []
    """The utterances that are most improved, and the most harmed."""

    notes: list[str] = []

    @property
    def front(self) -> list[ModelResult]:
        return [self.finalists[place] for place in self.pareto]
