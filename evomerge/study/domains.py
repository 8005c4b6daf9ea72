"""A study's domains, and their data opened and checked."""

import builtins
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, model_validator

from evomerge.config.documents import FieldError, Section, blame
from evomerge.errors import InputError
from evomerge.evaluation.counts import Metric
from evomerge.evaluation.evaluator import Evaluator
from evomerge.evaluation.normalizers import Normalizer, NormalizerName, open_normalizer
from evomerge.evaluation.speech_set import SpeechSet, check_stated_language
from evomerge.evaluation.term_files import read_terms
from evomerge.files import find_path
from evomerge.limits import DOMAIN_WEIGHT
from evomerge.speech.overlap import shared
from evomerge.speech.source import Share, SourceEntry
from evomerge.store.summary import SPLITS, Split

_TEST_SHARE = 0.5

Data = Mapping[Split, Mapping[str, SpeechSet]]


def _check_fraction(limit: float) -> float:
    if limit >= 1:
        raise FieldError("rates are fractions here. Write 0.01 for one point.")
    return limit


def split_names(written: object) -> object:
    return [name.strip() for name in written.split(",") if name.strip()] if isinstance(written, str) else written


_Regression = Annotated[NonNegativeFloat, AfterValidator(_check_fraction)]
Names = Annotated[
    list[str],
    Field(min_length=1),
    BeforeValidator(split_names, json_schema_input_type=str | list[str]),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]


class Terms(Section):
    """A domain's term list, and how its rate of missed and falsely heard terms counts."""

    never_blank: ClassVar[tuple[str, ...]] = ("max_regression",)

    list: str | Annotated[builtins.list[str], Field(min_length=1)]
    """A file, or the terms themselves."""

    weight: Annotated[float, Field(ge=0, le=DOMAIN_WEIGHT)] = 0.0
    """Its share in the mean, beside the domains' own."""

    max_regression: _Regression | None = None
    """A guard on that rate."""


def terms_part(domain: str) -> str:
    """What the results and `search.objectives` call the rate of a domain's terms."""
    return f"{domain} terms"


def _with_list(written: object) -> object:
    return written if isinstance(written, dict) else {"list": written}


_Terms = Annotated[Terms, BeforeValidator(_with_list, json_schema_input_type=str | list[str] | Terms)]


class Domain(Section):
    """One kind of speech: its dev and test sets, and how its error rate counts."""

    never_blank: ClassVar[tuple[str, ...]] = ("dev", "test", "data", "train", "max_regression")

    dev: SourceEntry | None = None
    """The data that steers the search. If it has only audio, the domain's own parent or the base labels it."""

    test: SourceEntry | None = None
    """Data that is decoded only after the winner is fixed."""

    data: SourceEntry | None = Field(None, exclude=True)
    """In place of `dev` and `test`: one set, which is split into them, by speaker if speakers are known."""

    train: SourceEntry | None = Field(None, exclude=True)
    """Other audio of this domain, for calibration and the refit. It needs no transcripts. By default half of dev."""

    test_share: Share | None = None
    """The share of the clips of `data` that goes to test. By default, half."""

    language: str | None = None
    """A code or name. By default each utterance's own, else the model's choice."""

    weight: Annotated[float, Field(ge=0, le=DOMAIN_WEIGHT)] = 1.0
    """Its share in the mean. With 0 it is only a guard."""

    metric: Annotated[Metric, BeforeValidator(lambda name: str(name).lower())] | None = None
    """By default `cer` for writing without spaces, else `wer`."""

    normalizer: NormalizerName | None = None
    """In place of the evaluator's."""

    max_regression: _Regression | None = None
    """A guard: on dev the winner may be at most this much worse than the base, or `against`. 0.01 is one point."""

    terms: _Terms | None = Field(None, exclude=True)
    """Words that matter most, such as drug names. They get recall and precision, and may be an objective or a guard."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.dev or self.test or self.data):
            raise FieldError("this domain has no data. Add a `dev` set.")
        if self.data and (self.dev or self.test or self.data.part):
            raise FieldError("this is split into dev and test. Remove it, or else `dev`, `test` and `part`.", "data")
        if self.test_share and not self.data:
            raise FieldError("it splits a domain's only set. Name that as `data`, or remove this key.", "test_share")
        if self.max_regression is not None and not (self.dev or self.data):
            raise FieldError("a guard is held on the dev set. Add one.", "max_regression")
        if self.terms and (self.terms.weight or self.terms.max_regression is not None) and not (self.dev or self.data):
            raise FieldError("terms steer a search on the dev set. Add one, or give only their list.", "terms")
        if not self.data:
            return self
        share = {"test_share": self.test_share or _TEST_SHARE}
        return self.model_copy(update={part: self.data.model_copy(update={**share, "part": part}) for part in SPLITS})

    def key_of(self, split: Split) -> str:
        """The key under which the study names this set."""
        return "data" if self.data else split


class Group(Section):
    """Several domains that are reported, guarded or traded off together."""

    never_blank: ClassVar[tuple[str, ...]] = ("max_regression",)

    domains: Names
    """Its rate is their weighted mean, in which a weight of 0 counts as 1."""

    max_regression: _Regression | None = None
    """A guard on that mean, which is far less noisy than one on each domain."""


@dataclass(frozen=True)
class SetReport:
    """What `check` reports of one dev or test set. Its `hours` are those of the readable clips."""

    domain: str
    split: Split
    utterances: int
    hours: float
    speakers: int | None
    unreadable: list[str]
    clips_in_dev: int | None
    """Of a test set: those that are in any domain's dev set too."""

    speakers_in_dev: int | None
    """Of a test set: those who speak in its own domain's dev set too. Other corpora may use the same ids."""

    unlabelled: bool
    """Whether it has only audio, which a model will label."""


