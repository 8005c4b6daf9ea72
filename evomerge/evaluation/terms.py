"""How often the words that matter most, such as drug names, are heard where they are said."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.normalizers import Normalizer, normalize_reference
from evomerge.evaluation.scripts import units_of


@dataclass(frozen=True)
class TermCounts:
    """How often a term was `said` and `heard`, and how often it was `found`: heard in a clip in which it was said."""

    said: int
    heard: int
    found: int

    @property
    def recall(self) -> float | None:
        return self.found / self.said if self.said else None

    @property
    def precision(self) -> float | None:
        return self.found / self.heard if self.heard else None

    @property
    def edits(self) -> Edits:
        return Edits(deletions=self.said - self.found, insertions=self.heard - self.found, length=self.said)


def total(counts: Iterable[TermCounts]) -> TermCounts:
    listed = list(counts)
    return TermCounts(*(sum(getattr(one, key) for one in listed) for key in ("said", "heard", "found")))


class TermList:
    """Finds terms in normalised texts. Where two begin at one word, the longer counts."""

    def __init__(self, terms: Sequence[str], normalize: Normalizer) -> None:
        self.terms = list(terms)
        self._normalize = normalize
        self._indexes: dict[str | None, tuple[dict[tuple[str, ...], str], int]] = {}

    def count(self, pairs: Iterable[tuple[str, str, str | None]]) -> dict[str, TermCounts]:
        """Over references, hypotheses and their languages. Of the terms that occur, the most often wrong are first."""
        said: Counter[str] = Counter()
        heard: Counter[str] = Counter()
        found: Counter[str] = Counter()
        for reference, hypothesis, language in pairs:
            in_reference = self._occurrences(reference, language)
            in_hypothesis = self._occurrences(hypothesis, language)
            said.update(in_reference)
            heard.update(in_hypothesis)
            found.update(in_reference & in_hypothesis)
        counts = {term: TermCounts(said[term], heard[term], found[term]) for term in sorted(said | heard)}
        return dict(sorted(counts.items(), key=lambda item: -item[1].edits.errors))

    def _occurrences(self, text: str, language: str | None) -> Counter[str]:
        index, longest = self._index(language)
        units = units_of(text)
        occurrences: Counter[str] = Counter()
        start = 0
        while start < len(units):
            spans = (units[start : start + size] for size in range(min(longest, len(units) - start), 0, -1))
            span = next((one for one in spans if one in index), None)
            if span:
                occurrences[index[span]] += 1
            start += len(span) if span else 1
        return occurrences

    def _index(self, language: str | None) -> tuple[dict[tuple[str, ...], str], int]:
        """Each term's first spelling by its units, and the most units that one has."""
        if language not in self._indexes:
            normalised = ((normalize_reference(term, self._normalize, language), term) for term in reversed(self.terms))
            index = {units_of(text): term for text, term in normalised}
            self._indexes[language] = index, max(map(len, index), default=0)
        return self._indexes[language]
