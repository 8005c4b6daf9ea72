"""Scoring one model, in this process."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.evaluation.alignment import Pair, aligned_pairs
from evomerge.evaluation.counts import Edits, Metric, Scored, pool, usual_metric
from evomerge.evaluation.evaluator import Evaluator, in_batches
from evomerge.evaluation.pieces import transcribe_within_memory
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.evaluation.terms import TermCounts, total


@dataclass(frozen=True)
class SetScore:
    """A model's errors on a set, counted in words. A set with none has insertions per utterance as its rates."""

    wer: float
    cer: float
    errors: int
    words: int
    utterances: int
    substitutions: int
    deletions: int
    insertions: int
    characters: Edits
    metric: Metric

    @property
    def rate(self) -> float:
        return self.wer if self.metric == "wer" else self.cer


@dataclass(frozen=True)
class UtteranceErrors:
    """An utterance of the set `data`, with its reference and hypothesis aligned."""

    data: str
    id: str
    errors: int
    alignment: list[Pair]


@dataclass(frozen=True)
class TermScore:
    """A model's results on a term list in one set. `by_term` has those that were said or heard."""

    said: int
    heard: int
    recall: float | None
    precision: float | None
    by_term: dict[str, TermCounts]


@dataclass(frozen=True)
class Evaluation:
    """A model's scores on some sets, and the utterances with the most errors."""

    mean: float
    """Of the sets' rates, each in its own metric. Sets with no words count only if there are no others."""

    domains: dict[str, SetScore]
    worst: list[UtteranceErrors]
    terms: dict[str, TermScore] = field(default_factory=dict)
    """By set, if a term list was given."""


class Transcribed:
    """One model's results on some sets."""

    def __init__(
        self,
        model: Checkpoint,
        evaluator: Evaluator,
        sets: Mapping[str, SpeechSet],
        listener: Callable[[int, int], None] | None,
    ) -> None:
        evaluator.load(model)
        self._sets = sets
        self._results: dict[str, list[Scored]] = {name: [] for name in sets}
        for name, data in sets.items():
            for batch in in_batches(range(len(data)), evaluator.batch_size):
                transcripts = transcribe_within_memory(evaluator, list(map(data.prepare, batch)))
                self._results[name] += map(data.score, batch, transcripts)
                if listener:
                    listener(sum(map(len, self._results.values())), sum(map(len, sets.values())))

    def evaluation(self, metric: Metric | None, worst: int) -> Evaluation:
        """`worst` is for each set."""
        domains = {name: self._score(name, metric or usual_metric(s.utterances)) for name, s in self._sets.items()}
        counted = [score for score in domains.values() if score.words] or domains.values()
        most_errors = [one for name, score in domains.items() for one in self._worst(name, score.metric, worst)]
        terms = {name: self._term_score(name) for name, data in self._sets.items() if data.terms}
        return Evaluation(fmean(score.rate for score in counted), domains, most_errors, terms)

    def rows(self) -> Iterator[dict[str, Any]]:
        for name, data in self._sets.items():
            for utterance, result in zip(data.utterances, self._results[name], strict=True):
                about = {"data": name, "id": utterance.id, "speaker": utterance.speaker, "reference": utterance.text}
                words, characters = (asdict(_unpadded(edits, data)) for edits in (result.words, result.characters))
                yield {**about, "hypothesis": result.hypothesis, "words": words, "characters": characters}

    def _score(self, name: str, metric: Metric) -> SetScore:
        data = self._sets[name]
        words = pool(self._results[name], "wer")
        characters = pool(self._results[name], "cer")
        return SetScore(
            wer=words.rate,
            cer=characters.rate,
            errors=words.errors,
            words=_unpadded(words, data).length,
            utterances=len(data),
            substitutions=words.substitutions,
            deletions=words.deletions,
            insertions=words.insertions,
            characters=_unpadded(characters, data),
            metric=metric,
        )

    def _term_score(self, name: str) -> TermScore:
        by_term = self._sets[name].count_terms(dict(enumerate(one.hypothesis for one in self._results[name])))
        whole = total(by_term.values())
        return TermScore(whole.said, whole.heard, whole.recall, whole.precision, by_term)

    def _worst(self, name: str, metric: Metric, count: int) -> Iterator[UtteranceErrors]:
        """By the number of errors, which is what an utterance adds to the corpus rate."""
        data = self._sets[name]
        ranked = sorted(enumerate(self._results[name]), key=lambda pair: -pair[1].edits(metric).errors)
        for index, result in ranked[:count]:
            if errors := result.edits(metric).errors:
                texts = data.compared(index, result.hypothesis)
                yield UtteranceErrors(name, data.utterances[index].id, errors, aligned_pairs(*texts, metric))


def _unpadded(edits: Edits, data: SpeechSet) -> Edits:
    """A wordless set counts each clip as one unit, to have a rate."""
    return replace(edits, length=0) if data.wordless else edits