class BadData(InputError):
    """An error in a study's data, with the report on all its sets."""

    def __init__(self, message: str, sets: list[SetReport]) -> None:
        super().__init__(message)
        self.sets = sets


@contextmanager
def with_survey(data: Data, thorough: bool) -> Iterator[None]:
    """If the data was read thoroughly, an InputError of the block becomes BadData."""
    try:
        yield
    except InputError as error:
        raise (BadData(str(error), survey(data)) if thorough else error) from None


def all_sets(data: Data) -> list[SpeechSet]:
    return [one for sets in data.values() for one in sets.values()]


def open_normalizers(domains: Mapping[str, Domain], default: str, file: Path) -> dict[str, Normalizer]:
    with blame(file, "evaluator", "normalizer"):
        usual = open_normalizer(default, file.parent)
    chosen = {}
    for name, domain in domains.items():
        with blame(file, "domains", name, "normalizer"):
            chosen[name] = open_normalizer(domain.normalizer, file.parent) if domain.normalizer else usual
    return chosen


def open_data(
    domains: Mapping[str, Domain],
    file: Path,
    evaluator: Evaluator,
    normalizers: Mapping[str, Normalizer],
    thorough: bool = False,
) -> Data:
    """If it is `thorough`, every clip is decoded."""
    data: dict[Split, dict[str, SpeechSet]] = {split: {} for split in SPLITS}
    for name, domain in domains.items():
        with blame(file, "domains", name, "language"):
            check_stated_language(domain.language, evaluator)
        if domain.train:
            with blame(file, "domains", name, "train"):
                domain.train.located([file.parent])
        with blame(file, "domains", name, "terms"):
            terms = _terms_of(domain, file)
        for split in SPLITS:
            if source := getattr(domain, split):
                with blame(file, "domains", name, domain.key_of(split)):
                    source = source.located([file.parent])
                    data[split][name] = SpeechSet(
                        source,
                        domain.language,
                        evaluator,
                        normalizers[name],
                        thorough,
                        may_be_unlabelled=split == "dev",
                        terms=terms,
                    )
    with with_survey(data, thorough):
        _check_data(domains, file, data)
    sets = {f"{name} {split}": one for split in SPLITS for name, one in data[split].items()}
    large = [name for name, one in sets.items() if len(one.clips.sounds) < len(one)]
    if large:
        logging.getLogger("evomerge").warning(
            f"Only the first clips of {', '.join(large)} have been decoded. `evomerge check` finds bad ones among all."
        )
    return data


def _terms_of(domain: Domain, file: Path) -> list[str]:
    written = domain.terms.list if domain.terms else []
    if isinstance(written, str):
        return read_terms(find_path(written, [file.parent]) or file.parent / written)
    return written


def sets_with_terms(data: Data, steering: Collection[str], file: Path) -> set[tuple[Split, str]]:
    """Those in which a term is said. `steering` are the domains whose terms have a say in the search."""
    found = set()
    for split, sets in data.items():
        for name, one in sets.items():
            with blame(file, "domains", name, "terms"):
                if one.terms and one.unlabelled:
                    raise InputError("terms are counted in transcripts, and this dev set has none. Remove them.")
                if one.count_terms(dict.fromkeys(range(len(one)), "")):
                    found.add((split, name))
                elif name in steering:
                    raise InputError(f"none of them is said in the {split} clips that are scored. Add some such clips.")
    return found


def survey(data: Data) -> list[SetReport]:
    """Of data that was opened thoroughly."""
    reports = []
    for split, sets in data.items():
        for name, one in sets.items():
            speakers = _speakers(one)
            steering = _speakers(data["dev"][name]) if split == "test" and name in data["dev"] else set()
            reports.append(
                SetReport(
                    domain=name,
                    split=split,
                    utterances=len(one),
                    hours=sum(sound.seconds for sound in one.clips.sounds.values()) / 3600,
                    speakers=len(speakers) or None,
                    unreadable=[fault for _, fault in sorted(one.clips.faults.items())],
                    clips_in_dev=len(in_dev(one, data)) if split == "test" else None,
                    speakers_in_dev=len(speakers & steering) if speakers and steering else None,
                    unlabelled=one.unlabelled,
                )
            )
    return reports


def _check_data(domains: Mapping[str, Domain], file: Path, data: Data) -> None:
    for one in all_sets(data) if data["test"] else ():
        one.clips.inspect_all()  # Test's clips are about to be compared with dev's, so the bad ones are known first.
    for split, sets in data.items():
        for name, one in sets.items():
            with blame(file, "domains", name, domains[name].key_of(split)):
                one.clips.refuse_faults()
    steered = [name for name in data["dev"] if domains[name].weight]
    if all(data["dev"][name].wordless for name in steered):
        with blame(file, "domains", steered[0], "dev"):
            raise InputError("every transcript is empty, so the best model would be a silent one. Fill in the text.")


def in_dev(test: SpeechSet, data: Data) -> set[int]:
    return shared(test.clips, [dev.clips for dev in data["dev"].values()])


def _speakers(data: SpeechSet) -> set[str]:
    return {utterance.speaker for utterance in data.utterances if utterance.speaker}
