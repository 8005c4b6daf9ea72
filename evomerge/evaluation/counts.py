"""Error counts. They are kept for each utterance, so that any subset can be pooled into a corpus rate."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import jiwer

from evomerge.config.documents import ANY_CASE
from evomerge.evaluation.normalizers import Normalizer, normalize_pair
from evomerge.evaluation.scripts import is_unspaced, without_idle_spaces
from evomerge.speech.utterance import Utterance

Metric = Literal["wer", "cer"]
Measure = Metric | Literal["terms"]
MetricName = Annotated[Metric, ANY_CASE]

_PARTS = 10_000


@dataclass(frozen=True)
class Edits:
    """The edits that turn a reference of some `length` into a hypothesis."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return self.errors / max(self.length, 1)  # A sample may have none of a list's terms.


@dataclass(frozen=True)
class Scored:
    """One model's result on one utterance."""

    hypothesis: str
    tokens: tuple[int, ...]
    words: Edits
    characters: Edits
    """Code points, spaces included, except beside writing that has none between its words."""

    terms: Edits = Edits()
    """Of a term list: those that are missed, and those that are heard but not said."""

    def edits(self, measure: Measure) -> Edits:
        return {"wer": self.words, "cer": self.characters, "terms": self.terms}[measure]

    def expecting(self, errors: float) -> "Scored":
        """With expected errors in place of its own. They and the lengths are counted in parts, which keeps the rate."""
        words, characters = (
            Edits(round(errors * _PARTS), length=own.length * _PARTS) for own in (self.words, self.characters)
        )
        return Scored("", (), words, characters)

    def per_clip(self) -> "Scored":
        return replace(self, words=replace(self.words, length=1), characters=replace(self.characters, length=1))


def usual_metric(utterances: Sequence[Utterance]) -> Metric:
    return "cer" if is_unspaced(utterances) else "wer"


def align(reference: str, hypothesis: str, metric: Metric) -> jiwer.WordOutput | jiwer.CharacterOutput:
    """The alignment of two normalised texts."""
    if metric == "wer":
        return jiwer.process_words(reference, hypothesis)
    return jiwer.process_characters(without_idle_spaces(reference), without_idle_spaces(hypothesis))


def score(
    reference: str, hypothesis: str, tokens: tuple[int, ...], normalize: Normalizer, language: str | None = None
) -> Scored:
    pair = normalize_pair(reference, hypothesis, normalize, language)
    words, characters = (
        Edits(out.substitutions, out.deletions, out.insertions, out.hits + out.substitutions + out.deletions)
        for out in (align(*pair, "wer"), align(*pair, "cer"))
    )
    return Scored(hypothesis, tokens, words, characters)


def pool(results: Iterable[Scored], measure: Measure) -> Edits:
    rows = (vars(result.edits(measure)).values() for result in results)
    return Edits(*map(sum, zip(*rows, strict=True)))
