"""Error counts. They are kept for each utterance, so that any subset can be pooled into a corpus rate."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Literal

import jiwer

from evomerge.evaluation.normalizers import Normalizer

Metric = Literal["wer", "cer"]


@dataclass(frozen=True)
class Edits:
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    length: int = 0
    """Of the reference."""

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return self.errors / self.length


@dataclass(frozen=True)
class Scored:
    """One model's result on one utterance."""

    hypothesis: str
    tokens: tuple[int, ...]
    words: Edits
    characters: Edits
    """Code points, spaces included."""

    def edits(self, metric: Metric) -> Edits:
        return self.words if metric == "wer" else self.characters


def score(reference: str, hypothesis: str, tokens: tuple[int, ...], normalize: Normalizer) -> Scored:
    pair = normalize(reference), normalize(hypothesis)
    words, characters = (
        Edits(out.substitutions, out.deletions, out.insertions, out.hits + out.substitutions + out.deletions)
        for out in (jiwer.process_words(*pair), jiwer.process_characters(*pair))
    )
    return Scored(hypothesis, tokens, words, characters)


def pool(results: Iterable[Scored], metric: Metric) -> Edits:
    rows = (astuple(result.edits(metric)) for result in results)
    return Edits(*map(sum, zip(*rows, strict=True)))
