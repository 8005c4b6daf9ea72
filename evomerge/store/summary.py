"""`summary.json`. Rates are fractions."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationError

from evomerge.errors import InputError
from evomerge.files import read_json
from evomerge.store import overview

Split = Literal["dev", "test"]
SPLITS: tuple[Split, ...] = ("dev", "test")
Unit = Literal["speakers", "utterances"]


class Frozen(BaseModel):
    """A stored record, which cannot be changed."""

    model_config = ConfigDict(frozen=True)


class SplitRates(Frozen):
    """A model's error rates on dev or on test, by domain and by group."""

    mean: float | None
    """Weighted as in the study. None if none of these domains has any weight, or a weighted one was not scored."""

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
    """How the winner differs from a baseline on test, in the mean and in each domain and group."""

    mean: Change | None
    domains: dict[str, Change]
    groups: dict[str, Change] = {}

    @property
    def parts(self) -> dict[str, Change]:
        return self.domains | self.groups


class SetSize(Frozen):
    """The size of a set: its references' `length` in its metric's unit, and how many `units` are `resampled`."""

    utterances: int
    length: int
    resampled: Unit
    units: int


class Kinds(Frozen):
    """The parts of an error rate, which sum to it."""

    substitutions: float
    deletions: float
    insertions: float


class SplitResult(SplitRates):
    """A model's rates on dev or on test, with how they compare. Only a baseline on test has a `contrast`."""

    kinds: dict[str, Kinds] = {}
    mean_kinds: Kinds | None = None
    winner_gap: Gap | None = None
    contrast: Contrast | None = None
    broken_guards: list[str]
    guards_in_doubt: list[str] = []
    """Those of them for which the set is too small to tell the loss from chance."""

    utterances: str
    """The file, within the run folder, that has each utterance's hypothesis and error counts."""


class ModelResult(Frozen):
    """The results of a finalist or a baseline."""

    trial: int | None = None
    refitted: bool = False
    seconds: float | None = None
    """When, in the run, a finalist had been scored."""

    dev: SplitResult | None = None
    test: SplitResult | None = None
    drop: float | None = None
    """Test less dev, as the mean over the domains that have both, with transcripts."""


class FailedTrial(Frozen):
    """A trial that could not be scored."""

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


class TermResult(Frozen):
    """How often a term was `said`, `heard` and rightly heard (`found`): by the winner, and by its rival."""

    split: Split
    domain: str
    term: str
    said: int
    heard: int
    found: int
    rival_heard: int
    rival_found: int


class Check(Frozen):
    """One condition for shipping: a gain in the mean, or the guard of a domain or group."""

    part: str | None
    """None for the mean."""

    limit: float | None = None
    """What the guard allows."""

    split: Split | None
    """None if no set can tell."""

    change: Change | None
    verdict: Literal["passes", "fails", "unknown"]
    times: int | None = None
    """For one that is unknown, about how many times as much speech would tell. None if that is over 100, or unknown."""


class Decision(Frozen):
    """Whether the winner should replace the model that it is judged against."""

    answer: Literal["ship", "do not ship", "too little data"]
    reason: str
    checks: list[Check]


class Summary(Frozen):
    """The results of a search."""

    format: Literal[1] = 1
    complete: bool
    """False if the search was interrupted, and some models therefore lack scores."""

    decision: Decision | None = None
    """None until final scoring has ended."""

    against: str = "base"
    """The baseline with which the decision and the guards compare the winner."""

    description: str | None = None
    """What the winner is, in words."""

    trials: int
    seconds: float
    """Until the winner was fixed."""

    metrics: dict[str, str]
    parents: list[str]
    best: ModelResult
    """Its `trial` is None if the base won, or the earlier winner."""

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

    earlier_run: str | None = None
    """The parent that is a run folder. Its winner takes the base's place as what wins if no trial does."""

    earlier_domains: list[str] = []
    """Those that this winner was chosen on."""

    model_labelled: dict[str, list[str]] = {}
    """The domains whose dev set has only audio, with the models that labelled it.

    Their dev rates, and their share of every dev mean, are disagreement with those labels, and no error rates.
    """

    groups: dict[str, list[str]] = {}
    objectives: list[str] = []
    """The study's, or else the domains that have a dev set."""

    trades_off: bool = False
    """Whether the study names its objectives."""

    pareto: list[int] = []
    """The places in `finalists` of those that hold the guards, and that no other dominates over the objectives."""

    examples: list[Example] = []
    """The utterances that are most improved, and the most harmed."""

    terms: list[TermResult] = []
    """Those of the domains' lists that occur, on test where a domain has one."""

    notes: list[str] = []
    _run: Path | None = PrivateAttr(None)

    @classmethod
    def load(cls, run: str | Path) -> Self:
        """From a run folder, or from its `summary.json`."""
        file = Path(run) / "summary.json" if Path(run).is_dir() else Path(run)
        if file.parent == Path(run) and not file.exists():
            raise InputError(f"{run} has no summary.json. Name the folder of a search that has results.")
        try:
            return cls.model_validate(read_json(file)).of_run(file.parent)
        except ValidationError:
            raise InputError(f"{file} is damaged. Run the search command again to rewrite it.") from None

    def of_run(self, folder: Path) -> Self:
        """A copy that knows where its files are."""
        located = self.model_copy()
        located._run = folder.absolute()
        return located

    @property
    def model_path(self) -> Path | None:
        return self._run and self._run / "best"

    @property
    def recipe_path(self) -> Path | None:
        return self._run and self._run / "best.yaml"

    def to_pandas(self) -> Any:
        """Error rates as fractions, with a row for each split and model, and a column for each domain and the mean."""
        return overview.data_frame(self)

    def __eq__(self, other: object) -> bool:
        """Wherever their folders lie."""
        return isinstance(other, Summary) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return overview.one_line(self)

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return overview.html(self)

    @property
    def shown_split(self) -> Split:
        """Test, if the winner has a mean there."""
        return "test" if self.best.test and self.best.test.mean is not None else "dev"

    @property
    def unscored(self) -> list[str]:
        """The earlier domains for which this study has no data."""
        return [name for name in self.earlier_domains if name not in self.metrics]

    @property
    def fallback_name(self) -> str:
        """What a sentence calls the model that wins if no trial does."""
        return "the earlier winner" if self.earlier_run else "the base"

    @property
    def against_name(self) -> str:
        """What a sentence calls the model that the winner would replace."""
        return "the base" if self.against == "base" else self.against

    @property
    def contrasts(self) -> dict[str, Contrast]:
        """By baseline."""
        return {name: one.test.contrast for name, one in self.baselines.items() if one.test and one.test.contrast}

    def is_model_labelled(self, part: str, split: Split) -> bool:
        """Whether the rate of this domain or group rests on a model's labels."""
        return split == "dev" and any(domain in self.model_labelled for domain in self.groups.get(part, [part]))

    def is_winner(self, baseline: str) -> bool:
        """Whether a baseline that was scored on test is the same model as the winner."""
        test = self.baselines[baseline].test
        return bool(test and self.best.test and test.utterances == self.best.test.utterances)

    @property
    def front(self) -> list[ModelResult]:
        return [self.finalists[place] for place in self.pareto]
