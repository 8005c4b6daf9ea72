"""`summary.json`. Rates are fractions."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Split = Literal["dev", "test"]
SPLITS: tuple[Split, ...] = ("dev", "test")


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class SplitRates(_Frozen):
    mean: float | None
    """Weighted as in the study. None if none of these domains has any weight."""

    domains: dict[str, float]


class Gap(_Frozen):
    """The winner's mean less another model's, paired by utterance. Negative if the winner is better."""

    mean: float
    standard_error: float


class Change(_Frozen):
    """The winner's rate less another model's. Negative if the winner is better."""

    mean: float
    interval: list[float] | None
    """At 95%. None if a set has only one utterance."""

    @property
    def sign(self) -> int:
        """Zero if it is within noise."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


class Contrast(_Frozen):
    mean: Change | None
    domains: dict[str, Change]


class SetSize(_Frozen):
    utterances: int
    length: int
    """Of the references, in the unit of the domain's metric."""

    resampled: Literal["speakers", "utterances"]
    units: int
    """How many of those there are."""


class Kinds(_Frozen):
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


class ModelResult(_Frozen):
    trial: int | None = None
    refitted: bool = False
    seconds: float | None = None
    """When, in the run, a finalist had been scored."""

    dev: SplitResult | None = None
    test: SplitResult | None = None
    drop: float | None = None
    """Test less dev, as the mean over the domains that have both."""


class FailedTrial(_Frozen):
    trial: int
    reason: str


class Summary(_Frozen):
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
    """The shortcut by which trials were last raced, or `exact`."""

    sizes: dict[Split, dict[str, SetSize]] = {}
    """Of the sets on which the winner has been scored."""

    out_of_domain: list[str] = []
    """The domains that have only a test set."""

    notes: list[str] = []
