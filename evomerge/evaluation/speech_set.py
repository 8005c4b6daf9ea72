"""A data set that has been checked against an evaluator, and is ready to be scored."""

import copy
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Self

from evomerge.errors import InputError
from evomerge.evaluation import pieces
from evomerge.evaluation.counts import Scored, score
from evomerge.evaluation.evaluator import Evaluator, Transcript
from evomerge.evaluation.normalizers import Normalizer, normalize_pair, normalize_reference
from evomerge.evaluation.scripts import likely_language
from evomerge.files import hash_values
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.speech.languages import find_language
from evomerge.speech.pauses import has_speech
from evomerge.speech.readers.missing_values import SILENCE, is_noise_manifest, transcribed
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
    ) -> None:
        """Refuses missing files, and bad clips among the first.

        If it is `thorough` it decodes all, and leaves the bad ones in `clips.faults` for the caller to report.
        """
        source = DataSource.of(source)
        listed = read_data(source.model_copy(update={"blank_text": "silence"}), language)
        self.utterances = transcribed(listed, source)
        self.untranscribed = len(listed) - len(self.utterances)
        """How many clips are left out for want of a transcript."""

        check_languages(self.utterances, evaluator)
        self._evaluator = evaluator
        self.normalize = normalize
        self._likely_language = likely_language(self.utterances)
        self.lengths = [
            len(normalize_reference(one.text, normalize, self._language(index)))
            for index, one in enumerate(self.utterances)
        ]
        self.clips = Clips(self.utterances)
        marks = iter(self.clips.skim())
        self._marks = [None if index in self.clips.faults else next(marks) for index in range(len(self))]
        if thorough:
            self.clips.inspect_all()
        else:
            self.clips.refuse_faults()
        if source.blank_text != "silence" and is_noise_manifest(self.utterances):
            self._refuse_speech()

    def __len__(self) -> int:
        return len(self.utterances)

    @property
    def wordless(self) -> bool:
        """Such a set, of noise say, has no words to divide by. Its rate is that of insertions to clips."""
        return not any(self.lengths)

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

    def prepare(self, index: int) -> Any:
        audio = self.clips.read(index, self._evaluator.sample_rate)
        return pieces.prepare(self._evaluator, audio, self.utterances[index].language)

    def compared(self, index: int, hypothesis: str) -> tuple[str, str]:
        """A clip's reference and this hypothesis, normalised as they are for scoring."""
        return normalize_pair(self.utterances[index].text, hypothesis, self.normalize, self._language(index))

    def score(self, index: int, transcript: Transcript) -> Scored:
        reference = self.utterances[index].text
        scored = score(reference, transcript.text, transcript.tokens, self.normalize, self._language(index))
        return scored.per_clip() if self.wordless else scored

    def _refuse_speech(self) -> None:
        """Manifests of speech that is still to be transcribed look just like those of noise."""
        rate = self._evaluator.sample_rate
        examined = list(self.clips.sounds)[:_EXAMINED_CLIPS]
        spoken = [index for index in examined if has_speech(self.clips.read(index, rate), rate)]
        if 2 * len(spoken) > len(examined):
            raise InputError(
                f"{self.utterances[spoken[0]].place}: every transcript of the set is empty, but its clips sound like "
                f"speech. Transcribe them. {SILENCE}"
            )

    def _language(self, index: int) -> str | None:
        own = self.utterances[index].language
        return own if find_language(own) else self._likely_language


def check_languages(utterances: Sequence[Utterance], evaluator: Evaluator) -> None:
    for language, place in {one.language: one.place for one in reversed(utterances)}.items():
        try:
            evaluator.check_language(language)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
