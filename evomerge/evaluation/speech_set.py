"""A data set that has been checked against an evaluator, and is ready to be scored."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from evomerge.errors import InputError
from evomerge.evaluation import pieces
from evomerge.evaluation.counts import Scored, score
from evomerge.evaluation.evaluator import Evaluator, Transcript
from evomerge.evaluation.normalizers import Normalizer, normalize_pair, normalize_reference
from evomerge.evaluation.scripts import likely_language
from evomerge.evaluation.terms import TermCounts, TermList, total
from evomerge.files import hash_values
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.speech.languages import find_language
from evomerge.speech.pauses import has_speech
from evomerge.speech.readers.missing_values import SILENCE, NoTranscripts, is_noise_manifest, transcribed
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_EXAMINED_CLIPS = 9


class SpeechSet:
    """A data set's references and audio, checked against an evaluator, with the normalizer that scores it."""

    def __init__(
        self,
        source: DataSource | Path,
        language: str | None,
        evaluator: Evaluator,
        normalize: Normalizer,
        thorough: bool = False,
        may_be_unlabelled: bool = False,
        terms: Sequence[str] = (),
    ) -> None:
        """Refuses missing files, and bad clips among the first.

        If it is `thorough` it decodes all, and leaves the bad ones in `clips.faults` for the caller to report.
        If it `may_be_unlabelled`, speech that has no transcript at all is accepted, and awaits `label`.
        """
        source = DataSource.of(source)
        self.path = os.path.abspath(source.path)
        lack = None
        try:
            listed = read_data(source.model_copy(update={"blank_text": "silence"}), language)
            self.utterances = transcribed(listed, source)
        except NoTranscripts as error:
            if not may_be_unlabelled or source.blank_text == "silence":
                raise
            lack = error
            self.utterances = listed = read_data(source, language, labelled=False)
        self.untranscribed = len(listed) - len(self.utterances)
        """How many clips are left out for want of a transcript."""

        check_languages(self.utterances, evaluator)
        self._evaluator = evaluator
        self.normalize = normalize
        self.terms = TermList(terms, normalize) if terms else None
        self._measure_references()
        self.clips = Clips(self.utterances)
        marks = iter(self.clips.skim())
        self._marks = [None if index in self.clips.faults else next(marks) for index in range(len(self))]
        if thorough:
            self.clips.inspect_all()
        else:
            self.clips.refuse_faults()

        # Speech that is still to be transcribed is listed just as noise is. Only its sound tells them apart.
        is_blank = lack or (source.blank_text != "silence" and is_noise_manifest(self.utterances))
        self.unlabelled = bool(is_blank) and (source.columns.ignores_text or self._sounds_like_speech())
        """Whether it came as audio alone. Its references, once it has any, are model-labelled."""

        if lack and not self.unlabelled:
            raise InputError(
                f"{lack} A model would label the clips, but they do not sound like speech. If they are, say "
                "`columns: {text: none}`."
            )
        if self.unlabelled and not may_be_unlabelled:
            raise InputError(
                f"{self.utterances[0].place}: every transcript of the set is empty, but its clips sound like "
                f"speech. Transcribe them. {SILENCE}"
            )

    def __len__(self) -> int:
        return len(self.utterances)

    @property
    def wordless(self) -> bool:
        """Such a set, of noise say, has no words to divide by. Its rate is that of insertions to clips."""
        return not (self.unlabelled or any(self.lengths))

    @property
    def digest(self) -> str:
        """The same after a move. In a large set only `clips.digest` is sure to tell that a clip has changed."""
        return hash_values(self._marks, [(one.text, one.language) for one in self.utterances])

    def without(self, indices: Collection[int]) -> Self:
        """The set less these clips. What is known of the others is kept."""
        if not indices:
            return self
        kept = sorted(set(range(len(self))).difference(indices))
        rest = copy.copy(self)
        rest.utterances = [self.utterances[index] for index in kept]
        rest.lengths = [self.lengths[index] for index in kept]
        rest._marks = [self._marks[index] for index in kept]
        rest.clips = self.clips.only(kept)
        return rest

    def label(self, texts: Sequence[str]) -> None:
        """Take a model's transcripts, one for each clip, as the references."""
        self.utterances = [replace(one, text=text) for one, text in zip(self.utterances, texts, strict=True)]
        self._measure_references()

    def prepare(self, index: int, speed: float = 1.0) -> Any:
        """At another `speed` the pitch changes too, as a tape's does."""
        audio = self.clips.read(index, round(self._evaluator.sample_rate / speed))
        return pieces.prepare(self._evaluator, audio, self.utterances[index].language)

    def compared(self, index: int, hypothesis: str) -> tuple[str, str]:
        """A clip's reference and this hypothesis, normalised as they are for scoring."""
        return normalize_pair(self.utterances[index].text, hypothesis, self.normalize, self._language(index))

    def score(self, index: int, transcript: Transcript) -> Scored:
        reference = self.utterances[index].text
        scored = score(reference, transcript.text, transcript.tokens, self.normalize, self._language(index))
        if self.terms:
            scored = replace(scored, terms=total(self.count_terms({index: transcript.text}).values()).edits)
        return scored.per_clip() if self.wordless else scored

    def count_terms(self, hypotheses: Mapping[int, str]) -> dict[str, TermCounts]:
        """By term, over these clips."""
        pairs = ((*self.compared(index, text), self._language(index)) for index, text in hypotheses.items())
        return self.terms.count(pairs) if self.terms else {}

    def _measure_references(self) -> None:
        self._likely_language = likely_language(self.utterances)
        self.lengths = [
            len(normalize_reference(one.text, self.normalize, self._language(index)))
            for index, one in enumerate(self.utterances)
        ]

    def _sounds_like_speech(self) -> bool:
        rate = self._evaluator.sample_rate
        examined = list(self.clips.sounds)[:_EXAMINED_CLIPS]
        spoken = [index for index in examined if has_speech(self.clips.read(index, rate), rate)]
        return 2 * len(spoken) > len(examined)

    def _language(self, index: int) -> str | None:
        own = self.utterances[index].language
        return own if find_language(own) else self._likely_language


def check_stated_language(language: str | None, evaluator: Evaluator) -> None:
    """One that is stated for a whole set. Without one, each clip may have its own."""
    if language:
        evaluator.check_language(language)


def check_languages(utterances: Sequence[Utterance], evaluator: Evaluator) -> None:
    for language, place in {one.language: one.place for one in reversed(utterances)}.items():
        try:
            evaluator.check_language(language)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
