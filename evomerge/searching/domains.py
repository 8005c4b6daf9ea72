"""A study's domains, and their data opened and checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, NonNegativeFloat, model_validator

from evomerge.documents import Mistake, Section, blame
from evomerge.errors import InputError
from evomerge.evaluation.counts import Metric
from evomerge.evaluation.evaluator import Evaluator
from evomerge.evaluation.normalizers import Normalizer, NormalizerName
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.files import find_path
from evomerge.store.summary import SPLITS, Split


class Domain(Section):
    never_blank: ClassVar[tuple[str, ...]] = ("dev", "test", "max_regression")

    dev: str | None = None
    test: str | None = None
    language: str | None = None
    weight: NonNegativeFloat = 1.0
    metric: Annotated[Metric, BeforeValidator(lambda name: str(name).lower())] | None = None
    normalizer: NormalizerName | None = None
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


def open_data(
    domains: Mapping[str, Domain], file: Path, evaluator: Evaluator, normalizers: Mapping[str, Normalizer]
) -> dict[Split, dict[str, SpeechSet]]:
    data: dict[Split, dict[str, SpeechSet]] = {split: {} for split in SPLITS}
    for name, domain in domains.items():
        with blame(file, "domains", name, "language"):
            evaluator.check_language(domain.language)
        for split in SPLITS:
            if written := getattr(domain, split):
                with blame(file, "domains", name, split):
                    path = find_path(written, [file.parent]) or file.parent / written
                    data[split][name] = SpeechSet(path, domain.language, evaluator, normalizers[name])
    steered = [name for name in data["dev"] if domains[name].weight]
    if all(data["dev"][name].wordless for name in steered):
        with blame(file, "domains", steered[0], "dev"):
            raise InputError("every transcript is empty, so the best model would be a silent one. Fill in the text.")
    steering = {clip for dev in data["dev"].values() for clip in dev.clips}
    for name, test in data["test"].items():
        # A stray duplicate is common in real corpora. Most of a set is a mistake.
        if 2 * (shared := sum(clip in steering for clip in test.clips)) > len(test):
            with blame(file, "domains", name, "test"):
                raise InputError(
                    f"{shared} of its {len(test)} clips are in a dev set too, so the search would be tuned on it. "
                    "Use other clips."
                )
    return data
